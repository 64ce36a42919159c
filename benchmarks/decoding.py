#!/usr/bin/env python3
"""Measure what speculation and 16-bit activations gain, and what penalties and grammars cost.

    python benchmarks/decoding.py prediction llama-8b.gguf
    python benchmarks/decoding.py far llama-8b.gguf
    python benchmarks/decoding.py link llama-8b.gguf
    python benchmarks/decoding.py mtp qwen3.5-27b-mtp.gguf
    python benchmarks/decoding.py steering llama-8b.gguf

A prediction is the model's own sampled answer, with one token in ten changed or with all of them.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch
from urllib.request import urlopen

import engines
from cluster import Cluster
from results import Row, save, shown
from serving import server

import lahar
from lahar.scheduler.serving.speculation.pace import Depth, Pace

TOKENS, PROMPT = 256, list(range(300, 332))
_MTP_TOKENS, _WARM_UPS = 60, 4
# Steps of different sizes round differently. At a temperature of 1, that can decide a near tie
# between a random model's tokens, and from there on the answer is not the one that was predicted.
_BY_SEED_ALONE = 100
_LONG_PROMPT = 4096
_IN_32_BITS = """
from lahar.__main__ import main
from lahar.scheduler.planning import stages
stages._FASTEST_NARROWED_GBPS = 0
main()
"""
_SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": TOKENS}


def in_turn(*works: Callable[[], int]) -> list[list[float]]:
    """For each work, tokens a second in each run. The first must be warm; the others warm up."""

    def rate(work: Callable[[], int]) -> float:
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    for work in works[1:] * _WARM_UPS:
        work()
    return [*map(list, zip(*([*map(rate, works)] for _ in range(engines.RUNS)), strict=True))]


def with_guesses(address: str, path: Path, cases: Sequence[tuple[int, int]]) -> Iterator[Row]:
    """Each case is a number of streams, and how many tokens of ten are changed."""
    model = lahar.Model(path)
    room = {"context": len(PROMPT) + TOKENS, "sequences": max(cases)[0]}
    with (
        lahar.connect(address) as client,
        client.load(model.graph, weights=model.weights, **room) as program,
    ):

        def answers(guesses: Sequence[list[int] | None]) -> list[list[int]]:
            begun = [
                program.generate(
                    PROMPT,
                    max_tokens=TOKENS,
                    sampling=lahar.Sampling(temperature=_BY_SEED_ALONE, seed=seed),
                    speculate=guess is not None,
                    prediction=guess,
                )
                for seed, guess in enumerate(guesses)
            ]
            return [*map(list, begun)]

        def count(guesses: Sequence[list[int] | None]) -> int:
            return sum(map(len, answers(guesses)))

        for streams, changed in cases:
            guesses = [
                [token ^ (at % 10 >= 10 - changed) for at, token in enumerate(answer)]
                for answer in answers([None] * streams)
            ]
            plain, found = in_turn(partial(count, [None] * streams), partial(count, guesses))
            yield Row(f"{streams} streams, {changed} in 10 changed", found, plain)


def prediction(path: Path, device: str) -> Iterator[Row]:
    with lahar.local_cluster(device=device) as address:
        yield from with_guesses(address, path, [(1, 1), (1, 10), (32, 10)])


def far(path: Path, device: str) -> Iterator[Row]:
    """Three workers, behind proxies that add 10 ms to each hop."""
    with Cluster('placement = "spread"', *3 * [f'device = "{device}"'], delay_ms=10) as cluster:
        (row,) = with_guesses(cluster.address, path, [(1, 1)])
    yield replace(row, work=f"Far, {row.work}")


def link(path: Path, device: str) -> Iterator[Row]:
    """Two workers, behind proxies that add 0.1 ms to each hop and carry 1 Gbit/s."""

    def prefill(program: lahar.Program) -> int:
        prompt = random.choices(range(model.vocabulary_size), k=_LONG_PROMPT)
        list(program.generate(prompt, max_tokens=1))
        return _LONG_PROMPT

    model, works = lahar.Model(path), []
    settings = 'placement = "spread"', *2 * [f'device = "{device}"']
    with ExitStack() as stack:
        for command in (sys.executable, "-c", _IN_32_BITS), engines.LAHAR:
            cluster = stack.enter_context(Cluster(*settings, delay_ms=0.1, program=command))
            client = stack.enter_context(lahar.connect(cluster.address))
            program = client.load(model.graph, weights=model.weights, context=_LONG_PROMPT + 1)
            works.append(partial(prefill, stack.enter_context(program)))
        works[0]()
        whole, narrow = in_turn(*works)
    yield Row(f"Prefill {_LONG_PROMPT:,}, in 16 bits", narrow, whole)


def mtp(path: Path, device: str) -> Iterator[Row]:
    """Every step is made to draft three tokens, which random weights would not make worthwhile."""

    def depth(*_: object, by_model: bool = False) -> Depth:
        return Depth(4 if by_model else 1)

    def milliseconds(tokens: int) -> float:
        """The median of one answer, from the end of a step to the end of the next."""
        events.clear()
        how = {"sampling": lahar.Sampling(temperature=1), "speculate": tokens > 1}
        list(program.generate(PROMPT[:1], max_tokens=_MTP_TOKENS, **how))
        steps = pairwise(each for each in events if isinstance(each, lahar.StepTimed))
        return median(b.finished_ns - a.finished_ns for a, b in steps if b.tokens == tokens) / 1e6

    model, events = lahar.Model(path, drafts=True), list[lahar.TimingEvent]()
    with (
        patch.object(Pace, "depth", depth),
        lahar.local_cluster(device=device) as address,
        lahar.connect(address) as client,
        client.load(model.graph, weights=model.weights, on_timing=events.append) as program,
    ):
        found, plain = ([milliseconds(n) for _ in range(1 + engines.RUNS)][1:] for n in (4, 1))
    yield Row("Milliseconds a step", found, plain)


def steering(path: Path, device: str) -> Iterator[Row]:
    def complete(fields: dict[str, object]) -> int:
        body = {"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": True} | fields
        with urlopen(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode()) as reply:
            return int(json.load(reply)["usage"]["completion_tokens"])

    def together(requests: list[dict[str, object]]) -> int:
        return sum(clients.map(complete, requests))

    flags = "--no-speculation", "--context", 1024, "--device", device
    cases = {"A penalty": {"presence_penalty": 1.5}, "A schema": {"json_schema": _SCHEMA}}
    with (
        server(*engines.LAHAR, "serve", path, *flags) as port,
        ThreadPoolExecutor(8) as clients,
    ):
        for others in (0, 7):
            works = [partial(together, [each, *[{}] * others]) for each in ({}, *cases.values())]
            works[0]()
            plain, *rates = in_turn(*works)
            for name, found in zip(cases, rates, strict=True):
                yield Row(f"{name}, beside {others} streams", found, plain)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (prediction, far, link, mtp, steering)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=engines.RUNS, help="to take the median of")
    parser.add_argument("--json", type=Path, help="a file for every run's figure")
    arguments = parser.parse_args()
    engines.RUNS = arguments.runs
    save(arguments.json, shown(parts[arguments.part](arguments.model, arguments.device)))
