"""Workers join, leave and come back while a scheduler serves."""

import os
import signal

import numpy as np
import pytest

import lahar
from lahar import LaharError, Model, StepTimed
from lahar.protocol.client.feed import CREDIT
from support import reference
from support.commands import PATIENCE_S, complaint, eventually, free_address, importing_from, output
from support.commands import lahar as command
from support.graphs import X, check_mixed, check_serves, mixed_graph
from support.links import Proxy, port_of
from support.models import tiny_checkpoint
from support.servers import Server

PROMPT = reference.random_prompt(20)


def layers(client):
    return {worker.name: worker.layers for worker in client.status().workers}


def load(client, folder, **options):
    model = Model(folder)
    return client.load(model.graph, weights=model.weights, **{"context": 1024} | options)


def test_requests_wait_for_a_worker_and_then_fail_with_the_reason(services, tiny_folder):
    services.scheduler("worker_timeout_s = 100_000\nrecovery_timeout_s = 10")
    worker = services.worker("a")
    services.wait_for("a")
    with lahar.connect(services.address) as client:
        stateless, stepped = client.load(mixed_graph()), load(client, tiny_folder)
        program = load(client, tiny_folder)
        expected = list(program.generate(PROMPT, max_tokens=12))
        stepped.step({"tokens": PROMPT})
        worker.kill()
        assert eventually(lambda: program.interrupted) == "worker 'a' disconnected"
        assert "the state of the stepped sequence" in eventually(lambda: stepped.lost)
        waiting = program.generate(PROMPT, max_tokens=12)
        worker = services.worker("b")
        assert list(waiting) == expected
        assert (program.interrupted, program.stages[0].worker) == (None, "b")
        check_mixed(stateless.step({"x": X}))
        worker.kill()
        with pytest.raises(LaharError, match="'b' disconnected, and after 10 s no worker is left"):
            list(program.generate(PROMPT))
        eventually(lambda: not client.status().graphs)


def test_a_served_model_takes_a_new_worker_and_leaves_a_drained_one(services, tiny_folder):
    settings = f'model = "{tiny_folder}"\nport = 0\nplacement = "spread"\ncontext = 1024'
    server = Server(services.scheduler(settings))
    services.enter_context(server.client)
    first = services.worker("a")
    server.wait_until_healthy()
    where = f"--connect={services.address}"
    assert "without it, no worker is left" in complaint(command("drain", "a", where))
    assert "there are: a" in complaint(command("drain", "z", where))
    with lahar.connect(services.address) as client:
        program = client.attach()
        expected = list(program.generate(PROMPT, max_tokens=300))
        services.worker("b")
        eventually(lambda: len(program.stages) == 2)
        stream = program.generate(PROMPT, max_tokens=300)
        head = next(stream)
        client.drain("a")
        assert [head, *stream] == expected
        assert first.wait(PATIENCE_S) == 0
        assert layers(client) == {"b": (0, 2)}


def test_up_restarts_its_worker_but_not_a_drained_one(services):
    flags = ["--listen", services.address, "--workers=2", "--device=cpu"]
    up = services.start("up", *flags)
    dying = services.wait_for("worker-0", "worker-1")[0]
    output(command("drain", "worker-1", f"--connect={services.address}"))
    with lahar.connect(services.address) as client:
        program = client.load(mixed_graph())
        os.kill(dying.pid, signal.SIGKILL)
        eventually(lambda: program.interrupted)
        check_mixed(program.step({"x": X}))
        (restarted,) = client.status().workers
    assert (restarted.name, restarted.pid == dying.pid) == ("worker-0", False)
    up.terminate()
    assert up.wait() == 0


