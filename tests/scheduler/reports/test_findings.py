"""Findings, on simulated pipelines whose faults are known."""

import re
from functools import partial

import pytest

from lahar import Graph, OpType
from lahar.protocol.timing import DispatchInfo
from lahar.scheduler.reports.page_data import report_page
from lahar.scheduler.reports.report import analyze_as_run
from lahar.scheduler.reports.units import duration
from support.timings import US, Simulation, Worker

SECOND = 10**9
BLAMING = {"link", "slow_worker", "lopsided_split"}


@pytest.mark.parametrize(
    ("first", "second", "streams", "kind", "worker", "words"),
    [
        ({}, {"link_ns": 3000 * US}, 1, "link", "a", "from a to b"),
        ({"link_ns": 3000 * US}, {}, 1, "link", "b", "from b to a"),
        ({}, {"control_ns": 30_000 * US}, 1, "link", "b", "between the scheduler and b"),
        ({"layer_ns": 1500 * US}, {}, 1, "slow_worker", "a", "times as slow as b"),
        ({}, {"layer_ns": 1500 * US, "layers": 2}, 3, "slow_worker", "b", "times as slow as a"),
        ({}, {"asleep_ns": 8000 * US}, 1, "slow_worker", "b", "b takes its messages"),
        ({"layers": 7}, {"layers": 1}, 1, "lopsided_split", "a", "a has 88% of the work"),
        ({"layers": 1}, {"layers": 7}, 3, "lopsided_split", "b", "b has 88% of the work"),
        ({}, {"host_ns": 2000 * US}, 1, "host_node", "b", "at on_host"),
    ],
)
def test_a_planted_fault_is_the_top_finding(first, second, streams, kind, worker, words):
    workers = [Worker("a", **first), Worker("b", **second, ahead_ns=10 * SECOND)]
    for seed in range(10):
        found = Simulation(workers, streams=streams, noise=0.2, seed=seed).measured().findings
        top, *others = found
        assert (top.kind, top.worker, words in top.title) == (kind, worker, True)
        assert {x.kind for x in others if x.share_pct > 10} <= {"link", "device"}
        assert sum(finding.share_pct for finding in found) <= 100.001


def test_a_gain_is_stated_once():
    workers = [Worker(name, link_ns=3000 * US) for name in "ab"]
    first, second, *_ = Simulation(workers).measured().findings
    assert (first.kind, second.kind) == ("link", "link")
    assert ("--workers 1" in first.advice, "--workers 1" in second.advice) == (True, False)
    assert first.gain_ns_per_gap > first.ns_per_gap
    assert second.gain_ns_per_gap is None


def test_a_healthy_cluster_blames_nobody():
    workers = [Worker("a", layers=8), Worker("b", layers=8)]
    assert {tuple(kinds(Simulation(workers, noise=0.2, seed=n))) for n in range(10)} == {
        ("device",)
    }


def test_a_kernel_is_held_against_the_best_one():
    simulation = Simulation([Worker("a", layers=2)])
    recorded = simulation.events[1]
    first, second = recorded.dispatches
    vars(recorded)["dispatches"] = first, second.model_copy(update={"kernel": "laggard"})
    for step in simulation.events[2::4]:
        vars(step.stages[0])["dispatch_ns"] = 500 * US, 2000 * US
    finding, _ = simulation.measured().findings
    assert finding.title.startswith("laggard reaches 21% of the device's limit, where the best")
    # It is four fifths of the time, and three quarters of that would go.
    assert finding.share_pct == pytest.approx(60, abs=0.1)


def test_a_faster_device_may_hold_more_layers():
    workers = [Worker("a", layers=6, layer_ns=200 * US), Worker("b", layers=2, layer_ns=600 * US)]
    found = Simulation(workers, streams=3).measured().findings
    assert "lopsided_split" not in [finding.kind for finding in found]


def test_a_small_stage_is_not_called_slow_for_the_fixed_cost_of_a_step():
    workers = [Worker("a", layers=2, layer_ns=20 * US), Worker("b", layers=14, layer_ns=20 * US)]
    kinds = [finding.kind for finding in Simulation(workers).measured().findings]
    assert "lopsided_split" in kinds
    assert "slow_worker" not in kinds


