"""Reports for a terminal. Every string becomes a `Text`, so that rich reads no markup in names."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from lahar.protocol.graph import Graph, GraphAnalysis, HardwareInfo
from lahar.protocol.graph.text import printable
from lahar.scheduler.reports.measured import Measured, PhaseTime
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.report import measure
from lahar.scheduler.reports.units import counted, duration, figure, flops, size

_KERNELS_SHOWN = {"prefill": 2, "decode": 5, "graph": 8}
_BAR_WIDTH = 20


def summary(graph: Graph, measurements: Measurements) -> RenderableType:
    """Where the time of a run went."""
    measured = measure(graph, measurements)
    parts: list[RenderableType] = [_heading("Where the time went", graph.name)]
    if measured.load_ns is not None:
        parts.append(_load(measured, measured.load_ns))
    for name, phase in measured.phases.items():
        parts.append(_heading(name.capitalize(), _speed(phase)))
        parts.append(Padding.indent(_breakdown(phase, _KERNELS_SHOWN[name]), 2))
    if not measured.phases:
        parts.append(_text("No step ran."))
    return Group(*parts)


def _load(measured: Measured, load_ns: int) -> Text:
    weights = size(sum(stage.weight_bytes for stage in measured.stages))
    workers = counted(len({stage.worker for stage in measured.stages}), "worker")
    devices = ", ".join(dict.fromkeys(stage.device for stage in measured.stages))
    line = _heading("Load", f"{duration(load_ns)} for {weights} on {workers} ({devices})")
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _speed(phase: PhaseTime) -> str:
    steps = f"{counted(phase.steps, 'step')} of {duration(phase.ns_per_step)}"
    parts = [f"{counted(phase.tokens, 'token')} in {steps}" if phase.tokens else steps]
    if phase.tokens_per_s:
        parts.insert(0, f"{figure(phase.tokens_per_s)} tokens/s")
    if phase.setup_ns:
        parts.append(f"plus {duration(phase.setup_ns)} setup")
    return ", ".join(parts)


def _breakdown(phase: PhaseTime, kernels_shown: int) -> Table:
    table = Table.grid(
        Column(width=32, no_wrap=True),
        Column(width=8, justify="right", no_wrap=True),
        Column(width=4, justify="right", no_wrap=True),
        Column(no_wrap=True),
        padding=(0, 2),
    )
    for label, ns in _step_parts(phase):
        share = ns / phase.ns_per_step if phase.ns_per_step else 0
        bar = ProgressBar(1, share, _BAR_WIDTH, complete_style="cyan", finished_style="cyan")
        table.add_row(_text(label), _text(duration(ns)), _text(f"{share:.0%}"), bar)
    if phase.overlap_ns_per_step:
        table.add_row(_text("hidden by overlap"), _text(duration(phase.overlap_ns_per_step)))
    if phase.kernels:
        title = f"Top kernels, {phase.sampled_steps:,} of {counted(phase.steps, 'step')}"
        table.add_row(_text(title), style="dim")
    for kernel in phase.kernels[:kernels_shown]:
        detail = f"{figure(kernel.dispatches_per_step)} a step"
        if kernel.achieved_gbps is not None:
            detail += f", {figure(kernel.achieved_gbps)} GB/s"
        cells = (f"  {kernel.kernel}", duration(kernel.ns_per_step), f"{kernel.share_pct:.0f}%")
        table.add_row(*map(_text, (*cells, detail)))
    return table


def _step_parts(phase: PhaseTime) -> Iterator[tuple[str, float]]:
    for worker in phase.workers:
        if worker.gpu_ns_per_step is not None:
            yield f"GPU      {worker.worker}", worker.gpu_ns_per_step
        if worker.host_ns_per_step:
            yield f"host     {worker.worker}", worker.host_ns_per_step
        if worker.untimed_ns_per_step:
            yield f"untimed  {worker.worker}", worker.untimed_ns_per_step
    if not phase.overlap_ns_per_step:
        yield "other    wire, queueing, Python", phase.other_ns_per_step


def analysis_summary(analysis: GraphAnalysis) -> RenderableType:
    """A graph's shape, cost and hotspots."""
    facts = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, fact in _facts(analysis):
        facts.add_row(_text(label), _text(fact))
    return Group(facts, Text(), _hotspots(analysis)) if analysis.hotspots else facts


def _facts(analysis: GraphAnalysis) -> Iterator[tuple[str, str]]:
    yield "Graph", analysis.name
    yield "Size", f"{counted(analysis.node_count, 'node')}, {counted(analysis.edge_count, 'edge')}"
    if not analysis.nodes:
        return
    path = counted(analysis.critical_path_node_count, "node")
    yield "Critical path", f"{path}; the widest depth has {analysis.max_parallel_width:,}"
    yield "Hardware", _hardware(analysis.hardware)
    if analysis.assumed_decode_seq_len:
        yield "KV depth", counted(analysis.assumed_decode_seq_len, "token")
    weights, read = size(analysis.total_weight_bytes), size(analysis.total_read_bytes)
    yield "Traffic", f"{weights} weights, {read} read, {size(analysis.total_write_bytes)} written"
    yield "Arithmetic", flops(analysis.total_flops)
    if time_us := sum(node.estimated_bandwidth_time_us or 0 for node in analysis.nodes):
        yield "Bandwidth time", duration(time_us * 1000)
    yield "Ops", ", ".join(f"{each.count:,} {each.op}" for each in analysis.op_counts)
    kinds = Counter(node.bottleneck for node in analysis.nodes).most_common()
    yield "Bottlenecks", ", ".join(f"{count:,} {kind}" for kind, count in kinds)


def _hardware(hardware: HardwareInfo) -> str:
    parts = (
        (hardware.bandwidth_gbps, f"{figure(hardware.bandwidth_gbps)} GB/s"),
        (hardware.compute_units, counted(hardware.compute_units, "compute unit")),
        (hardware.wave_size, f"waves of {hardware.wave_size}"),
    )
    return ", ".join(text for value, text in parts if value) or "unknown"


def _hotspots(analysis: GraphAnalysis) -> Table:
    table = Table(
        Column("Hotspot", overflow="fold"),
        Column("Op", no_wrap=True),
        *(Column(title, justify="right", no_wrap=True) for title in ("Bytes", "Share", "Time")),
        Column("Bottleneck", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for spot in analysis.hotspots:
        time_us = spot.estimated_bandwidth_time_us
        time = "-" if time_us is None else duration(time_us * 1000)
        share = f"{spot.estimated_share_pct:.1f}%"
        cells = (spot.name, spot.op, size(spot.total_bytes), share, time, spot.bottleneck)
        table.add_row(*map(_text, cells))
    return table


def _heading(title: str, detail: str) -> Text:
    return Text.assemble((f"{title}: ", "bold"), printable(detail))


def _text(content: str) -> Text:
    return Text(printable(content))
