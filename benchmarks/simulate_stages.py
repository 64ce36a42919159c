#!/usr/bin/env python3
"""Simulate a model on several equal GPUs: the real batching core, on a virtual clock.

python benchmarks/simulate_stages.py
"""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from lahar import Sampling
from lahar.protocol.steps import Limits, feed_source, pages_for, steps_in_flight
from lahar.scheduler.serving.batching import Batcher
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.speculation.drafting import Guesser, load_of
from lahar.scheduler.serving.speculation.pace import Pace

STAGES = (2, 4, 8)


@dataclass(frozen=True)
class Costs:
    """In milliseconds. The stages share a step's and a token's costs equally."""

    step: float
    token: float
    hop: float


@dataclass(frozen=True)
class Work:
    streams: int = 32
    prompt: int = 1
    output: int = 128
    acceptance: float | None = None
    """The share of a prediction's tokens that are right. Without it, nothing is guessed."""


CASES = {
    "Equal cost for each token, no wire": Costs(step=0, token=1, hop=0),
    "Like 8B Q4_K_M on a Hopper GPU": Costs(step=2.5, token=0.065, hop=0.3),
}


def prediction_for(answer: Sequence[int], acceptance: float) -> list[int]:
    draw = random.Random(0)
    return [token if draw.random() < acceptance else 0 for token in answer]


@dataclass(frozen=True)
class Stream:
    prompt: Sequence[int]
    answer: Sequence[int]
    prediction: Sequence[int] | None
    """With None nothing is guessed. With an empty one, only the lookup guesses."""


def tokens_per_s(stages: int, costs: Costs, work: Work) -> float:
    answer = range(work.prompt, work.prompt + work.output)
    guess = None if work.acceptance is None else prediction_for(answer, work.acceptance)
    streams = [Stream([answer.stop + n] * work.prompt, answer, guess) for n in range(work.streams)]
    elapsed_ms, _ = simulate(stages, costs, streams)
    return work.streams * work.output / elapsed_ms * 1000


def simulate(stages: int, costs: Costs, streams: Sequence[Stream]) -> tuple[float, int]:
    """The milliseconds and the steps that it takes to give these answers."""
    texts = [[*stream.prompt, *stream.answer] for stream in streams]
    context = max(map(len, texts))
    pages = len(streams) * pages_for(context)
    limits = Limits(context=context, kv_pages=pages, step_tokens=512, step_rows=64)
    batcher, pace = Batcher(limits, stages), Pace(stages)
    pace.measure_overhead((stages + 1) * costs.hop)
    for request, (stream, text) in enumerate(zip(streams, texts, strict=True)):
        sequence = TokenSequence(request, list(stream.prompt), len(text), frozenset(), Sampling())
        if stream.prediction is not None:
            sequence.drafter = Guesser(
                stream.prompt, stream.prediction, lambda: (pace, load_of(batcher.running, limits))
            )
        batcher.add(sequence)
    now, free_at = 0.0, [0.0] * stages
    done_at: list[float] = []
    flights = deque()
    while batcher:
        step = len(done_at)
        if len(flights) < steps_in_flight(stages) and (plan := batcher.plan_step(step)):
            fed = (done_at[feed_source(~name, step, limits)[0]] for name in plan.tokens if name < 0)
            # One stage feeds itself, on the device.
            ready = max([now + costs.hop, *(fed if stages > 1 else ())])
            busy = (costs.step + costs.token * len(plan.tokens)) / stages
            for stage in range(stages):
                free_at[stage] = max(ready, free_at[stage]) + busy
                ready = free_at[stage] + costs.hop
            done_at.append(ready)
            flights.append((plan, busy))
        else:
            plan, busy = flights.popleft()
            now = done_at[plan.number]
            pace.measure(len(plan.tokens), [busy] * stages)
            drawn = [texts[row.sequence.request][row.position + 1] for row in plan.rows]
            batcher.finish(plan.number, drawn)
    return now, len(done_at)


def speedups(costs: Costs, work: Work) -> list[float]:
    return [tokens_per_s(stages, costs, work) / tokens_per_s(1, costs, work) for stages in STAGES]


WORKS = {
    "32 streams, prompts of 1": Work(),
    "32 streams, prompts of 512": Work(prompt=512),
    "1 stream, 90% of a prediction right": Work(streams=1, output=1024, acceptance=0.9),
}

if __name__ == "__main__":
    for (name, costs), (label, work) in product(CASES.items(), WORKS.items()):
        ratios = zip(STAGES, speedups(costs, work), strict=True)
        cells = ", ".join(f"{stages} stages {ratio:.2f}x" for stages, ratio in ratios)
        print(f"{name}; {label}: {cells}")
