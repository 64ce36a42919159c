from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from lahar.scheduler.serving.stopwatch import Stopwatch


@given(st.lists(st.tuples(st.integers(1, 99), st.sampled_from("...pm")), min_size=1))
def test_every_moment_of_a_request_is_in_one_part(waits):
    """Each token comes after a wait, in which a preemption or a move may have befallen it."""
    stopwatch, preemptions = Stopwatch(0), 0
    stopwatch.started(7)
    for now, (_, mishap) in zip(accumulate(ns for ns, _ in waits), waits, strict=True):
        preemptions += mishap == "p"
        stopwatch.moves += mishap == "m"
        stopwatch.started(7 + now)
        stopwatch.token(7 + now, preemptions)
    plain = [ns * (mishap == ".") for ns, mishap in waits]
    paused_ns, mishaps = sum(ns for ns, _ in waits) - sum(plain), [each for _, each in waits]
    expected = 7, plain[0], sum(plain[1:]), paused_ns, mishaps.count("p"), mishaps.count("m")
    assert stopwatch.stopped(10**6) == expected
