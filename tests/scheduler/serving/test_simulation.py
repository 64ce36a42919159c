"""Throughput on a virtual clock, so it depends on the batching alone."""

import runpy
from pathlib import Path

import pytest

SIMULATION = Path(__file__).parents[3] / "benchmarks" / "simulate_stages.py"


@pytest.mark.parametrize("prompt", [1, 512])
def test_32_streams_keep_every_stage_busy(prompt):
    simulation = runpy.run_path(str(SIMULATION))
    found = simulation["speedups"](
        simulation["CASES"]["Equal cost for each token, no wire"], prompt
    )
    assert all(ratio >= floor for ratio, floor in zip(found, (1.8, 3.5, 6.5), strict=True)), found
