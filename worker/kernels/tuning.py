"""Picks kernel variants by timing them in a real step, and remembers the winners on disk."""

import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from lahar.protocol.paths import read_cached, write_cached
from lahar.worker.kernels.dispatch import Chooser, Variant
from lahar.worker.kernels.plan import Plan
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.pipelines import cache_key

_FEWEST_PASSES, _MOST_PASSES = 2, 8
_MEASURING_SECONDS = 1.0

Timer = Callable[[], Sequence[int]]
"""Runs a plan once, and returns the nanoseconds of each dispatch."""


class _Trial:
    """Takes the remembered variant of each problem, or else its `number`-th."""

    def __init__(self, winners: dict[str, str], number: int) -> None:
        self._winners = winners
        self._number = number
        self._chosen: dict[str, Any] = {}
        self.tried: dict[str, str] = {}
        self.trials_needed = 1

    def __call__(self, problem: str, variants: Sequence[Variant]) -> Variant:
        if problem not in self._chosen:
            known = [variant for variant in variants if repr(variant) == self._winners.get(problem)]
            self._chosen[problem] = known[0] if known else variants[self._number % len(variants)]
            if not known and len(variants) > 1:
                self.tried[problem] = repr(self._chosen[problem])
                self.trials_needed = max(self.trials_needed, len(variants))
        chosen: Variant = self._chosen[problem]
        return chosen


class Tuner:
    """A software device, or one without timestamps, takes each problem's first variant."""

    def __init__(self, device: DeviceInfo) -> None:
        self.measures = device.kind != "software" and device.timestamp_bits > 0
        self.timings_ns: dict[str, dict[str, float]] = {}
        """For each problem measured by this process, each variant's time in the whole step."""
        self._cache_name = f"tuning/{cache_key(device)}.json"
        self._winners = self._read()

    def plan(
        self,
        lower: Callable[[Chooser], Plan],
        timers: Callable[[Sequence[Plan]], contextlib.AbstractContextManager[Sequence[Timer]]],
    ) -> Plan:
        """The best plan that `lower` can make. One trial times a variant of every open problem."""
        first = _Trial(self._winners, 0)
        plan = lower(first)
        if not (self.measures and first.tried):
            return plan
        trials = [first, *(_Trial(self._winners, n) for n in range(1, first.trials_needed))]
        plans = [plan, *map(lower, trials[1:])]
        with timers(plans) as ready:
            deadline = time.monotonic() + _MEASURING_SECONDS
            for done in range(_MOST_PASSES):
                if done >= _FEWEST_PASSES and time.monotonic() > deadline:
                    break
                for trial, plan, timer in zip(trials, plans, ready, strict=True):
                    self._note(trial, plan, timer())
        for problem in first.tried:
            timings = self.timings_ns[problem]
            self._winners[problem] = min(timings, key=timings.__getitem__)
        write_cached(self._cache_name, json.dumps(self._read() | self._winners, indent=1).encode())
        return lower(_Trial(self._winners, 0))

    def _note(self, trial: _Trial, plan: Plan, dispatch_ns: Sequence[int]) -> None:
        spent: Counter[str | None] = Counter()
        for dispatch, elapsed_ns in zip(plan.dispatches, dispatch_ns, strict=True):
            spent[dispatch.problem] += elapsed_ns
        for problem, variant in trial.tried.items():
            timings = self.timings_ns.setdefault(problem, {})
            timings[variant] = min(timings.get(variant, math.inf), spent[problem])

    def _read(self) -> dict[str, str]:
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(read_cached(self._cache_name)))
        return {}
