"""Runs the cases on a device, with each variant of their kernels, and compares with NumPy."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import trio

from lahar.protocol.graph import Graph
from lahar.protocol.steps import Limits, Run, pages_for
from lahar.protocol.values import Array
from lahar.worker.checks.cases import Case
from lahar.worker.checks.tolerance import TOLERANCE, error_of
from lahar.worker.executor import Executor
from lahar.worker.kernels.dispatch import Chooser
from lahar.worker.kernels.plan import Plan
from lahar.worker.kernels.tuning import Trial, Trials, Tuner, every_trial
from lahar.worker.steps import StageStep

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

_TOKENS, _SOFTWARE_TOKENS = (1, 8, 128), (1, 32)
_LIMITS = Limits(context=128, kv_pages=2, recurrent_slots=1, step_tokens=128, step_rows=1)
_RUNS_EACH = 5


@dataclass(frozen=True)
class Outcome:
    case: str
    tokens: int
    variants: dict[str, str]
    """By problem."""
    is_right: bool
    error: float | None
    """As a share of the largest expected value. None if a result is not finite."""
    dispatch_ns: list[tuple[str, int]]
    """Each kernel's least time. Empty on a device that has no clock."""
    weight_bytes: int
    flops: int


class _Numbered(Tuner):
    """Takes the same number of variant for every problem."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def plan(self, lower: Callable[[Chooser], Plan], trials: Trials) -> Plan:
        return lower(self._trial)


def check(gpu: "Gpu", name: str) -> Iterator[Outcome]:
    is_software = gpu.device.info.kind == "software"
    case, gpu = Case(name, is_software), copy.copy(gpu)
    weights = case.weights()
    with loaded(None, case, weights, _LIMITS) as host:
        inputs = (
            case.normal(tokens, case.buffers["x"].width)
            for tokens in (_SOFTWARE_TOKENS if is_software else _TOKENS)
        )
        answers = [(x, trio.run(_step, host, case, x).values[case.result]) for x in inputs]
    for x, expected in answers:
        sizes = {"tokens": len(x), "sampled": 1, "slots": len(x)}
        costs = [case.cost(node.id, sizes) for node in case.nodes]
        work = sum(cost.weight_bytes for cost in costs), sum(cost.flops for cost in costs)
        for trial in every_trial():
            gpu.tuner = _Numbered(trial)
            with loaded(gpu, case, weights, _LIMITS) as executor:
                steps = [trio.run(_step, executor, case, x) for _ in range(_RUNS_EACH)]
            error = max(error_of(step.values[case.result], expected) for step in steps)
            least_ns = map(min, zip(*(step.dispatch_ns for step in steps), strict=True))
            times = [*zip((each.kernel for each in steps[0].dispatches), least_ns, strict=False)]
            known = error if np.isfinite(error) else None
            yield Outcome(name, len(x), trial.tried, error <= TOLERANCE, known, times, *work)


@contextmanager
def loaded(
    gpu: "Gpu | None", graph: Graph, weights: Mapping[str, bytes], limits: Limits
) -> Iterator[Executor]:
    with Executor(gpu, graph.nodes, graph.buffers, limits) as executor:
        executor.load(weights)
        yield executor


async def _step(executor: Executor, case: Case, x: Array) -> StageStep:
    run = Run(position=0, count=len(x), pages=tuple(range(pages_for(len(x)))), sampled=1)
    step = StageStep(0, [run], {"x": x}, frozenset({case.result}), timed=True)
    finish = await executor.launch(step)
    await finish()
    return step
