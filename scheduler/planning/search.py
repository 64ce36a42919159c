"""Chooses the workers of a chain, their order and the cuts. It knows numbers, not graphs.

For one order, dynamic programming finds the best cuts. Few workers are tried in every order. For
more, that is a travelling salesman's problem, so greedy tours are improved by random moves.
"""

import math
import random
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, permutations, zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np

from lahar.protocol.steps import steps_in_flight
from lahar.protocol.values import Array

MAX_EXHAUSTIVE = 5

# In stages tried. A count, unlike a time limit, gives the same plan each time.
_EFFORT = 6000
_SEEDS = 3
_NO_LINK_NS = 1e15

Order: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    """Workers and units are numbers. Cut `i` lies before unit `i`."""

    one_ns: Array
    """By worker and cut: the time of all units before it, for one token."""
    all_ns: Array
    """The same for a token of every stream."""
    fits: Sequence[Array]
    """By worker, first cut and last cut: whether it may take those units."""
    crossing_bytes: Array
    """By cut, for one token."""
    handover_ns: Sequence[float]
    latency_ns: Array
    """By source and target. Infinite where there is no link."""
    ns_per_byte: Array
    scheduler_ns: Sequence[float]
    """Each worker's round trip to the scheduler."""
    devices: Sequence[str]
    streams: int | None = None
    """With this many, the aim is throughput. Otherwise it is the latency of one."""
    pins: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    """Workers that must be used, with their cuts. `fits` already holds everyone to them."""
    fetch_ns: Sequence[Array | float] = ()
    """Like `fits`: what the units would add to a step, with weights in the host's memory."""


class Chain(NamedTuple):
    round_ns: float
    """The time in which every stream gains a token. Infinite if the order does not work."""
    order: Order = ()
    cuts: tuple[int, ...] = ()


