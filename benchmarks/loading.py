"""Loads a model once, on a worker of its own, for any number of `lahar bench`'s workloads."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import engines
import trio

import lahar
from lahar.cli.bench import Bench, Workload
from lahar.local import open_cluster, worker_configs
from lahar.protocol.client.arrays import weight_bytes

GREEDY = lahar.Sampling()
# A worker times each kernel of the first few steps of a size, so short prompts warm up for longer.
_ONE_STEP, _TIMED_STEPS = 512, 3


def workload(
    prompt: int = 0,
    tokens: int = 0,
    depth: int = 0,
    streams: int = 1,
    sampling: lahar.Sampling = GREEDY,
) -> Workload:
    runs = engines.RUNS + _TIMED_STEPS * (0 < prompt <= _ONE_STEP)
    return Workload(prompt, tokens, depth, streams, runs, sampling)


@asynccontextmanager
async def loaded(
    graph: lahar.Graph,
    model: lahar.Model,
    works: Sequence[Workload],
    worker: Mapping[str, Any],
    on_timing: Callable[[lahar.TimingEvent], object] = lambda _: None,
) -> AsyncIterator[lahar.AsyncProgram]:
    """With room for each of the workloads. `worker` holds settings of a worker's config."""
    context = max(work.context for work in works)
    sequences = max(work.streams for work in works)
    async with (
        open_cluster(worker_configs(1, **worker)) as scheduler,
        lahar.connect_async(scheduler.address) as client,
    ):
        scheduler.library.weights |= weight_bytes(graph, model.weights)
        room: dict[str, Any] = {"context": context, "sequences": sequences}
        with await client.load(graph, weights=model.weights, on_timing=on_timing, **room) as it:
            yield it


async def rates_on(program: lahar.AsyncProgram, model: lahar.Model, work: Workload) -> list[float]:
    """Tokens a second in each run of a workload that only prefills, or only decodes."""
    found = await Bench(program, model.vocabulary_size, work, is_shared=True).run()
    return (found["prefill"] or found["decode"])[-engines.RUNS :]


def lahar_rates(path: Path, works: Sequence[Workload], **worker: Any) -> list[list[float]]:
    async def measure() -> list[list[float]]:
        async with loaded(graph, model, works, worker) as program:
            return [await rates_on(program, model, work) for work in works]

    graph = (model := lahar.Model(path)).graph
    return trio.run(measure)
