#!/usr/bin/env python3
"""Measure a model that is larger than the video memory that its worker may use.

    python benchmarks/offload.py decode qwen3.5-35b-a3b.gguf 8GB
    python benchmarks/offload.py planted qwen3.5-35b-a3b.gguf 8GB
    python benchmarks/offload.py prefill qwen3.5-35b-a3b.gguf 8GB --cpu-layers 29
    python benchmarks/offload.py plan gpt-oss-120b.gguf 16GB

A token's bound is its time when the model is resident, plus its fetched bytes at the speed of the
bus. Random routers say nothing about hit rates, so `planted` chooses the routes itself.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, median

import engines
import numpy as np
import psutil
import trio
from loading import loaded, rates_on, workload
from results import Row, save, shown

import lahar
from lahar.protocol.timing import Offloaded

TOKENS, PROMPT = 64, 4096
PLANTED_HIT_RATES = (0, 0.67, 0.81)
_PLANTED, _CHOSEN_LOGIT = "planted", 1000

Task = Callable[[lahar.AsyncProgram], Awaitable[list[float]]]
"""Returns tokens a second, for each of its runs."""


@dataclass(frozen=True)
class Result:
    rates: list[float]
    hit_rate: float
    fetched_bytes: float
    """In one step."""
    offloaded: Offloaded | None
    gpu_bytes: int = 0
    host_bytes: int = 0

    def row(self, work: str, baseline: list[float], **more: float) -> Row:
        assert self.offloaded, "the model fits"
        facts = {
            "hit_rate": self.hit_rate,
            "fetched_mb_a_step": self.fetched_bytes / 1e6,
            "bus_gbps": self.offloaded.bus_gbps,
            "gpu_gb": self.gpu_bytes / 1e9,
            "host_gb": self.host_bytes / 1e9,
            "offloaded_gb": self.offloaded.host_bytes / 1e9,
        }
        return Row(work, self.rates, baseline, facts=facts | more)


def used_bytes() -> tuple[int, int]:
    """On the GPU and on the host, by every process."""
    memory = psutil.virtual_memory()
    return engines.gpu_bytes() or 0, memory.total - memory.available


async def measure(
    graph: lahar.Graph, model: lahar.Model, tasks: Sequence[Task], max_memory: str | None
) -> list[Result]:
    """Its memory is what the machine gets back when the worker ends."""
    events: list[lahar.TimingEvent] = []
    worker, results = {"max_memory": max_memory}, []
    async with loaded(graph, model, [workload(PROMPT)], worker, events.append) as program:
        for task in tasks:
            events.clear()
            rates = await task(program)
            spans = [each.stages[0] for each in events if isinstance(each, lahar.StepTimed)]
            spans = spans[len(spans) // 2 :]  # The cache is warm by then.
            hits, misses = np.sum([(span.expert_hits, span.expert_misses) for span in spans], 0)
            fetched_bytes = mean(span.fetched_bytes for span in spans)
            offloaded = program.stages[0].offloaded
            results.append(Result(rates, hits / max(1, hits + misses), fetched_bytes, offloaded))
        used = used_bytes()
    gpu_bytes, host_bytes = np.subtract(used, used_bytes()).tolist()
    return [replace(each, gpu_bytes=gpu_bytes, host_bytes=host_bytes) for each in results]


def against_the_bound(
    graph: lahar.Graph, model: lahar.Model, tasks: dict[str, Task], max_memory: str
) -> Iterator[Row]:
    capped, resident = (
        trio.run(measure, graph, model, [*tasks.values()], most) for most in (max_memory, None)
    )
    for name, found, plain in zip(tasks, capped, resident, strict=True):
        assert found.offloaded, "the model fits"
        bound = 1 / median(plain.rates) + found.fetched_bytes / found.offloaded.bus_gbps / 1e9
        yield found.row(name, plain.rates, time_over_bound=1 / median(found.rates) / bound)


def sampled_decode(model: lahar.Model) -> Task:
    work = workload(tokens=TOKENS, sampling=lahar.Sampling(temperature=1))
    return partial(rates_on, model=model, work=work)


def decode(model: lahar.Model, options: argparse.Namespace) -> Iterator[Row]:
    tasks = {"Temperature 1": sampled_decode(model)}
    return against_the_bound(model.graph, model, tasks, options.max_memory)


def plan(model: lahar.Model, options: argparse.Namespace) -> Iterator[Row]:
    """The baseline is what `lahar plan` predicts, given the measured hit rate."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "cluster.toml")
        scheduler = f"[scheduler]\ncontext = {PROMPT}\nsequences = 1\nspeculation = false"
        config.write_text(f'{scheduler}\n[[workers]]\nmax_memory = "{options.max_memory}"')
        flags = "--config", config, "--json"
        planned = json.loads(engines.output_of(*engines.LAHAR, "plan", options.model, *flags))
    (found,) = trio.run(measure, model.graph, model, [sampled_decode(model)], options.max_memory)
    token_s = 1 / planned["predicted"]["decode_tokens_per_s"]
    offloaded = Offloaded(**planned["stages"][0]["offloaded"])
    if assumed := offloaded.assumed_hit_rate:
        token_s += offloaded.token_ns / 1e9 * (assumed - found.hit_rate) / (1 - assumed)
    yield found.row("Temperature 1, against the plan", [1 / token_s])


def routes_that_hit(share: float, experts: int, active: int) -> Iterator[list[int]]:
    """A hit repeats an expert of the step before. A miss takes the one used longest ago."""
    by_age = list(range(experts))
    for step in itertools.count():
        hits = int((step + 1) * active * share) - int(step * active * share)
        chosen = by_age[: active - hits] + by_age[experts - hits :]
        by_age = [expert for expert in by_age if expert not in chosen] + chosen
        yield chosen


def planted(model: lahar.Model, options: argparse.Namespace) -> Iterator[Row]:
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
    return against_the_bound(graph, model, tasks, options.max_memory)


def prefill(model: lahar.Model, options: argparse.Namespace) -> Iterator[Row]:
    task = partial(rates_on, model=model, work=workload(PROMPT))
    (found,) = trio.run(measure, model.graph, model, [task], options.max_memory)
    flags = "-ncmoe", options.cpu_layers, "-mmp", 0, "-b", PROMPT, "-ub", PROMPT, "-p", PROMPT
    with engines.GpuPeak() as peak:
        theirs = engines.llama_bench(options.model, *flags, "-n", 0)[PROMPT, 0]
    yield found.row(f"Prefill {PROMPT:,}", theirs, peer_gpu_gb=peak.bytes / 1e9)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decode, planted, prefill, plan)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("max_memory")
    parser.add_argument("--cpu-layers", type=int, default=0, help="llama.cpp's -ncmoe")
    parser.add_argument("--json", type=Path, help="a file for every run's figure")
    parser.add_argument("--runs", type=int, default=engines.RUNS, help="to take the median of")
    arguments = parser.parse_args()
    engines.RUNS = arguments.runs
    save(arguments.json, shown(parts[arguments.part](lahar.Model(arguments.model), arguments)))