def test_a_worker_that_is_back_before_it_was_missed_is_counted_once(services, tiny_folder):
    services.scheduler('worker_timeout_s = 100_000\nplacement = "spread"')
    link = services.enter_context(Proxy(port_of(services.address)))
    services.worker("a")
    rebooted = services.worker("b", connect=link.address)
    services.wait_for("a", "b")
    with lahar.connect(services.address) as client:
        program = load(client, tiny_folder)
        link.cut()
        rebooted.kill()
        successor = services.worker("b")
        eventually(lambda: successor.pid in [worker.pid for worker in client.status().workers])
        expected = reference.greedy(tiny_folder, PROMPT, 6)
        assert list(program.generate(PROMPT, max_tokens=len(expected))) == expected
        assert list(layers(client)) == ["a", "b"]
        spans = [stage.layers for stage in program.stages]
        assert [n for first, last in spans for n in range(first, last + 1)] == [0, 1, 2]


def patched_worker(services, folder, name, body):
    """`body` runs before each of its steps."""
    (folder / "sitecustomize.py").write_text(
        "import trio\n"
        "from pathlib import Path\n"
        "from lahar.protocol.errors import DeviceError\n"
        "from lahar.worker.executor import Executor\n"
        "launch = Executor.launch\n"
        "async def patched(self, job):\n"
        "    if 'x' not in job.values or not job.runs[0].pages:  # Not while it calibrates.\n"
        f"        {body}\n"
        "    return await launch(self, job)\n"
        "Executor.launch = patched\n"
    )
    return services.worker(name, env=importing_from(folder))


def test_a_worker_that_cannot_run_the_model_costs_neither_the_service_nor_a_drained_worker(
    services, tmp_path, tiny_folder
):
    settings = f'model = "{tiny_folder}"\nport = 0\nplacement = "spread"\ncontext = 64'
    scheduler = services.scheduler(settings)
    good = services.worker("a")
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        eventually(lambda: client.status().serving)
        program = client.attach()
        expected = list(program.generate(PROMPT, max_tokens=8))
        patched_worker(services, tmp_path, "b", "raise MemoryError")
        eventually(lambda: len(program.stages) == 2)
        assert list(program.generate(PROMPT, max_tokens=8)) == expected
        assert layers(client) == {"a": (0, 2), "b": None}
        with pytest.raises(LaharError, match="cannot drain worker 'a'"):
            client.drain("a")
    assert good.poll() is None
    assert "worker 'b' failed: MemoryError" in scheduler.log()


def test_a_slow_step_is_not_a_dead_worker(services, tmp_path):
    scheduler = services.scheduler("worker_timeout_s = 3")
    patched_worker(services, tmp_path, "a", "await trio.sleep(5)")
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        check_serves(client)
    assert "warning" not in scheduler.log()


def test_a_device_that_hangs_loses_its_work_though_its_worker_beats(services, tmp_path):
    scheduler = services.scheduler("step_timeout_s = 2\nmin_workers = 2")
    hang = "with trio.CancelScope(shield=True): await trio.sleep_forever()"
    services.worker("a")
    patched_worker(services, tmp_path, "b", hang)
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        check_serves(client)
        assert list(layers(client)) == ["a"]
    assert "finished no step for 2 s" in scheduler.log()


@pytest.mark.slow
def test_a_graph_that_hangs_every_worker_fails_in_the_end(services, tmp_path):
    services.scheduler("step_timeout_s = 1")
    patched_worker(services, tmp_path, "a", "await trio.sleep_forever()")
    with (
        lahar.connect(services.address, timeout_s=PATIENCE_S) as client,
        pytest.raises(LaharError, match="finished no step for 1 s; that makes 6 losses"),
    ):
        check_serves(client)


def test_a_lost_device_is_a_lost_worker(services, tmp_path, tiny_folder):
    services.scheduler('placement = "spread"')
    services.worker("a")
    lose = "if job.number == 3: raise DeviceError('the device was lost')"
    lost = patched_worker(services, tmp_path, "b", lose)
    services.wait_for("a", "b")
    expected = reference.greedy(tiny_folder, PROMPT, 8)
    with lahar.connect(services.address) as client:
        tokens = list(load(client, tiny_folder).generate(PROMPT, max_tokens=8))
    assert (len(tokens), tokens[: len(expected)]) == (8, expected)
    assert (lost.wait(PATIENCE_S), "the device was lost" in lost.log()) == (2, True)


