"""The search, against trying every order and every cut."""

import math
from collections import Counter
from itertools import combinations, pairwise, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar.scheduler.planning import search
from lahar.scheduler.planning.search import Problem, Search


def random_problem(seed, workers, units, streams, pinned=False):
    rng = np.random.default_rng(seed)
    unit_ns = rng.uniform(1, 10, (workers, 1)) * rng.uniform(50, 150, (workers, units))
    one_ns = np.pad(unit_ns.cumsum(1), ((0, 0), (1, 0)))
    sizes = np.pad(rng.uniform(0.5, 1.5, units).cumsum(), (1, 0))
    spans = sizes - sizes[:, None]
    fits = [(spans > 0) & (spans <= rng.uniform(0.1, 1.1) * units) for _ in range(workers)]
    pins = {}
    if pinned:
        first, last = pins[0] = sorted(map(int, rng.choice(units + 1, 2, replace=False)))
        starts, ends = np.ogrid[: units + 1, : units + 1]
        fits = [each & ((ends <= first) | (starts >= last)) for each in fits]
        fits[0] = (starts == first) & (ends == last)
    latency_ns = rng.uniform(1, 400, (workers, workers))
    latency_ns[rng.random((workers, workers)) < 0.15] = np.inf
    return Problem(
        one_ns=one_ns,
        all_ns=one_ns * rng.uniform(1, streams or 1, (workers, 1)),
        fits=fits,
        crossing_bytes=np.pad(rng.uniform(1, 50, units - 1), 1),
        handover_ns=rng.uniform(0, 50, workers).tolist(),
        latency_ns=latency_ns,
        ns_per_byte=rng.uniform(0, 3, (workers, workers)),
        scheduler_ns=rng.choice([0, 500, 20_000], workers).tolist(),
        devices=[str(rng.integers(0, 2 * workers)) for _ in range(workers)],
        streams=streams,
        pins=pins,
    )


def round_ns(problem, order, cuts):
    """The model of docs/placement.md, one stage at a time."""
    sharers, streams = Counter(problem.devices[worker] for worker in order), problem.streams
    tokens = math.ceil((streams or 1) / len(sharers))
    stages = []
    for place, (worker, (first, last)) in enumerate(zip(order, pairwise(cuts), strict=True)):
        if not problem.fits[worker][first, last]:
            return math.inf
        one, every = (
            ns[worker, last] - ns[worker, first] for ns in (problem.one_ns, problem.all_ns)
        )
        ns = np.interp(tokens, [1, streams], [one, every]) if tokens > 1 else one
        if len(order) > 1:
            hop = order[place - 1], worker
            ns = (ns + problem.handover_ns[worker]) * (
                sharers[problem.devices[worker]] if streams else 1
            )
            ns += (
                problem.latency_ns[hop]
                + tokens * problem.crossing_bytes[first] * problem.ns_per_byte[hop]
            )
        stages.append(ns)
    total = len(sharers) * max(stages) if streams else sum(stages)
    rounds_in_flight = (len(sharers) + 2) / (len(sharers) if streams else 1)
    return max(total, (total + max(problem.scheduler_ns[w] for w in order)) / rounds_in_flight)


def brute_force(problem):
    workers, units = len(problem.fits), len(problem.crossing_bytes) - 1
    return min(
        (
            round_ns(problem, order, (0, *inner, units))
            for count in range(1, workers + 1)
            for order in permutations(range(workers), count)
            if problem.pins.keys() <= set(order)
            for inner in combinations(range(1, units), count - 1)
        ),
        default=math.inf,
    )


@given(
    st.integers(0, 2**32),
    st.integers(1, search.MAX_EXHAUSTIVE),
    st.integers(1, 7),
    st.sampled_from([None, 1, 3, 32]),
    st.booleans(),
)
def test_it_equals_brute_force(seed, workers, units, streams, pinned):
    problem = random_problem(seed, workers, units, streams, pinned)
    found = Search(problem).run()
    assert found.round_ns == pytest.approx(brute_force(problem))
    if found.order:
        assert round_ns(problem, found.order, found.cuts) == pytest.approx(found.round_ns)


@pytest.mark.parametrize("streams", [None, 32])
def test_the_search_for_large_clusters_comes_close_on_small_ones(streams, monkeypatch):
    problems = [random_problem(seed, 5, 12, streams, seed % 3 == 0) for seed in range(12)]
    best = [Search(problem).run().round_ns for problem in problems]
    monkeypatch.setattr(search, "MAX_EXHAUSTIVE", 0)
    found = [Search(problem).run().round_ns for problem in problems]
    assert found == pytest.approx(best, rel=0.05)
