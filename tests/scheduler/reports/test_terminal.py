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
    assert len(shown) <= 22
    assert re.fullmatch("hidden by overlap (499|500) µs", shown.pop(10))
    assert shown[1:12] == [
        "Load: 1 s for 33.6 MB on 2 workers (card of a, card of b)",
        "Decode: 139 tokens/s, 44 tokens in 44 steps of 7.2 ms, plus 2 ns setup",
        "40 warm gaps of 7.21 ms at the client (p50 7.21 ms, p99 7.21 ms)",
        "GPU kernels a 2 ms 28%",
        "wire a → b 2 ms 28%",
        "GPU kernels b 2 ms 28%",
        "wire b → a 1 ms 14%",
        "6 smaller parts 210 µs 3%",
        "unexplained 0 ns 0%",
        "Top kernels, 11 of 44 steps",
        "matmul 4 ms 100% 8 a step, 8.4 GB/s",
    ]
    text = " ".join(shown)
    assert "Spans explain 44 of 44 gaps to within 5%." in text
    assert "11 of 44 steps timed each dispatch, for 16 µs more each" in text
    assert "Findings 1. The link from a to b takes" in text


def test_long_names_of_workers_are_shown_whole():
    workers = [Worker(f"render-node.example.org-{pid}", link_ns=2000 * US) for pid in (4001, 4002)]
    simulation = Simulation(workers, steps=44)
    shown = lines(summary(simulation.graph, simulation.measurements()))
    start, end = (next(n for n, x in enumerate(shown) if y in x) for y in ("warm", "unexplained"))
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
