"""Sections, loading, replay and memory."""

import numpy as np
import pytest
import trio

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import ExecDomain
from lahar.worker import executor
from lahar.worker.executor import sections_of
from lahar.worker.gpu import recorder
from lahar.worker.vulkan import recording
from support.gpu import (
    F32,
    LIMITS,
    MATRIX_TYPES,
    RandomGraph,
    assert_close,
    compare,
    load,
    narrowed,
    run_of,
    run_steps,
)


def doubling(width=5):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", width))
    graph.output(graph.apply("add", x, x, name="y"))
    return graph


def test_three_domains_share_one_graph(gpu):
    graph = RandomGraph()
    x, shared = graph.input("x", ("tokens", 24)), graph.matrix("w", "f32", 24, 24)
    first = graph.apply("matmul", x, shared)
    moved = graph.apply("copy", first, domain="gpu_transfer")
    on_host = graph.apply("matmul", moved, shared, domain="cpu_host")
    skipping = graph.output(graph.apply("swiglu", on_host, first))
    graph.output(graph.apply("add", skipping, x, domain="cpu_host"))
    (job,) = compare(gpu, graph, [(3, {"x": graph.normal(3, 24)})], F32)
    assert [dispatch.domain for dispatch in job.dispatches] == [n.domain for n in graph.nodes]
    assert len(job.dispatch_ns) == 5
    assert min(job.gpu_ns, job.host_ns) > 0


@pytest.mark.parametrize("domain", ["gpu_compute", "cpu_host"])
def test_state_outlives_a_host_sync(gpu, domain):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 8))
    cache = graph.apply("kv_cache_write", x, graph.state("cache", 8), domain=domain)
    graph.set_host_sync(0)
    attended = graph.apply("flash_attn", x, cache, cache, head_dim=8, domain=domain)
    graph.output(graph.apply("copy", attended))
    xs = graph.normal(2, 1, 8).astype(np.float16).astype(np.float32)
    compare(gpu, graph, [([run_of(1, at)], {"x": x}) for at, x in enumerate(xs)], F32)


def test_sections_end_at_host_syncs_and_pass_on_only_what_is_read():
    graph = doubling()
    graph.apply("copy", "y", name="kept")
    graph.set_host_sync(1)
    graph.apply("copy", "kept", name="moved", domain="gpu_transfer")
    graph.apply("add", "moved", "x", name="last", domain="cpu_host")
    sections = sections_of(graph.nodes, has_gpu=True)
    assert [(len(s.nodes), s.on_host, s.passes_on) for s in sections] == [
        (2, False, {"kept"}),
        (1, False, {"moved"}),
        (1, True, set()),
    ]
    assert all(section.on_host for section in sections_of(graph.nodes, has_gpu=False))


def test_the_host_waits_at_a_sync_before_it_submits_more(gpu, monkeypatch):
    graph = doubling()
    graph.output(graph.apply("softmax", "x"))
    graph.set_host_sync(0)
    events, (submit, wait) = [], (recording.Recording.submit, recording.Recording.wait)

    def noting_wait(*args):
        return wait(*args) and not events.append("done")

    with load(gpu, graph) as loaded:
        for _ in range(3):
            loaded.step([run_of(1)], {"x": graph.normal(1, 5)})
        monkeypatch.setattr(recording.Recording, "wait", noting_wait)
        monkeypatch.setattr(recording.Recording, "submit", lambda r: events.append(submit(r)))
        loaded.step([run_of(1)], {"x": graph.normal(1, 5)})
    assert events == [None, "done", None, "done"]


@pytest.mark.parametrize("declared", [False, True])
def test_independent_nodes_overlap_unless_a_dependency_is_declared(gpu, monkeypatch, declared):
    graph = doubling()
    graph.output(graph.apply("softmax", "x"))
    if declared:
        graph.add_dependency(1, 0)
    derive, derived = recording.barriers_before, []
    monkeypatch.setattr(
        recording, "barriers_before", lambda work: derived.append(derive(work)) or derived[-1]
    )
    compare(gpu, graph, [(2, {"x": graph.normal(2, 5)})], F32)
    _upload, first, second, *_downloads = derived[-1]
    assert (first, second) == (True, declared)


