"""Picks the fastest variants that give right results, and remembers the winners on disk."""

import contextlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import median_low
from typing import Any, Protocol, TypeAlias

from lahar.protocol.logs import stderr_logger
from lahar.protocol.paths import read_cached, write_cached
from lahar.worker.kernels.dispatch import Chooser, Variant
from lahar.worker.kernels.plan import Plan
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.pipelines import cache_key

_FEWEST_PASSES = 2
# A GPU that idled while kernels compiled raises its clocks in jumps, up to a third of a second
# apart. Whichever variants run after a jump seem the fastest.
_JUMP = 1.1
_STEADY_SECONDS, _MOST_SECONDS = 0.4, 1.5

Timer = Callable[[], Sequence[int]]
"""Runs a plan once, and returns the nanoseconds of each dispatch."""
_Pass: TypeAlias = list[Sequence[int]]
"""What each of several timers returned."""


class Trials(Protocol):
    """Runs plans for one real step, without changing its results."""

    def timers(
        self, plans: Sequence[Plan]
    ) -> contextlib.AbstractContextManager[Sequence[Timer]]: ...

    def is_right(self, plan: Plan, problem: str, choose: Chooser) -> bool:
        """Whether the variant that `choose` takes for that problem agrees with `reference`."""

    def reference(self) -> Plan:
        """The step on the plainest kernels."""


class Trial:
    """Takes the remembered variant of each problem, or else its `number`-th."""

    def __init__(self, winners: dict[str, str], number: int) -> None:
        self._winners = winners
        self._number = number
        self._chosen: dict[str, Any] = {}
        self.tried: dict[str, str] = {}
        self.open: dict[str, list[str]] = {}
        """The variants of each problem that has no winner."""

    @property
    def trials_needed(self) -> int:
        return max(map(len, self.open.values()), default=1)

    def others(self) -> list["Trial"]:
        """After the first trial has been used, those that take the other variants."""
        return [Trial(self._winners, number) for number in range(1, self.trials_needed)]

    def __call__(self, problem: str, variants: Sequence[Variant]) -> Variant:
        if problem not in self._chosen:
            known = [variant for variant in variants if repr(variant) == self._winners.get(problem)]
            self._chosen[problem] = known[0] if known else variants[self._number % len(variants)]
            if not known:
                self.open[problem] = [*map(repr, variants)]
            if not known and len(variants) > 1:
                self.tried[problem] = repr(self._chosen[problem])
        chosen: Variant = self._chosen[problem]
        return chosen


def every_trial() -> Iterator[Trial]:
    """Enough to take each variant. Use each before the next, or it has seen no variants."""
    for number in count():
        yield (trial := Trial({}, number))
        if number + 1 >= trial.trials_needed:
            return


class Tuner:
    """A software device, or one without timestamps, takes each problem's first variant."""

    def __init__(self, device: DeviceInfo) -> None:
        self.measures = device.kind != "software" and device.timestamp_bits > 0
        self.timings_ns: dict[str, dict[str, float]] = {}
        """For each problem measured by this process, each variant's time in the whole step."""
        self._cache_name = f"winners/{cache_key(device)}.json"
        self._winners = self._read()

    def known(self, lower: Callable[[Chooser], Plan]) -> tuple[Plan, bool]:
        """The best plan without measuring, and whether measuring would leave it as it is."""
        plan = lower(first := Trial(self._winners, 0))
        return plan, not (self.measures and first.open)

    def candidates(self, lower: Callable[[Chooser], Plan]) -> list[Plan]:
        """The known plan, and then enough others to hold each variant that may yet win."""
        plan = lower(first := Trial(self._winners, 0))
        return [plan, *map(lower, first.others())]

    def plan(self, lower: Callable[[Chooser], Plan], trials: Trials) -> Plan:
        """The best plan that `lower` makes, or the reference if a problem has no right variant."""
        first = Trial(self._winners, 0)
        plan = lower(first)
        if not (self.measures and first.open):
            return plan
        if first.tried:
            # One trial times a variant of every open problem.
            each = [first, *first.others()]
            plans = [plan, *map(lower, each[1:])]
            with trials.timers(plans) as ready:
                self.timings_ns |= _medians(each, plans, _steady_passes(ready))
        for problem, variants in first.open.items():
            if problem in first.tried:
                variants.sort(key=self.timings_ns[problem].__getitem__)
            for variant in variants:
                if trials.is_right(plan, problem, Trial(self._winners | {problem: variant}, 0)):
                    self._winners[problem] = variant
                    break
                stderr_logger().warning("a kernel is wrong", problem=problem, variant=variant)
            else:
                return trials.reference()
        write_cached(self._cache_name, json.dumps(self._read() | self._winners, indent=1).encode())
        return lower(Trial(self._winners, 0))

    def _read(self) -> dict[str, str]:
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(read_cached(self._cache_name)))
        return {}


def _steady_passes(timers: Sequence[Timer]) -> list[_Pass]:
    """Runs the timers in turn until the device's pace holds. Returns the passes at that pace."""
    started = jumped = time.perf_counter()
    passes: list[_Pass] = []
    while True:
        latest = [timer() for timer in timers]
        now = time.perf_counter()
        is_late = now - started > _MOST_SECONDS
        if passes and not is_late and _has_jumped(passes[0], latest):
            passes, jumped = [], now
        passes.append(latest)
        if len(passes) >= _FEWEST_PASSES and (is_late or now - jumped > _STEADY_SECONDS):
            return passes


def _has_jumped(first: _Pass, latest: _Pass) -> bool:
    return any(_JUMP * sum(now) < sum(before) for before, now in zip(first, latest, strict=True))


def _medians(
    trials: Sequence[Trial], plans: Sequence[Plan], passes: Sequence[_Pass]
) -> dict[str, dict[str, float]]:
    """By problem and variant."""
    samples: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for trial, plan, *runs in zip(trials, plans, *passes, strict=True):
        for dispatch_ns in runs:
            spent: Counter[str | None] = Counter()
            for dispatch, elapsed_ns in zip(plan.dispatches, dispatch_ns, strict=True):
                spent[dispatch.problem] += elapsed_ns
            for problem, variant in trial.tried.items():
                samples[problem][variant].append(spent[problem])
    return {
        problem: {variant: median_low(times) for variant, times in variants.items()}
        for problem, variants in samples.items()
    }
