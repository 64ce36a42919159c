"""A warmed-up server's steps give NumPy's results, and never wait to be prepared."""

from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import trio

from lahar.protocol.steps import Save
from lahar.worker.checks import tolerance
from lahar.worker.gpu import trials, warm_up
from lahar.worker.kernels import tuning
from lahar.worker.kernels.tuning import Tuner
from support.gpu import (
    F16,
    LIMITS,
    RandomGraph,
    assert_same_outputs,
    load,
    narrowed,
    run_of,
    run_steps,
)

SMALL = LIMITS.model_copy(
    update={"context": 512, "step_tokens": 16, "long_step_tokens": 32, "step_rows": 4}
)
WIDTH = 16
PAGES = (range(8), range(8, 16), range(16, 24))


@pytest.fixture(autouse=True)
def _quick_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_STEADY_SECONDS", 0)
    monkeypatch.setattr(warm_up, "IDLE_SECONDS", 0.02)


@pytest.fixture
def graph():
    """It has both a KV cache and recurrent state."""
    graph = RandomGraph()
    x, taps = graph.input("x", ("tokens", WIDTH)), graph.weight("taps", graph.normal(WIDTH, 2))
    x = graph.apply("causal_conv", x, graph.recurrent_state("recent", WIDTH), taps)
    cache = graph.apply("kv_cache_write", x, graph.state("cache", WIDTH))
    graph.output(graph.apply("flash_attn", x, cache, cache, head_dim=8))
    return graph


def steps_of(graph, *steps):
    """Each step gives the number of tokens that each sequence adds."""
    lengths, made = [0] * len(PAGES), []
    for counts in steps:
        runs = []
        for slot, count in enumerate(counts):
            at, lengths[slot] = lengths[slot], lengths[slot] + count
            state = {"source": slot if at else None, "saves": (Save(at + count, slot),)}
            runs += [run_of(count, at, PAGES[slot], **state)] if count else []
        made.append((runs, {"x": graph.normal(sum(counts), WIDTH)}))
    return made


@asynccontextmanager
async def warmed_up(loaded):
    (warming,) = loaded.executor.warm_ups(loaded.outputs)
    warming.prepare()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(warming.run)
        yield warming._recorder
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def serving(gpu, graph):
    """Yields a way to run one step, and the recorder."""

    async def step(runs, inputs):
        await (await loaded.executor.launch(job := loaded.job(runs, inputs)))()
        return job

    with load(gpu, graph, limits=SMALL) as loaded:
        async with warmed_up(loaded) as recorder:
            yield step, recorder


async def expected(graph, steps):
    return await trio.to_thread.run_sync(run_steps, None, graph, steps, None, SMALL)


async def until(holds):
    with trio.fail_after(120):
        while not holds():  # noqa: ASYNC110 (there is no event for it)
            await trio.sleep(0.01)


async def test_no_step_of_a_new_shape_waits(plain_gpu, graph):
    steps = steps_of(graph, (20,), (1, 17, 2), (1, 1), (0, 0, 3), (1,), (16, 16), *[(32,)] * 8)
    async with serving(plain_gpu, graph) as (step, _):
        jobs = [await step(*each) for each in steps]
    assert [job.setup_ns for job in jobs] == [0] * len(steps)
    assert_same_outputs(jobs, await expected(graph, steps), F16)


async def test_a_shape_is_timed_once_it_has_a_recording_of_its_own(float_gpu, graph):
    steps = steps_of(graph, (2,), (2,))
    async with serving(float_gpu, graph) as (step, recorder):
        first = await step(*steps[0])
        await until(lambda: any(key not in recorder.pinned for key in recorder.prepared))
        second = await step(*steps[1])
    assert (first.dispatch_ns, first.setup_ns, second.setup_ns) == ([], 0, 0)
    assert second.dispatch_ns
    assert_same_outputs([first, second], await expected(graph, steps), F16)


async def test_tuning_between_steps_leaves_their_state_alone(plain_gpu, graph):
    gpu, rng = narrowed(plain_gpu), np.random.default_rng(0)
    gpu.tuner = Tuner(replace(gpu.device.info, timestamp_bits=64))
    steps = steps_of(graph, (20, 3), *[(1, 1)] * 20)
    async with serving(gpu, graph) as (step, recorder):
        jobs = []
        for each in steps[:-1]:
            jobs.append(await step(*each))
            await trio.sleep(rng.uniform(0, 0.1))
        await until(lambda: all(each.is_tuned for each in recorder.prepared.values()))
        jobs.append(await step(*steps[-1]))
    assert gpu.tuner.timings_ns
    assert not any(job.setup_ns for job in jobs)
    assert_same_outputs(jobs, await expected(graph, steps), F16)


async def test_an_idle_server_checks_its_kernels_on_state_that_is_not_stale(
    plain_gpu, graph, monkeypatch
):
    def is_close(actual, expected):
        compared.append(expected)
        return tolerance.is_close(actual, expected)

    monkeypatch.setattr(trials, "is_close", is_close)
    gpu, compared = narrowed(plain_gpu), []
    gpu.tuner = Tuner(replace(gpu.device.info, timestamp_bits=64))
    with load(gpu, graph, limits=SMALL) as loaded:
        for runs, inputs in steps_of(graph, *[(32,)] * 16):
            job = loaded.job(runs, {"x": inputs["x"] * np.nan})
            await (await loaded.executor.launch(job))()
        compared.clear()
        async with warmed_up(loaded) as recorder:
            await until(lambda: all(each.is_tuned for each in recorder.prepared.values()))
    assert compared
    assert all(np.isfinite(each).all() and each.std() for each in compared)


async def test_a_lone_token_soon_has_a_cover_of_its_own_size(float_gpu, graph):
    async with serving(float_gpu, graph) as (_, recorder):
        prepared = recorder.prepared
        assert {key.shape.tokens for key in prepared} == {4, 32}
        await until(lambda: any(k.shape.tokens == 1 and k in recorder.pinned for k in prepared))


async def test_the_first_arena_has_room_for_the_hungriest_winners(plain_gpu):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 1024))
    graph.output(graph.apply("dmmv", x, graph.matrix("w", "q4_0", 1024, 1024)))
    gpu = narrowed(plain_gpu, compute_units=16)
    gpu.tuner = Tuner(replace(gpu.device.info, timestamp_bits=64))
    with load(gpu, graph, limits=SMALL) as loaded:
        (warming,) = loaded.executor.warm_ups(loaded.outputs)
        warming.prepare()
        recorder = warming._recorder
        arena, key = recorder.arena_of(0), max(recorder.prepared, key=lambda key: key.shape)
        lower = partial(recorder._lower, key.shape, gpu.device.info, *recorder._whole(key))
        first, *others = (plan.arena_bytes for plan in gpu.tuner.candidates(lower))
    assert 2 * first < max(others) <= arena.size
