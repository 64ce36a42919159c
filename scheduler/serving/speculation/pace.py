"""Chooses how far a sequence speculates, from what steps cost on this placement."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

from lahar.protocol.graph.drafter import MAX_DRAFTED
from lahar.protocol.steps import MAX_SHORT_RUN, steps_in_flight
from lahar.scheduler.serving.speculation.acceptance import Acceptance

_WINDOWS = (1, 2, 3, 4, 8, MAX_SHORT_RUN)
# The first steps of each size are timed dispatch by dispatch, which slows them.
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 8
# In steps. A size that has not run for so long is taken as unmeasured, and may be tried again.
_SHELF_LIFE, _RECHOOSE_EVERY = 1024, 32
# Hopeful, so that a size gets tried: what twice the tokens cost while reading weights dominates.
_UNMEASURED_GROWTH = 1.15
# How many sizes beyond the largest that was measured may be tried.
_REACH = 2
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
    drafting: int
    """Those of them that have likely guesses."""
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
        self._guesses_s: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._least_token_s = 0.0
        self._chosen = cache(self._choose)

    @property
    def is_measured(self) -> bool:
        return self._steps >= _FEWEST_SAMPLES

    def measure_guess(self, seconds: float) -> None:
        """The graph's drafter took so long for each guess."""
        self._guesses_s.append(seconds)

    def measure(self, tokens: int, stages_s: Sequence[float]) -> None:
        """A decode step kept each stage's device busy for so long."""
        size, total_s = _size_of(tokens), max(sum(stages_s), 1e-9)
        samples = self._samples[size]
        samples.append(_Cost(total_s, max(*stages_s, total_s / self._lanes)))
        self._stages, self._steps = len(stages_s), self._steps + 1
        self._last_run[size] = self._steps
        if len(samples) == _FEWEST_SAMPLES or self._steps % _RECHOOSE_EVERY == 0:
            for old in [s for s, at in self._last_run.items() if at < self._steps - _SHELF_LIFE]:
                del self._samples[old], self._last_run[old]
            self._chosen.cache_clear()

    def measure_prefill(self, tokens: int, stages_s: Sequence[float]) -> None:
        """No smaller step costs less for each token. On a CPU, that rules most guessing out."""
        if tokens >= MAX_SHORT_RUN:
            token_s = sum(stages_s) / tokens
            self._least_token_s = min(self._least_token_s or token_s, token_s)

    def measure_overhead(self, seconds: float) -> None:
        """A step that waited behind no other spent so long on links and in Python."""
        self._overheads_s.append(max(0, seconds))

    def depth(self, acceptance: Acceptance, load: Load, *, by_model: bool = False) -> Depth:
        if not acceptance.first:
            return Depth()
        rounded = (min(round(p * _ACCEPTANCE_STEPS), _ACCEPTANCE_STEPS - 1) for p in acceptance)
        return self._chosen(Acceptance(*(n / _ACCEPTANCE_STEPS for n in rounded)), load, by_model)

    def _choose(self, acceptance: Acceptance, load: Load, by_model: bool) -> Depth:
        """For the most tokens a second over all streams, if those that draft all do so alike."""
        known = {s: min(c) for s, c in self._samples.items() if len(c) >= _FEWEST_SAMPLES}
        if not known:
            return Depth()
        overhead_s, plain = min(self._overheads_s, default=0), load.streams - load.drafting
        guess_s = min(self._guesses_s, default=0) if by_model else 0
        turns = min(load.streams, self._lanes)
        sizes = {w: _size_of(-(-(plain + load.drafting * w) // turns)) for w in _WINDOWS}
        costs = {window: self._estimate(known, size) for window, size in sizes.items()}

        def rate(depth: Depth) -> float:
            """A stream gets the tokens up to a miss in the time until a window follows the miss."""
            (first, later), cost = acceptance, costs[depth.window]
            drafting_s = depth.guesses * guess_s
            trip_s = cost.total_s + drafting_s + overhead_s
            turn_s = turns * (cost.slowest_s + drafting_s)
            more_windows = first * later ** (depth.window - 1) / (1 - later**depth.window)
            seconds = max(trip_s, depth.windows * turn_s)
            seconds += more_windows * max(turn_s, trip_s / depth.windows)
            return load.drafting * (1 + first / (1 - later)) / seconds + plain / max(trip_s, turn_s)

        # A plain token goes from the last stage to the first, without the hop to the scheduler.
        loop_s = costs[1].total_s + overhead_s * self._stages / (self._stages + 1)
        plain_s = max(turns * costs[1].slowest_s, loop_s if self._stages > 1 else 0)
        in_flight = steps_in_flight(self._lanes) if load.streams == 1 else self._lanes // turns
        depths = [
            depth
            for depth in starmap(Depth, product(_WINDOWS, range(1, in_flight + 1)))
            if depth.guesses <= load.most_guesses and sizes[depth.window] <= max(known) + _REACH
            # Its guesses follow a step's verdict, so there is only ever one window of them.
            if not by_model or (depth.windows == 1 and depth.guesses <= MAX_DRAFTED)
        ]
        best = max(depths, key=rate, default=Depth())
        return best if rate(best) * plain_s > _WORTHWHILE * load.streams else Depth()

    def _estimate(self, known: dict[int, _Cost], size: int) -> _Cost:
        """From the nearest measured size. Cost grows at least as fast as it has up to there."""
        nearest = min(known, key=lambda each: (abs(each - size), each))
        total_s, growth = known[nearest].total_s, _UNMEASURED_GROWTH
        if size > nearest > (least := min(known)):
            growth = max(growth, (total_s / known[least].total_s) ** (1 / (nearest - least)))
        factor = growth ** (size - nearest)
        if size != nearest:
            factor = max(factor, 2**size * self._least_token_s / total_s)
        return _Cost(*(seconds * factor for seconds in known[nearest]))


def _size_of(tokens: int) -> int:
    return (tokens - 1).bit_length()