def test_workers_that_cannot_reach_each_other_name_the_port(services, tiny_folder):
    services.scheduler('placement = "spread"')
    closed, cap = free_address(), 'device = "cpu"\nmax_memory = "4MB"'
    services.worker("a", cap)
    services.worker("b", f'{cap}\nadvertise = "{closed}"')
    services.wait_for("a", "b")
    with lahar.connect(services.address) as client:
        with load(client, tiny_folder, step_tokens=1) as program:
            assert [stage.worker for stage in program.stages] == ["a"]
            status = output(command("status", f"--connect={services.address}"))
        assert f"Left out b: worker 'a' cannot reach worker 'b': {closed} (no answer)" in status
        with pytest.raises(LaharError, match=rf"cannot reach worker 'b': {closed} .* not fit"):
            load(client, tiny_folder, context=10_000, step_tokens=1)


def test_a_second_load_sends_no_weights_and_the_cache_keeps_to_its_cap(services, tmp_path):
    first, second = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    size = sum(map(len, Model(first).weights.values()))
    services.scheduler()
    link = services.enter_context(Proxy(port_of(services.address)))
    settings, env = f'device = "cpu"\nmax_cache = {size * 3 // 2}', {"LAHAR_CACHE": str(tmp_path)}
    services.worker("a", settings, env=env, connect=link.address)
    services.wait_for("a")

    def sent_for(folder):
        before = link.passed_bytes
        with load(client, folder) as program:
            logits = program.step({"tokens": PROMPT})["logits"][0]
        expected = reference.logits(folder, PROMPT)[-1]
        np.testing.assert_allclose(logits, expected, atol=reference.LOGIT_TOLERANCE)
        assert sum(f.stat().st_size for f in (tmp_path / "weights").iterdir()) <= size * 3 // 2
        return (link.passed_bytes - before) / size

    with lahar.connect(services.address) as client:
        eventually(lambda: client.status().links)
        assert sent_for(first) > 1
        assert sent_for(first) < 0.1
        largest = max((tmp_path / "weights").iterdir(), key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[::-1])
        assert 0.1 < sent_for(first) < 0.5
        assert sent_for(second) > 1
        assert sent_for(second) < 0.1


def test_a_follower_that_lags_misses_steps_and_is_told_how_many():
    with lahar.local_cluster(device="cpu") as address, lahar.connect(address) as client:
        program = client.load(mixed_graph())
        with client.follow() as feed:
            for _ in range(steps := CREDIT + 50):
                program.step({"x": X})
            events = [next(feed) for _ in range(CREDIT)]
            check_serves(client)
            while isinstance(event := next(feed), StepTimed) or event.program == events[0].program:
                events.append(event)
        assert events[0].stages == program.stages
        assert sum(isinstance(event, StepTimed) for event in events) + feed.dropped == steps
        assert feed.dropped >= 50
        assert list(feed) == []


def test_independent_branches_run_at_the_same_time(services, tmp_path):
    """Each branch waits until the other has begun."""
    meet = (
        f"names = job.wanted & {{'left', 'right'}}; mark = lambda n: Path({str(tmp_path)!r}, n)\n"
        "        for name in names: mark(name).touch()\n"
        "        while names and not all(mark(n).exists() for n in ('left', 'right')):\n"
        "            await trio.sleep(0.01)"
    )
    services.scheduler("min_workers = 2")
    for name in "ab":
        patched_worker(services, tmp_path, name, meet)
    graph, matrices = lahar.Graph(), np.random.default_rng(0).normal(size=(3, 32, 32))
    stem = graph.apply("matmul", graph.input("x", ("tokens", 32)), graph.weight("s", matrices[0]))
    ends = (
        graph.apply("matmul", stem, graph.weight(f"{name}.w", matrix), name=name)
        for name, matrix in zip(("left", "right"), matrices[1:], strict=True)
    )
    graph.output(graph.apply("add", *ends, name="y"))
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        result = client.submit(graph, {"x": X})["y"]
    np.testing.assert_allclose(result, X @ matrices[0].T @ matrices[1:].sum(0).T, atol=1e-3)