def test_a_stage_with_more_arithmetic_for_each_byte_is_not_called_slow():
    simulation = Simulation([Worker("a"), Worker("b", layer_ns=5000 * US)])
    for node in range(8):
        flops = 10**7 if node < 4 else 10**8
        simulation.graph.set_cost_estimate(node, 10**6, 0, 0, flops)
    assert "slow_worker" not in [finding.kind for finding in simulation.measured().findings]


def kinds(simulation):
    return [finding.kind for finding in simulation.measured().findings]


def edit_steps(simulation, change):
    simulation.events = [
        event.model_copy(update=change(event)) if event.event == "step" else event
        for event in simulation.events
    ]
    return simulation


def test_the_headline_and_the_first_finding_name_what_takes_most_time():
    measured = Simulation([Worker("a"), Worker("b")]).measured()
    assert measured.headline == (
        "A token takes 4.31 ms; the GPU's work takes 93% of that, at 84% of the device's memory "
        "bandwidth."
    )
    assert measured.findings[0].title == "The GPU's work on a and b takes 4 ms"
    assert "That is about this device's limit." in measured.findings[0].advice


@pytest.mark.parametrize(
    ("planted", "streams", "setting", "mended"),
    [
        ([{}, {"link_ns": 3000 * US}], 1, '"a" = [0, 7]', [{"layers": 8}]),
        ([{}, {"layer_ns": 1500 * US}], 1, '"a" = [0, 7]', [{"layers": 8}]),
        ([{"layers": 7}, {"layers": 1}], 3, '"a" = [0, 3], "b" = [4, 7]', [{}, {}]),
    ],
)
def test_following_the_advice_gains_what_it_predicts(planted, streams, setting, mended):
    before, after = (
        Simulation(
            [Worker(n, **w) for n, w in zip("ab", each, strict=False)], streams=streams
        ).measured()
        for each in (planted, mended)
    )
    gain_ns = before.phases["decode"].gaps.mean_ns - after.phases["decode"].gaps.mean_ns
    assert f"pins = {{ {setting} }}" in before.findings[0].advice
    assert before.findings[0].gain_ns_per_gap == pytest.approx(gain_ns, rel=0.1)


def test_a_title_gives_the_time_that_its_share_stands_for():
    """A client that catches up sees gaps that are shorter than the GPU's work."""
    measured = Simulation([Worker("a")], steps=44, late_reads={3: 9000 * US}).measured()
    gaps, (finding,) = measured.phases["decode"].gaps, measured.findings
    assert max(part.ns_per_gap for part in gaps.parts) > 1.1 * gaps.mean_ns
    assert finding.share_pct == pytest.approx(100)
    assert finding.title == f"The GPU's work on a takes {duration(gaps.mean_ns)}"


def test_a_few_steps_blame_nobody():
    simulation = Simulation([Worker("a"), Worker("b", layer_ns=30_000 * US)], steps=1)
    (finding,) = edit_steps(simulation, lambda _: {"phase": "graph"}).measured().findings
    assert finding.title.startswith("Too few steps to tell")
    assert "--repeat" in finding.advice


def test_advice_to_one_worker_names_nothing_that_it_lacks():
    late = dict.fromkeys(range(39, 40), SECOND)
    found = Simulation([Worker("a", layer_ns=5 * US)], late_reads=late).measured().findings
    assert found
    for finding in found:
        assert not re.search("workers|grammar|too short|context", finding.advice)


def test_a_stage_with_most_of_the_arithmetic_is_lopsided_and_not_slow():
    simulation = Simulation([Worker("a", layer_ns=3500 * US), Worker("b")])
    for node in range(8):
        simulation.graph.set_cost_estimate(node, 10**6, 0, 0, 7 * 10**8 if node < 4 else 10**8)
    assert BLAMING & {*kinds(simulation)} == {"lopsided_split"}


