"""Throughput on a virtual clock, so it depends on the batching alone."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

simulation = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "simulate_stages.py"))
)
BY_TOKEN, LIKE_A_GPU = simulation.CASES.values()


@pytest.mark.parametrize("prompt", [1, 512])
def test_32_streams_keep_every_stage_busy(prompt):
    found = simulation.speedups(BY_TOKEN, simulation.Work(prompt=prompt))
    assert all(ratio >= floor for ratio, floor in zip(found, (1.8, 3.5, 6.5), strict=True)), found


def test_guesses_keep_four_stages_busy_for_one_stream():
    work = simulation.Work(streams=1, output=1024, acceptance=0.9)
    one, four = (simulation.tokens_per_s(stages, BY_TOKEN, work) for stages in (1, 4))
    assert four >= 2.2 * one


@pytest.mark.parametrize("streams", [1, 32])
def test_guesses_that_are_always_wrong_cost_next_to_nothing(streams):
    plain, wrong = (
        simulation.tokens_per_s(1, LIKE_A_GPU, simulation.Work(streams, acceptance=acceptance))
        for acceptance in (None, 0)
    )
    assert wrong >= 0.97 * plain