class Search:
    def __init__(self, problem: Problem) -> None:
        self.best = Chain(math.inf)
        self._problem = problem
        self._workers = range(len(problem.fits))
        self._units = len(problem.crossing_bytes) - 1
        lengths = np.subtract.outer(*2 * [np.arange(self._units + 1)]).T
        self.capacity = [int((lengths * fits).max()) for fits in problem.fits]
        """The most units that each worker can take."""
        self.best_with = [math.inf for _ in self._workers]
        """For each worker, the best time of the orders tried that have it."""
        self._extra_ns = [
            np.where(fits, fetch_ns, np.inf)
            for fits, fetch_ns in zip_longest(problem.fits, problem.fetch_ns, fillvalue=0.0)
        ]
        hop_ns = problem.latency_ns + np.median(problem.crossing_bytes) * problem.ns_per_byte
        self._hop_ns = np.minimum(hop_ns, _NO_LINK_NS)
        np.fill_diagonal(self._hop_ns, 0)
        self._tried: set[Order] = set()
        self._ranked: list[tuple[float, Order]] = []
        self._effort = 0

    def run(self) -> Chain:
        able = [worker for worker in self._workers if self.capacity[worker]]
        if len(able) <= MAX_EXHAUSTIVE:
            for length in range(1, len(able) + 1):
                for order in permutations(able, length):
                    self._try(order)
            return self.best
        for order in self._greedy_orders(able):
            self._try(order)
        moves = random.Random(0)
        while self._effort < _EFFORT and self._ranked:
            # Starting from runners-up too gets past a plan that no single move improves.
            rank = int(len(self._ranked) ** moves.random()) - 1
            self._try(self._moved(self._ranked[rank][1], able, moves))
        for worker in able:
            if self.best.order and self.best_with[worker] == math.inf:
                self._try(self._with(self.best.order, worker))
        return self.best

    def cut(self, order: Order) -> Chain:
        """The best cuts for one order."""
        problem, streams = self._problem, self._problem.streams
        sharers = Counter(problem.devices[worker] for worker in order)
        tokens = -(-(streams or 1) // len(sharers))
        blend = (tokens - 1) / max(1, (streams or 1) - 1)
        combine = np.maximum if streams else np.add
        # The best time of the stages so far, for each cut from `low` on.
        reached, low, starts = np.zeros(1), 0, []
        for before, worker in pairwise((order[-1], *order)):
            rows = slice(low, low + len(reached))
            columns = slice(low + 1, rows.stop + self.capacity[worker])
            before_ns = problem.one_ns[worker] * (1 - blend) + problem.all_ns[worker] * blend
            stage_ns = (
                before_ns[columns] - before_ns[rows, None] + self._extra_ns[worker][rows, columns]
            )
            if len(order) > 1:
                stage_ns += problem.handover_ns[worker]
                stage_ns *= sharers[problem.devices[worker]] if streams else 1
                sent_bytes = tokens * problem.crossing_bytes[rows, None]
                stage_ns += problem.latency_ns[before, worker]
                stage_ns += sent_bytes * problem.ns_per_byte[before, worker]
            totals = combine(reached[:, None], stage_ns)
            reached = totals.min(axis=0)
            if not len(finite := np.flatnonzero(reached < np.inf)):
                return Chain(math.inf)
            starts.append((low + 1, low + totals.argmin(axis=0)))
            reached, low = reached[finite[0] : finite[-1] + 1], low + 1 + int(finite[0])
        if low + len(reached) <= self._units:
            return Chain(math.inf)
        cuts = [self._units]
        for first, best_starts in reversed(starts):
            cuts.append(int(best_starts[cuts[-1] - first]))
        round_ns = float(reached[-1]) * (len(sharers) if streams else 1)
        return Chain(self._through_scheduler(round_ns, order), order, tuple(reversed(cuts)))

    def _through_scheduler(self, round_ns: float, order: Order) -> float:
        """Steps run ahead of the scheduler, which hides a short trip to it but not a long one."""
        lanes = len({self._problem.devices[worker] for worker in order})
        rounds_ahead = steps_in_flight(lanes) / (lanes if self._problem.streams else 1)
        trip_ns = max(self._problem.scheduler_ns[worker] for worker in order)
        return max(round_ns, (round_ns + trip_ns) / max(1, rounds_ahead))

    def _try(self, order: Order) -> None:
        self._effort += 1
        if order in self._tried or not order or not self._problem.pins.keys() <= set(order):
            return
        has_room = sum(self.capacity[worker] for worker in order) >= self._units >= len(order)
        chain = self.cut(order) if has_room else Chain(math.inf)
        self._effort += len(order) * has_room
        self._tried.add(order)
        insort(self._ranked, (chain.round_ns, order))
        for worker in order:
            self.best_with[worker] = min(self.best_with[worker], chain.round_ns)
        if chain.round_ns < self.best.round_ns * (1 - 1e-9):
            self.best = chain

    def _greedy_orders(self, able: list[int]) -> Iterator[Order]:
        """Grows a tour from each of a few good workers, by whoever adds the least to a unit."""
        problem = self._problem
        unit_ns = (problem.all_ns if problem.streams else problem.one_ns)[:, -1] / self._units
        free = [worker for worker in able if worker not in problem.pins]
        fastest = sorted(free, key=lambda worker: unit_ns[worker])
        largest = sorted(free, key=lambda worker: -self.capacity[worker])
        needed = self._units - sum(last - first for first, last in problem.pins.values())
        yield self._with_pins(())
        for seed in dict.fromkeys([*fastest[:_SEEDS], *largest[:_SEEDS]]):
            tour: Order = (seed,)
            spares = 0
            while spares < (len(free) if problem.streams else 3 + len(problem.pins)):
                if sum(self.capacity[worker] for worker in tour) >= needed:
                    spares += 1
                    if spares <= 3 or spares.bit_count() == 1:
                        yield self._with_pins(tour)
                if not (outside := [worker for worker in free if worker not in tour]):
                    yield self._with_pins(tour)
                    break
                added_ns = self._detours_ns(tour, outside).min(axis=0)
                added_ns += [problem.handover_ns[worker] for worker in outside]
                costs = unit_ns[outside] + added_ns / [self.capacity[w] for w in outside]
                tour = self._with(tour, outside[int(costs.argmin())])

    def _detours_ns(self, tour: Order, outside: list[int]) -> Array:
        """By the place in the tour, and the worker put there."""
        before, after = [tour[-1], *tour[:-1]], list(tour)
        hop_ns = self._hop_ns
        through = hop_ns[np.ix_(before, outside)] + hop_ns[np.ix_(outside, after)].T
        return np.asarray(through - hop_ns[before, after][:, None])

    def _with(self, tour: Order, worker: int) -> Order:
        place = int(self._detours_ns(tour, [worker]).argmin())
        return (*tour[:place], worker, *tour[place:])

    def _with_pins(self, tour: Order) -> Order:
        """Puts each pinned worker where the tour's workers, when full, reach its units."""
        order, left, cut = [], list(tour), 0
        for worker, (first, last) in sorted(self._problem.pins.items(), key=lambda pin: pin[1]):
            while cut < first and left:
                order.append(left.pop(0))
                cut += self.capacity[order[-1]]
            order.append(worker)
            cut = last
        return (*order, *left) if cut < self._units else tuple(order)

    def _moved(self, order: Order, able: list[int], moves: random.Random) -> Order:
        """A worker dropped, moved, added or replaced, or the tour turned."""
        at, to = moves.randrange(len(order)), moves.randrange(len(order))
        rest, other = (*order[:at], *order[at + 1 :]), moves.choice(able)
        if other not in order:
            return self._with(moves.choice([order, rest or order]), other)
        turned = (*order[at:], *order[:at])
        return moves.choice([rest, turned, (*rest[:to], order[at], *rest[to:])])
