import gc
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.protocol.timing import GpuRun
from lahar.scheduler.reports import Measurements, measurements
from lahar.scheduler.reports.distribution import Distribution
from lahar.scheduler.reports.timeline import label_of
from support import timings
from support.timings import GPU_LATENCY, LAUNCH, QUEUE, READ_BACK, STAMPS, US, Simulation, Worker

SECOND = 10**9
NEW_FIELDS = {"gpu_runs": (), "arrived_ns": None, "source": None, "reported_ns": None}


def gaps(simulation):
    return simulation.measured().phases["decode"].gaps


def path_us(simulation):
    parts = gaps(simulation).parts
    return {part.label: round(part.ns_per_gap / US) for part in parts if part.ns_per_gap > US}


def edited(simulation, step_fields=None, **span_fields):
    simulation.events = [
        event.model_copy(
            update={"stages": [span.model_copy(update=span_fields) for span in event.stages]}
            | (step_fields or {})
        )
        if event.event == "step"
        else event
        for event in simulation.events
    ]
    return simulation


def test_behind_a_busy_gpu_everything_else_is_hidden():
    simulation = Simulation([Worker("a")], steps=44)
    assert path_us(simulation) == {"GPU kernels a": 2002}
    hidden = {part.label: part.hidden_ns_per_gap for part in gaps(simulation).parts}
    assert hidden["host work a"] == LAUNCH + READ_BACK + timings.REPORT
    assert hidden["wire a → scheduler"] == pytest.approx(100 * US, abs=US)
    assert hidden["GPU kernels a"] == 0


def test_a_listener_who_never_saw_the_gpu_idle_finds_the_same_path():
    simulation = Simulation([Worker("a")], steps=61)
    del simulation.events[2:22]
    assert path_us(simulation) == {"GPU kernels a": 2002}


