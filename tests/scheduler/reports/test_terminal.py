import io

import pytest
from rich.console import Console

from lahar.protocol.graph import Graph, HardwareInfo
from lahar.scheduler.reports import Measurements, analysis_summary, summary
from lahar.scheduler.reports.units import duration

MARKUP = "[/b]:cat:\x1b[2J\n"
SHOWN = "[/b]:cat:\\x1b[2J\\n"


def lines(renderable):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    console.print(renderable)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_the_summary_says_where_the_time_went(run):
    run.record(0, *(run.dispatch(f"kernel_{index}", 0) for index in range(8)))
    first = run.span(gpu_ns=2_000_000, recording=0, dispatch_ns=(10,) * 7 + (30,))
    last = run.span(1, gpu_ns=1_000_000, host_ns=600_000)
    cold = first.model_copy(update={"setup_ns": 10**9})
    run.step(0, 1_010_000_000, cold, last, phase="prefill", tokens=20)
    run.step(1_010_000_000, 1_014_000_000, first, last)

    shown = lines(summary(run.graph, run.measurements()))
    assert len(shown) <= 22
    assert shown[1] == "Load: 1.5 s for 512 B on 2 workers (card 0, card 1)"
    assert shown[2] == "Prefill: 2,000 tokens/s, 20 tokens in 1 step of 10 ms, plus 1 s setup"
    decode = shown.index("Decode: 250 tokens/s, 1 token in 1 step of 4 ms")
    assert [line.rstrip("━╸ ") for line in shown[decode + 1 : decode + 7]] == [
        "GPU w0 2 ms 50%",
        "GPU w1 1 ms 25%",
        "host w1 600 µs 15%",
        "other wire, queueing, Python 400 µs 10%",
        "Top kernels, 1 of 1 step",
        "kernel_7 30 ns 30% 1 a step, 3.2 GB/s",
    ]


def test_a_run_without_steps_or_time_has_a_summary(run):
    assert lines(summary(run.graph, Measurements()))[-1] == "No step ran."
    run.step(5, 5, run.span(), phase="graph", tokens=0)
    assert "Graph: 1 step of 0 ns" in lines(summary(run.graph, run.measurements()))


def test_names_stay_text(make_run):
    run = make_run(MARKUP, workers=(MARKUP, "w1"))
    run.graph.apply("copy", "x", name=MARKUP)
    run.record(0, run.dispatch(MARKUP, 0))
    run.sample(0, 5)
    assert "".join(lines(summary(run.graph, run.measurements()))).count(SHOWN) == 3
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
