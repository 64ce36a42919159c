import io
import re

import pytest
from rich.console import Console

from lahar.protocol.graph import Graph, HardwareInfo
from lahar.scheduler.reports import Measurements, analysis_summary, summary
from lahar.scheduler.reports.units import duration
from support.timings import US, Simulation, Worker

MARKUP = "[/b]:cat:\x1b[2J\n"
SHOWN = "[/b]:cat:\\x1b[2J\\n"


def lines(renderable):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    console.print(renderable)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_the_summary_says_where_the_time_went():
    simulation = Simulation(
        [Worker("a", link_ns=1000 * US), Worker("b", link_ns=2000 * US)], steps=44
    )
    shown = [x.rstrip("━╸ ") for x in lines(summary(simulation.graph, simulation.measurements()))]
    assert len(shown) <= 30
    assert re.fullmatch("other work, done meanwhile (499|500) µs", shown.pop(11))
    assert shown[1:13] == [
        "A token takes 7.21 ms; the GPU's work takes 56% of that, at 84% of the device's",
        "memory bandwidth.",
        "Load: 1 s for 33.6 MB on 2 workers (card of a, card of b)",
        "Decode: 139 tokens/s, 44 tokens in 44 steps of 7.2 ms, plus 2 ns of setup",
        "7.21 ms a token (40 tokens, after warm-up; median 7.21 ms, slowest 1% 7.21 ms)",
        "GPU kernels a 2 ms 28%",
        "wire a → b 2 ms 28%",
        "GPU kernels b 2 ms 28%",
        "wire b → a 1 ms 14%",
        "everything else 210 µs 3%",
        "The longest kernels, and their share of all kernels' time",
        "matmul 4 ms 100% 8 calls a step, 8.4 GB/s",
    ]
    text = " ".join(shown)
    assert "The parts add up, to within 5%, in 44 of 44 steps." in text
    assert "Each kernel was timed in 11 steps, which added 16 µs to each" in text
    assert "Findings 1. The link from a to b takes" in text


def test_no_time_is_negative_and_a_graph_has_no_tokens():
    simulation = Simulation([Worker("a"), Worker("b")], steps=44, late_reads={3: 9000 * US})
    for step in simulation.events[3:]:
        vars(step)["phase"] = "graph"
    assert min(p.ns_per_gap for p in simulation.measured().phases["graph"].gaps.parts) < 0
    text = " ".join(lines(summary(simulation.graph, simulation.measurements())))
    assert not re.search(r"-\d|token", text)


def test_long_names_of_workers_are_shown_whole():
    workers = [Worker(f"render-node.example.org-{pid}", link_ns=2000 * US) for pid in (4001, 4002)]
    simulation = Simulation(workers, steps=44)
    shown = lines(summary(simulation.graph, simulation.measurements()))
    start, end = (
        next(n for n, x in enumerate(shown) if y in x) for y in ("warm", "everything else")
    )
    table = " ".join(shown[start:end])
    assert (table.count("org-4001"), table.count("org-4002")) == (3, 3)


def test_a_run_without_steps_or_time_has_a_summary(run):
    assert lines(summary(run.graph, Measurements()))[-1] == "No step ran."
    run.step(5, 5, run.span(), phase="graph", tokens=0)
    assert "Graph: 1 step of 0 ns" in lines(summary(run.graph, run.measurements()))


def test_names_stay_text(make_run):
    run = make_run(MARKUP, workers=(MARKUP, "w1"))
    run.graph.apply("copy", "x", name=MARKUP)
    run.record(0, run.dispatch(MARKUP, 0))
    run.sample(0, 5)
    assert "".join(lines(summary(run.graph, run.measurements()))).count(SHOWN) == 2
    slowed = Simulation([Worker(MARKUP, layer_ns=5000 * US, link_ns=2000 * US), Worker("b")])
    text = " ".join(lines(summary(slowed.graph, slowed.measurements())))
    assert f"wire b → {SHOWN} " in text
    assert f"1. {SHOWN} is " in text
    assert "".join(lines(analysis_summary(run.graph.analyze()))).count(SHOWN) == 2


def test_the_analysis_summary_lists_hotspots(run):
    run.graph.set_hardware_context(HardwareInfo(bandwidth_gbps=1))
    shown = lines(analysis_summary(run.graph.analyze()))
    assert "Size 4 nodes, 3 edges" in shown
    assert "project matmul 320 B 58.8% 320 ns launch_latency" in shown
    assert lines(analysis_summary(Graph("g").analyze())) == ["Graph g", "Size 0 nodes, 0 edges"]


@pytest.mark.parametrize(
    ("ns", "shown"), [(999, "999 ns"), (999.6, "1 µs"), (12_345_678, "12.3 ms"), (4e12, "4,000 s")]
)
def test_durations(ns, shown):
    assert duration(ns) == shown