def test_a_step_with_nothing_to_dispatch(gpu):
    graph = RandomGraph()
    rows = graph.apply("select_rows", graph.input("x", ("tokens", 4)), domain=ExecDomain.CPU_HOST)
    graph.output(graph.apply("sample", rows))
    x = {"x": graph.normal(2, 4)}
    compare(gpu, graph, [(2, x), ([run_of(2, sampled=1)], x)], 0)


def test_steps_of_one_shape_replay_their_recording(gpu):
    graph = doubling()
    steps = [(count, {"x": graph.normal(count, 5)}) for count in (8, 5, 7, 6, 8, 5)]
    jobs = compare(gpu, graph, steps, 0)
    assert [job.setup_ns > 0 for job in jobs] == [True] + [False] * 5


async def test_steps_make_as_few_recordings_as_they_can(gpu):
    graph = doubling()

    async def together(*steps):
        jobs = [loaded.job([run_of(n)], {"x": graph.normal(n, 5)}, timed) for n, timed in steps]
        for finish in [await loaded.executor.launch(job) for job in jobs]:
            await finish()
        for job in jobs:
            assert_close(job.values["y"], 2 * job.values["x"], 0)
        return [(job.setup_ns > 0, job.timed) for job in jobs]

    with load(gpu, graph) as loaded:
        assert await together((8, True), (8, True), (1, False)) == [
            (True, True),
            (True, False),
            (True, False),
        ]
        for step in (8, True), (1, False), (8, False):
            assert await together(step) == [(False, step[1])]
        # Steps that all want timing come to get it.
        for _ in range(20):
            found = await together((8, True), (8, True))
        assert found == [(False, True)] * 2


def test_forgotten_plans_and_recordings_are_made_again(gpu, monkeypatch):
    monkeypatch.setattr(recorder, "_MAX_SHAPES", 1)
    graph = doubling()
    compare(gpu, graph, [(count, {"x": graph.normal(count, 5)}) for count in (1, 2) * 6], 0)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_values_are_passed_on_before_the_clocks_are_read(gpu, on_gpu):
    graph, passed = doubling(), []

    async def run(loaded, job):
        finish = await loaded.executor.launch(job)
        await finish(lambda: passed.append((job.values["y"].copy(), len(job.gpu_runs))))

    with load(gpu if on_gpu else None, graph) as loaded:
        job = loaded.job([run_of(2)], {"x": graph.normal(2, 5)})
        trio.run(run, loaded, job)
    ((y, runs_read),) = passed
    assert_close(y, 2 * job.values["x"], 0)
    assert (runs_read, len(job.gpu_runs)) == (0, on_gpu)


def test_a_growing_arena_replaces_the_old_one_under_steps_in_flight(gpu):
    graph = doubling(2**14)

    async def run(loaded, jobs):
        send, receive = trio.open_memory_channel(len(jobs))

        async def retire():
            async for finish in receive:
                await finish()

        async with trio.open_nursery() as nursery, send:
            nursery.start_soon(retire)
            for job in jobs:
                send.send_nowait(await loaded.executor.launch(job))

    def used_bytes(*counts):
        with load(gpu, graph) as loaded:
            jobs = [loaded.job([run_of(n)], {"x": graph.normal(n, 2**14)}) for n in counts]
            trio.run(run, loaded, jobs)
            for job in jobs:
                assert_close(job.values["y"], 2 * job.values["x"], 0)
            return gpu.device.memory.used_bytes

    assert used_bytes(1, 1, 1, 2, 4, 8, 1, 1, 1) == used_bytes(8)


def test_closing_waits_for_steps_that_nobody_finished(gpu):
    graph = doubling()
    with load(gpu, graph) as loaded:
        for _ in range(3):
            trio.run(loaded.executor.launch, loaded.job([run_of(2)], {"x": graph.normal(2, 5)}))


