#!/usr/bin/env python3
"""Simulate a model on several equal GPUs: the real batching core, on a virtual clock.

python benchmarks/simulate_stages.py
"""

from collections import deque
from dataclasses import dataclass
from itertools import product

from lahar import Sampling
from lahar.protocol.steps import Limits, feed_source, pages_for, steps_in_flight
from lahar.scheduler.serving.batching import Batcher
from lahar.scheduler.serving.sequences import TokenSequence

STREAMS, OUTPUT = 32, 128
STAGES = (2, 4, 8)


@dataclass(frozen=True)
class Costs:
    """In milliseconds. The stages share a step's and a token's costs equally."""

    step: float
    token: float
    hop: float


CASES = {
    "Equal cost for each token, no wire": Costs(step=0, token=1, hop=0),
    "Like 8B Q4_K_M on a Hopper GPU": Costs(step=2.5, token=0.065, hop=0.3),
}


def tokens_per_s(stages: int, costs: Costs, prompt: int) -> float:
    context = prompt + OUTPUT
    limits = Limits(
        context=context, kv_pages=STREAMS * pages_for(context), step_tokens=512, step_rows=64
    )
    batcher = Batcher(limits, stages)
    for request in range(STREAMS):
        batcher.add(TokenSequence(request, [request] * prompt, context, frozenset(), Sampling()))
    now, free_at = 0.0, [0.0] * stages
    done_at: list[float] = []
    flights: deque[tuple[int, int]] = deque()
    while batcher:
        step = len(done_at)
        if len(flights) < steps_in_flight(stages) and (batch := batcher.plan_step(step)):
            fed = (
                done_at[feed_source(~token, step, limits)[0]] for token in batch.tokens if token < 0
            )
            # One stage feeds itself, on the device.
            ready = max([now + costs.hop, *(fed if stages > 1 else ())])
            for stage in range(stages):
                busy = (costs.step + costs.token * len(batch.tokens)) / stages
                free_at[stage] = max(ready, free_at[stage]) + busy
                ready = free_at[stage] + costs.hop
            done_at.append(ready)
            flights.append((step, len(batch.rows)))
        else:
            oldest, rows = flights.popleft()
            now = done_at[oldest]
            batcher.finish(oldest, [0] * rows)
    return STREAMS * OUTPUT / now * 1000


def speedups(costs: Costs, prompt: int) -> list[float]:
    return [
        tokens_per_s(stages, costs, prompt) / tokens_per_s(1, costs, prompt) for stages in STAGES
    ]


if __name__ == "__main__":
    for (name, costs), prompt in product(CASES.items(), (1, 512)):
        ratios = zip(STAGES, speedups(costs, prompt), strict=True)
        cells = ", ".join(f"{stages} stages {ratio:.2f}x" for stages, ratio in ratios)
        print(f"{name}, prompts of {prompt}: {cells}")
