"""Chooses how far a sequence speculates, from what steps cost on this placement."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from lahar.protocol.steps import MAX_SHORT_RUN, steps_in_flight
from lahar.scheduler.serving.speculation.lookup import Acceptance

_WINDOWS = [2**power for power in range(MAX_SHORT_RUN.bit_length())]
# The first steps of each size are timed dispatch by dispatch, which slows them.
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 8
# In steps. A size that has not run for so long is taken as unmeasured, and may be tried again.
_SHELF_LIFE, _RECHOOSE_EVERY = 1024, 32
# Hopeful, so that a size gets tried: what twice the tokens cost while reading weights dominates.
_UNMEASURED_GROWTH = 1.15
_WORTHWHILE = 1.08
_ACCEPTANCE_STEPS = 40


class Depth(NamedTuple):
    window: int = 1
    """A sequence's tokens in one step."""
    windows: int = 1
    """Its steps in flight."""

    @property
    def guesses(self) -> int:
        return self.window * self.windows - 1


class Load(NamedTuple):
    streams: int
    """Sequences that are decoding."""
    is_queued: bool
    """Whether others keep the pipeline full, so that a window waits behind their steps."""
    most_guesses: int


class _Cost(NamedTuple):
    total_s: float
    """On all stages."""
    slowest_s: float
    """On the busiest device."""


class Pace:
    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._stages = self._steps = 0
        self._samples: dict[int, deque[_Cost]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))
        """By size: the power of two that a step's tokens are rounded up to."""
        self._last_run: dict[int, int] = {}
        self._overheads_s: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._chosen = cache(self._choose)

    def measure(self, tokens: int, stages_s: Sequence[float]) -> None:
        """A decode step kept each stage's device busy for so long."""
        size, total_s = _size_of(tokens), sum(stages_s)
        samples = self._samples[size]
        samples.append(_Cost(total_s, max(*stages_s, total_s / self._lanes)))
        self._stages, self._steps = len(stages_s), self._steps + 1
        self._last_run[size] = self._steps
        if len(samples) == _FEWEST_SAMPLES or self._steps % _RECHOOSE_EVERY == 0:
            for old in [s for s, at in self._last_run.items() if at < self._steps - _SHELF_LIFE]:
                del self._samples[old], self._last_run[old]
            self._chosen.cache_clear()

    def measure_overhead(self, seconds: float) -> None:
        """A step that waited behind no other spent so long on links and in Python."""
        self._overheads_s.append(max(0, seconds))

    def depth(self, acceptance: Acceptance, load: Load) -> Depth:
        if not acceptance.first:
            return Depth()
        rounded = (min(round(p * _ACCEPTANCE_STEPS), _ACCEPTANCE_STEPS - 1) for p in acceptance)
        return self._chosen(Acceptance(*(n / _ACCEPTANCE_STEPS for n in rounded)), load)

    def _choose(self, acceptance: Acceptance, load: Load) -> Depth:
        """It supposes that all streams speculate alike, so each pays its share of a larger step."""
        known = {s: min(c) for s, c in self._samples.items() if len(c) >= _FEWEST_SAMPLES}
        if not known:
            return Depth()
        overhead_s, in_flight = min(self._overheads_s, default=0), steps_in_flight(self._lanes)
        together = -(-load.streams // self._lanes)
        turns = -(-load.streams // together)
        costs = {window: _estimate(known, _size_of(together * window)) for window in _WINDOWS}

        def rate(depth: Depth) -> float:
            """The tokens up to a miss, over the time until a window can follow that miss."""
            (first, later), cost = acceptance, costs[depth.window]
            trip_s, turn_s = cost.total_s + overhead_s, turns * cost.slowest_s
            if load.is_queued:
                trip_s = max(trip_s, in_flight * cost.slowest_s)
            more_windows = first * later ** (depth.window - 1) / (1 - later**depth.window)
            seconds = max(trip_s, depth.windows * turn_s)
            seconds += more_windows * max(turn_s, trip_s / depth.windows)
            return (1 + first / (1 - later)) / seconds

        # A plain token goes from the last stage to the first, without the hop to the scheduler.
        loop_s = costs[1].total_s + overhead_s * self._stages / (self._stages + 1)
        plain_s = max(turns * costs[1].slowest_s, loop_s if self._stages > 1 else 0)
        depths = [Depth(*each) for each in product(_WINDOWS, range(1, in_flight + 1))]
        best = max((each for each in depths if each.guesses <= load.most_guesses), key=rate)
        return best if rate(best) * plain_s > _WORTHWHILE else Depth()


def _size_of(tokens: int) -> int:
    return (tokens - 1).bit_length()


def _estimate(known: dict[int, _Cost], size: int) -> _Cost:
    """From the nearest measured size. Cost grows at least as fast as it did on the way there."""
    nearest = min(known, key=lambda each: (abs(each - size), each))
    growth = _UNMEASURED_GROWTH
    if size > nearest > (least := min(known)):
        seen = (known[nearest].total_s / known[least].total_s) ** (1 / (nearest - least))
        growth = max(growth, seen)
    return _Cost(*(seconds * growth ** (size - nearest) for seconds in known[nearest]))
