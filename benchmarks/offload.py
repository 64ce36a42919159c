#!/usr/bin/env python3
"""Measure a model that is larger than the video memory that its worker may use.

    python benchmarks/offload.py decode qwen3.5-35b-a3b.gguf 8GB
    python benchmarks/offload.py planted qwen3.5-35b-a3b.gguf 8GB
    python benchmarks/offload.py prefill qwen3.5-35b-a3b.gguf 8GB --cpu-layers 29

A token's bound is its time when the model is resident, plus its fetched bytes at the speed of the
bus. Random routers say nothing about hit rates, so `planted` chooses the routes itself.
"""

import argparse
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median

import engines
import numpy as np
import psutil
import trio
from loading import loaded, rates_on, workload

import lahar
from lahar.protocol.timing import Offloaded

TOKENS, PROMPT = 64, 4096
PLANTED_HIT_RATES = (0, 0.67, 0.81)
_PLANTED, _CHOSEN_LOGIT = "planted", 1000

Task = Callable[[lahar.AsyncProgram], Awaitable[list[float]]]
"""Returns tokens a second, for each of its runs."""


@dataclass(frozen=True)
class Result:
    rate: float
    hit_rate: float
    fetched_bytes: float
    """In one step."""
    offloaded: Offloaded | None
    gpu_bytes: int
    host_bytes: int

    def __str__(self) -> str:
        spilled = self.offloaded.host_bytes if self.offloaded else 0
        return (
            f"{self.rate:,.1f} tokens/s, {self.hit_rate:.0%} hits, "
            f"{self.fetched_bytes / 1e6:,.0f} MB a step, {self.gpu_bytes / 1e9:.2f} GB on the GPU, "
            f"{self.host_bytes / 1e9:.2f} GB on the host for {spilled / 1e9:.2f} GB of weights"
        )


async def measure(
    graph: lahar.Graph, model: lahar.Model, tasks: Sequence[Task], max_memory: str | None
) -> list[Result]:
    events: list[lahar.TimingEvent] = []
    idle_bytes, free_bytes = engines.gpu_bytes() or 0, psutil.virtual_memory().available
    worker, results = {"max_memory": max_memory}, []
    async with loaded(graph, model, [workload(PROMPT)], worker, events.append) as program:
        for task in tasks:
            events.clear()
            rate = median(await task(program))
            spans = [each.stages[0] for each in events if isinstance(each, lahar.StepTimed)]
            spans = spans[len(spans) // 2 :]  # The cache is warm by then.
            hits, misses = np.sum([(span.expert_hits, span.expert_misses) for span in spans], 0)
            results.append(
                Result(
                    rate,
                    hits / max(1, hits + misses),
                    mean(span.fetched_bytes for span in spans),
                    program.stages[0].offloaded,
                    (engines.gpu_bytes() or 0) - idle_bytes,
                    free_bytes - psutil.virtual_memory().available,
                )
            )
    return results


def against_the_bound(
    graph: lahar.Graph, model: lahar.Model, tasks: dict[str, Task], max_memory: str
) -> None:
    capped, resident = (
        trio.run(measure, graph, model, [*tasks.values()], most) for most in (max_memory, None)
    )
    for name, found, plain in zip(tasks, capped, resident, strict=True):
        assert found.offloaded, "the model fits"
        bound = 1 / plain.rate + found.fetched_bytes / found.offloaded.bus_gbps / 1e9
        print(
            f"{name}: {found}. Resident: {plain.rate:,.1f} tokens/s. Bus: "
            f"{found.offloaded.bus_gbps:.1f} GB/s. Time over bound: {1 / found.rate / bound:.2f}",
            flush=True,
        )


def decode(model: lahar.Model, options: argparse.Namespace) -> None:
    work = workload(tokens=TOKENS, sampling=lahar.Sampling(temperature=1))
    task = partial(rates_on, model=model, work=work)
    if options.only_capped:
        print(*trio.run(measure, model.graph, model, [task], options.max_memory))
    else:
        against_the_bound(model.graph, model, {"Temperature 1": task}, options.max_memory)


def routes_that_hit(share: float, experts: int, active: int) -> Iterator[list[int]]:
    """A hit repeats an expert of the step before. A miss takes the one used longest ago."""
    by_age = list(range(experts))
    for step in itertools.count():
        hits = int((step + 1) * active * share) - int(step * active * share)
        chosen = by_age[: active - hits] + by_age[experts - hits :]
        by_age = [expert for expert in by_age if expert not in chosen] + chosen
        yield chosen


def planted(model: lahar.Model, options: argparse.Namespace) -> None:
    """An input is added to every router's logits. Each token is a round trip from the client."""
    graph = model.graph.copy()
    routers = [node for node in graph.nodes if node.op is lahar.OpType.SOFTMAX_TOPK]
    experts, active = graph.buffers[routers[0].inputs[0]].width, int(routers[0].params["count"])
    bias = graph.input(_PLANTED, ("tokens", experts))
    for node in routers:
        logits, *others = node.inputs
        biased = graph.apply("add", logits, bias, name=f"{node.name}_bias", layer=node.layer_index)
        graph.set_inputs(node.id, [biased, *others])

    async def rates(share: float, program: lahar.AsyncProgram) -> list[float]:
        await program.reset()
        times = []
        for chosen in itertools.islice(routes_that_hit(share, experts, active), 4 * TOKENS):
            row = np.isin(np.arange(experts), chosen)[None] * np.float32(_CHOSEN_LOGIT)
            times.append(time.perf_counter())
            await program.step({"tokens": [300], _PLANTED: row}, outputs=["next_token"])
        return [TOKENS / (times[-1] - times[-1 - TOKENS])]

    tasks = {f"Planted, {share:.0%}": partial(rates, share) for share in PLANTED_HIT_RATES}
    against_the_bound(graph, model, tasks, options.max_memory)


def prefill(model: lahar.Model, options: argparse.Namespace) -> None:
    task = partial(rates_on, model=model, work=workload(PROMPT))
    (found,) = trio.run(measure, model.graph, model, [task], options.max_memory)
    flags = "-ncmoe", options.cpu_layers, "-mmp", 0, "-b", PROMPT, "-ub", PROMPT, "-p", PROMPT
    with engines.GpuPeak() as peak:
        theirs = median(engines.llama_bench(options.model, *flags, "-n", 0)[PROMPT, 0])
    print(
        f"Lahar: {found}. llama.cpp: {theirs:,.1f} tokens/s, {peak.bytes / 1e9:.2f} GB on the GPU. "
        f"Ratio: {found.rate / theirs:.2f}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decode, planted, prefill)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("max_memory")
    parser.add_argument("--cpu-layers", type=int, default=0, help="llama.cpp's -ncmoe")
    parser.add_argument("--only-capped", action="store_true", help="skip the resident decode")
    parser.add_argument("--runs", type=int, default=engines.RUNS, help="to take the median of")
    arguments = parser.parse_args()
    engines.RUNS = arguments.runs
    parts[arguments.part](lahar.Model(arguments.model), arguments)
