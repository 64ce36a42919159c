"""Reports for a terminal. Every string becomes a `Text`, so that rich reads no markup in names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from lahar.protocol.graph import Graph, GraphAnalysis, HardwareInfo
from lahar.protocol.graph.text import printable
from lahar.scheduler.reports import words
from lahar.scheduler.reports.comparison import Change, Comparison
from lahar.scheduler.reports.measured import Finding, Measured, PhaseTime
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.report import measure
from lahar.scheduler.reports.units import counted, duration, figure, flops, size

_KERNELS_SHOWN = {"prefill": 2, "decode": 4, "graph": 8}
_FINDINGS_SHOWN = 3
_CHANGES_SHOWN = 16
_BAR_WIDTH = 20
_LEAST_PHASE_SHARE = 0.2
_VERDICT_STYLES = {"slower": "red", "faster": "green"}


def summary(graph: Graph, measurements: Measurements) -> RenderableType:
    """Where the time of a run went."""
    measured = measure(graph, measurements)
    parts: list[RenderableType] = [_heading("Where the time went", graph.name)]
    if measured.headline:
        parts.append(_text(measured.headline))
    if measured.load_ns is not None:
        parts.append(_load(measured, measured.load_ns))
    parts += map(_text, words.caveats(measured))
    if not measured.phases:
        return Group(*parts, _text("No step ran."))
    *_, last = phases = measured.phases.values()
    total_ns = sum(phase.wall_ns - phase.setup_ns for phase in phases)
    for name, phase in measured.phases.items():
        parts.append(_heading(name.capitalize(), words.speed(name, phase)))
        if phase is last or phase.wall_ns - phase.setup_ns >= _LEAST_PHASE_SHARE * total_ns:
            parts.append(Padding.indent(_breakdown(name, phase), 2))
    notes = (*words.accuracy(last), words.clock_accuracy(measured))
    parts.append(Padding.indent(Text(" ".join(filter(None, notes)), "dim"), 2))
    return Group(*parts, *_findings(measured.findings))


def _load(measured: Measured, load_ns: int) -> Text:
    weights = size(sum(stage.weight_bytes for stage in measured.stages))
    workers = counted(len({stage.worker for stage in measured.stages}), "worker")
    devices = ", ".join(dict.fromkeys(stage.device for stage in measured.stages))
    line = _heading("Load", f"{duration(load_ns)} for {weights} on {workers} ({devices})")
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _breakdown(name: str, phase: PhaseTime) -> RenderableType:
    parts: list[RenderableType] = []
    if gaps := phase.gaps:
        table = _grid()
        for _, label, ns in words.path_parts(gaps):
            share = ns / gaps.mean_ns if gaps.mean_ns else 0
            bar = ProgressBar(1, share, _BAR_WIDTH, complete_style="cyan", finished_style="cyan")
            table.add_row(_text(label), _text(duration(ns)), _text(f"{round(100 * share)}%"), bar)
        if hidden_ns := sum(part.hidden_ns_per_gap for part in gaps.parts):
            table.add_row(_text("other work, done meanwhile"), _text(duration(hidden_ns)))
        parts += [Text(words.gap_lengths(name, phase, gaps), "dim"), table]
    if total_ns := sum(kernel.typical_ns_per_step for kernel in phase.kernels):
        table = _grid()
        longest = sorted(phase.kernels, key=lambda kernel: -kernel.typical_ns_per_step)
        for kernel in longest[: _KERNELS_SHOWN[name]]:
            calls = figure(kernel.dispatches_per_step)
            detail = f"{calls} {'call' if calls == '1' else 'calls'} a step"
            if kernel.achieved_gbps is not None:
                detail += f", {figure(kernel.achieved_gbps)} GB/s"
            ns = kernel.typical_ns_per_step
            table.add_row(
                *map(_text, (kernel.kernel, duration(ns), f"{ns / total_ns:.0%}", detail))
            )
        parts += [Text("The longest kernels, and their share of all kernels' time", "dim"), table]
    return Group(*parts)


def _grid() -> Table:
    return Table.grid(
        Column(width=32, overflow="fold"),
        Column(width=8, justify="right", no_wrap=True),
        Column(width=4, justify="right", no_wrap=True),
        Column(overflow="fold"),
        padding=(0, 2),
    )


def _findings(findings: Sequence[Finding]) -> Iterator[RenderableType]:
    if not findings:
        yield _heading("Findings", words.NO_FINDINGS)
        return
    yield Text("Findings", "bold")
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for rank, finding in enumerate(findings[:_FINDINGS_SHOWN], 1):
        share = f" ({finding.share_pct:.0f}% of {finding.phase})" if finding.share_pct else ""
        text = _text(f"{finding.title}{share}.")
        if rank == 1 or finding.gain_ns_per_gap:
            text.append(f" {printable(finding.advice)}", "dim")
        table.add_row(f"{rank}.", text)
    yield Padding.indent(table, 2)


def comparison_summary(comparison: Comparison, notes: Iterable[str]) -> RenderableType:
    """The whole gap of each phase, and whatever changed beyond noise."""
    parts: list[RenderableType] = []
    for name, phase in comparison.phases.items():
        table = Table(
            Column(name.capitalize(), overflow="fold"),
            *(Column(x, justify="right", no_wrap=True) for x in ("Before", "After", "Noise")),
            Column("Change", no_wrap=True),
            box=None,
            pad_edge=False,
        )
        shown = [x for x in phase.changes if x.table == "gap" or x.verdict in _VERDICT_STYLES]
        for change in shown[:_CHANGES_SHOWN]:
            label = f"kernel {change.name}" if change.table == "kernel" else change.name
            times = map(duration, (change.before_ns, change.after_ns))
            cells = (label, *times, f"±{duration(change.noise_ns)}")
            table.add_row(*map(_text, cells), _verdict(change))
        parts.append(table)
        if (unshown := len(shown) - _CHANGES_SHOWN) > 0:
            parts.append(Text(f"--json has {counted(unshown, 'more change')}.", "dim"))
        sizes = figure(phase.tokens_per_step_before), figure(phase.tokens_per_step_after)
        if sizes[0] != sizes[1]:
            parts.append(Text("Tokens a step went from {} to {}.".format(*sizes), "dim"))
        parts.append(Text())
    return Group(*parts[:-1], *map(_text, notes))


def _verdict(change: Change) -> Text:
    if style := _VERDICT_STYLES.get(change.verdict):
        return Text(f"{duration(abs(change.after_ns - change.before_ns))} {change.verdict}", style)
    return Text("within noise" if change.verdict == "same" else "too few samples", "dim")


def analysis_summary(analysis: GraphAnalysis) -> RenderableType:
    """A graph's shape, cost and hotspots."""
    facts = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, fact in analysis_facts(analysis):
        facts.add_row(_text(label), _text(fact))
    return Group(facts, Text(), _hotspots(analysis)) if analysis.hotspots else facts


def analysis_facts(analysis: GraphAnalysis) -> Iterator[tuple[str, str]]:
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