def test_a_token_goes_round_two_workers():
    simulation = Simulation([Worker("a"), Worker("b", layers=2)], steps=44)
    each = {"queue": QUEUE, "host work": LAUNCH + READ_BACK, "GPU idle": 2 * GPU_LATENCY}
    assert path_us(simulation) == {
        **{f"{part} {worker}": ns // US for part, ns in each.items() for worker in "ab"},
        "GPU kernels a": 2002,
        "GPU kernels b": 1002,
        "wire a → b": 50,
        "wire b → a": 50,
    }
    found = gaps(simulation)
    assert (found.count, found.explained, found.counted, found.clock) == (44, 44, 40, "client")
    assert found.mean_ns == pytest.approx(3314 * US, abs=US)


def test_runs_that_are_submitted_before_the_last_fence_still_add_up():
    """As a drafter's are, which can be shorter than their own launch."""

    def overlapped(span):
        ((submitted, began, ended, signalled),) = span.gpu_runs
        first = GpuRun(submitted, began, began + 100 * US, submitted + 900 * US)
        second = GpuRun(submitted + 500 * US, began + 500 * US, ended, signalled)
        fields = {"gpu_ns": span.gpu_ns - 400 * US, "submitted_ns": signalled}
        return span.model_copy(update=fields | {"gpu_runs": (first, second)})

    simulation = Simulation([Worker("a"), Worker("b")], steps=44)
    simulation.events[3:] = [
        step.model_copy(update={"stages": [*map(overlapped, step.stages)]})
        for step in simulation.events[3:]
    ]
    assert gaps(simulation).unexplained_ns_per_gap == pytest.approx(0, abs=US)
    assert path_us(simulation)["host work a"] == 500 + LAUNCH // US


def test_with_several_streams_only_the_longest_stage_counts():
    simulation = Simulation([Worker("a", layers=2), Worker("b", layers=6)], steps=44, streams=3)
    assert path_us(simulation) == {"GPU kernels b": 3002}


def test_of_two_branches_only_the_longer_counts():
    workers = [Worker("short", layers=2), Worker("long", layers=6), Worker("join", layers=1)]
    simulation = Simulation(workers, steps=44, is_parallel=True)
    assert path_us(simulation) == {"GPU kernels long": 3002}
    assert simulation.measured().phases["decode"].critical_nodes == tuple(range(2, 10))


def test_each_gap_is_explained_by_its_own_cause():
    simulation = Simulation([Worker("a"), Worker("b")], late_reads={20: 1500 * US})
    late, following = (kept.traced for kept in simulation.measurements().kept[20:22])
    for traced, client_ns in ((late, 1500 * US), (following, -1500 * US)):
        parts = {label_of(part): ns for part, ns in traced.parts.items()}
        assert parts["client"] == client_ns
        assert traced.gap_ns == pytest.approx(4310 * US + client_ns, abs=2 * STAMPS)
    assert simulation.measurements().phases["decode"].gaps.slowest[-1].step.step == 20


@settings(max_examples=10)
@given(st.lists(st.integers(-100 * SECOND, 10**17), min_size=3, max_size=3))
def test_the_offsets_of_clocks_are_found_and_change_nothing(offsets):
    def measured(offsets):
        workers = [
            Worker(str(n), ahead_ns=ns, link_ns=(1 + n) * 70 * US) for n, ns in enumerate(offsets)
        ]
        return Simulation(workers, steps=20, noise=0.2).measured()

    shifted, plain = measured(offsets), measured([0, 0, 0])
    assert (shifted.phases, shifted.findings) == (plain.phases, plain.findings)
    for clock in shifted.clocks:
        offset_ns = offsets[int(clock.worker)]
        true_ns = (
            offset_ns if clock.clock == "worker" else (int(clock.worker) + 1) * 10**18 - offset_ns
        )
        assert abs(clock.offset_ns - true_ns) <= clock.uncertainty_ns < 200 * US


def test_a_drifting_clock_is_followed():
    # By the end it has drifted 3.6 ms, which is 70 times the link.
    workers = [Worker("a", layer_ns=10_000 * US), Worker("b", layer_ns=10_000 * US, drift=9e-5)]
    simulation = Simulation(workers, steps=500)
    assert gaps(simulation).explained == 500
    assert path_us(simulation)["wire a → b"] == pytest.approx(50, abs=50)


def test_a_gpu_counter_that_wraps_spoils_no_gap():
    simulation = Simulation([Worker("a")])
    for at, step in enumerate(simulation.events[20:], 20):
        span, (run,) = step.stages[0], step.stages[0].gpu_runs
        wrapped = run._replace(began_ns=run.began_ns - 2**36, ended_ns=run.ended_ns - 2**36)
        stages = [span.model_copy(update={"gpu_runs": [wrapped]})]
        simulation.events[at] = step.model_copy(update={"stages": stages})
    assert gaps(simulation).explained == 40


def test_what_nothing_timed_is_unexplained():
    simulation = edited(Simulation([Worker("a"), Worker("b")]), gpu_runs=(), gpu_ns=None)
    found = gaps(simulation)
    assert found.unexplained_ns_per_gap == pytest.approx(4104 * US, abs=2 * US)
    assert (found.explained, simulation.measured().findings[0].kind) == (0, "unexplained")


def test_a_gpu_clock_that_runs_fast_does_not_add_up():
    simulation = Simulation([Worker("a"), Worker("b")])
    for step in simulation.events[3:]:
        (run,) = step.stages[0].gpu_runs
        vars(step.stages[0])["gpu_runs"] = [run._replace(ended_ns=run.ended_ns + 1000 * US)]
    assert gaps(simulation).unexplained_ns_per_gap == pytest.approx(-980 * US, abs=2 * US)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_log_with_fewer_stamps_still_has_a_path(names):
    simulation = Simulation([Worker(name, link_ns=900 * US) for name in names], steps=44)
    edited(simulation, {"returned_ns": (), "delivered_ns": None}, **NEW_FIELDS)
    found = path_us(simulation)
    assert [found[f"GPU kernels {name}"] for name in names] == [2002] * len(names)
    wires_us = sum(us for label, us in found.items() if label.startswith("wire"))
    assert wires_us == pytest.approx(1810 * (len(names) - 1), abs=2)
    assert (gaps(simulation).clock, gaps(simulation).explained) == ("scheduler", 44)


def test_sampling_overhead_is_measured():
    phase = Simulation([Worker("a"), Worker("b")]).measured().phases["decode"]
    assert phase.sampling_extra_ns == 2 * STAMPS
    assert phase.sampling_overhead_pct == pytest.approx(100 * 2 * STAMPS / 4 / 4314e3, rel=0.01)


def test_dispatches_are_held_against_the_ceilings():
    (row, *_) = Simulation([Worker("a")]).measured().phases["decode"].dispatches
    assert (row.p50_ns, row.p99_ns) == (500 * US, 500 * US)
    assert row.achieved_gbps == pytest.approx(timings.LAYER_BYTES / 500e3)
    assert row.achieved_gflops == pytest.approx(2 * timings.WIDTH**2 / 500e3)
    assert (round(row.bandwidth_pct), round(row.compute_pct)) == (84, 4)
    assert row.bottleneck == row.static_bottleneck == "memory_bandwidth"
    (row, *_) = Simulation([Worker("a", layer_ns=5000 * US)]).measured().phases["decode"].dispatches
    assert (row.bottleneck, row.static_bottleneck) == ("unknown", "memory_bandwidth")


def test_a_failover_adds_to_the_same_report():
    simulation = Simulation([Worker("a"), Worker("b")])
    simulation.events += Simulation([Worker("b", layers=8, ahead_ns=SECOND)], seed=1).events
    measured = simulation.measured()
    phase = measured.phases["decode"]
    assert (measured.reloads, measured.missing_steps, len(measured.stages)) == (1, 0, 1)
    assert (phase.steps, phase.gaps.explained) == (80, 80)
    assert sum(row.ns_per_step for row in phase.dispatches) == pytest.approx(4000 * US)
    assert [finding.kind for finding in measured.findings] == ["device"]


def test_steps_that_a_log_lacks_are_counted_and_blamed_on_nothing():
    simulation = Simulation([Worker("a"), Worker("b")])
    whole = gaps(simulation)
    del simulation.events[20:25]
    assert simulation.measured().missing_steps == 5
    assert (gaps(simulation).count, gaps(simulation).explained) == (34, 34)
    assert gaps(simulation).mean_ns == pytest.approx(whole.mean_ns, rel=0.001)


def test_memory_does_not_grow_with_the_steps(monkeypatch):
    monkeypatch.setattr(measurements, "STEPS_KEPT", 10)
    totals, sizes = Measurements(), []
    for count, event in enumerate(Simulation([Worker("a"), Worker("b")], steps=2600).events):
        totals.add(event)
        if count in (1290, 2570):
            sizes.append(size_of(totals))
    assert sizes[1] <= 1.01 * sizes[0]


def size_of(root):
    sizes, unvisited = Counter(), [root]
    while unvisited:
        each = unvisited.pop()
        if id(each) not in sizes and not callable(each):
            sizes[id(each)] = sys.getsizeof(each)
            unvisited += gc.get_referents(each)
    return sizes.total()


@given(st.lists(st.integers(1, 10**12), min_size=1), st.sampled_from([0.25, 0.5, 0.99]))
def test_quantiles_match_numpys(values, share):
    spread = Distribution()
    for value in values:
        spread.add(value)
    expected = np.quantile(values, share, method="inverted_cdf")
    assert spread.quantile(share) == pytest.approx(expected, rel=0.0051)