@pytest.mark.parametrize("type", MATRIX_TYPES)
def test_pieces_of_a_weight_straddle_its_slices(gpu, monkeypatch, type):
    graph = RandomGraph()
    table = graph.matrix("table", type, 101, 3 * type.block_elements)
    monkeypatch.setattr(executor, "PIECE_BYTES", 7 * table.row_bytes + 2)
    graph.output(graph.apply("embed", graph.input("ids", ("tokens",), "i32"), table, name="y"))
    # The limit is 16 rows of the table, or the one row of the result if that is more.
    small = narrowed(gpu, max_binding_bytes=max(20 * table.row_bytes, 4 * table.width, 128))
    steps = [(1, {"ids": np.array([row], np.int32)}) for row in range(101)]
    jobs = compare(small, graph, steps, 1e-6)
    assert len(jobs[0].dispatches) > 3


@pytest.mark.parametrize("device", ["float_gpu", "int8_gpu", "tile_gpu"])
def test_a_sliced_matrix_gives_the_same_products(request, device):
    gpu, graph = request.getfixturevalue(device), RandomGraph()
    x, residual = graph.input("x", ("tokens", 2048)), graph.input("residual", ("tokens", 272))
    product = graph.apply("matmul", x, graph.matrix("w", "q8_0", 272, 2048))
    graph.output(graph.apply("add", product, residual, name="y"))
    tokens = 13 if device == "tile_gpu" else 1
    step = tokens, {"x": graph.int8_exact(tokens, 2048), "residual": graph.normal(tokens, 272)}
    (whole,), (sliced,) = (
        run_steps(each, graph, [step]) for each in (gpu, narrowed(gpu, max_binding_bytes=2**18))
    )
    # The slices share one rounding or arrangement of x.
    in_slices, at_once = (
        [each for each in job.dispatches if not each.kernel.startswith(("round", "arrange"))]
        for job in (sliced, whole)
    )
    assert len(in_slices) == 3 * len(at_once) > 0
    assert_close(sliced.values["y"], whole.values["y"], F32)


def test_what_cannot_be_sliced_is_refused_by_name(gpu):
    small, graph = narrowed(gpu, max_binding_bytes=1024), doubling(200)
    with pytest.raises(LaharError, match="'x' takes 1,600 bytes"):
        run_steps(small, graph, [(2, {"x": graph.normal(2, 200)})])
    graph.apply("kv_cache_write", "x", graph.state("cache", 200))
    with pytest.raises(LaharError, match=r"'cache'.*lower the context"):
        run_steps(small, graph, [], limits=LIMITS)


@pytest.mark.parametrize("max_bytes", [1000, 150_000, 400_000])
def test_running_out_of_memory_at_any_point_leaks_nothing(gpu, monkeypatch, max_bytes):
    monkeypatch.setattr(gpu.device.memory, "max_bytes", max_bytes)
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 512))
    graph.output(graph.apply("matmul", x, graph.matrix("w", "q8_0", 256, 512)))
    with pytest.raises(LaharError, match="max_memory"):
        run_steps(gpu, graph, [(256, {"x": graph.normal(256, 512)})])


async def test_a_step_finishes_without_waiting_for_later_ones(float_gpu):
    if float_gpu.device.info.kind != "software":
        pytest.skip("a GPU would finish the later step too soon to tell")
    graph = RandomGraph()
    x, matrix = graph.input("x", ("tokens", 512)), graph.matrix("w", "f16", 496, 512)
    for n in range(8):
        graph.output(graph.apply("matmul", x, matrix, name=f"y{n}"))
    with load(float_gpu, graph) as loaded:
        short, long = (loaded.job([run_of(n)], {"x": graph.normal(n, 512)}) for n in (1, 512))
        finish_long, finish_short = [await loaded.executor.launch(job) for job in (long, short)]
        await finish_long()
        await finish_short()
        short, long = (loaded.job([run_of(n)], {"x": graph.normal(n, 512)}) for n in (1, 512))
        finish_short, finish_long = [await loaded.executor.launch(job) for job in (short, long)]
        await finish_short()
        assert not finish_long.args[1].replay.recording.wait(0)
        await finish_long()