def test_so_is_one_whose_custom_kernels_take_longer_on_an_equal_device():
    simulation = Simulation([Worker("a", layer_ns=3500 * US), Worker("b")])
    simulation.graph = Graph("model")
    for node in range(8):
        simulation.graph.add_node(OpType.CUSTOM, str(node))
    for stage in simulation.events[0].stages:
        vars(stage)["device"] = "card"
    assert BLAMING & {*kinds(simulation)} == {"lopsided_split"}


def with_kernels(simulation, *kernels):
    """Each is a name, its nodes and its time."""
    domains = {"expert_fetch": "gpu_transfer"}
    vars(simulation.events[1])["dispatches"] = tuple(
        DispatchInfo(kernel=name, domain=domains.get(name, "gpu_compute"), nodes=nodes)
        for name, nodes, _ in kernels
    )
    for step in simulation.events[2::4]:
        vars(step.stages[0])["dispatch_ns"] = tuple(ns for *_, ns in kernels)
    return simulation


def test_the_bus_is_named_when_it_is_the_limit():
    simulation = Simulation([Worker("a")])
    with_kernels(simulation, ("expert_fetch", (), 1500 * US), ("matmul", range(4), 500 * US))
    for step in simulation.events[2:]:
        vars(step.stages[0]).update(fetched_bytes=30 * 10**6, expert_hits=3, expert_misses=1)
    top = simulation.measured().findings[0]
    assert top.title == "The bus from host memory to a's GPU takes 1.5 ms, at 20 GB/s"
    assert "fetches 30 MB from host memory, in 1.5 ms. The cache held 75%" in top.advice


def guessing(tokens, step):
    slowed = [span.model_copy(update={"gpu_ns": 3 * span.gpu_ns}) for span in step.stages]
    guesses = {"tokens": 4, "drafted": 3, "committed": tokens, "stages": slowed}
    return guesses if step.step % 2 else {"committed": 1}


def test_guesses_that_cost_more_than_they_save_are_named():
    top = edit_steps(Simulation([Worker("a")]), partial(guessing, 1)).measured().findings[0]
    assert (top.kind, "--no-speculation" in top.advice) == ("speculation", True)


@pytest.mark.parametrize(("link_us", "is_blamed"), [(50, True), (5000, False)])
def test_guesses_are_not_blamed_where_they_save_slow_trips(link_us, is_blamed):
    simulation = Simulation([Worker("a"), Worker("b", link_ns=link_us * US)])
    found = edit_steps(simulation, partial(guessing, 2)).measured().findings
    assert any(finding.kind == "speculation" for finding in found) == is_blamed


def test_recurrent_state_is_named_when_it_takes_much():
    simulation = Simulation([Worker("a", layers=2)])
    vars(simulation.graph.nodes[1])["op"] = OpType.CAUSAL_CONV
    simulation.graph.set_cost_estimate(1, 4 * 10**6, 0, 0, 0)
    assert "Recurrent state is 50% of it" in simulation.measured().findings[0].advice


def test_hotspots_are_medians_that_fit_the_step():
    simulation = Simulation([Worker("a")])
    with_kernels(simulation, ("long", [0, 1], 2800 * US), ("stalled", [2, 3], 200 * US))
    vars(simulation.events[10].stages[0])["dispatch_ns"] = 2800 * US, SECOND
    rows = simulation.measured().phases["decode"].kernels
    assert max(rows, key=lambda row: row.typical_ns_per_step).kernel == "long"
    assert sum(row.typical_ns_per_step for row in rows) == pytest.approx(2000 * US, rel=0.01)


def test_a_layer_on_two_workers_is_credited_to_both():
    simulation = Simulation([Worker("a", layers=1), Worker("b", layers=1, layer_ns=1500 * US)])
    vars(simulation.graph.nodes[1])["layer_index"] = 0
    graph, measurements = simulation.graph, simulation.measurements()
    page = report_page(
        graph, analyze_as_run(graph, measurements), measurements, simulation.measured()
    )
    assert '"shares":[["a",0.25],["b",0.75]]' in page
