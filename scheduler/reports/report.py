"""A run's report: the static analysis of the graph as it ran, and what was measured."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import ExecDomain, Graph, GraphAnalysis
from lahar.protocol.graph.analysis import analyze
from lahar.protocol.offload import FETCH_KERNELS
from lahar.protocol.timing import DispatchInfo, StagePlacement
from lahar.scheduler.reports.costs import NodeCosts, node_costs
from lahar.scheduler.reports.dispatches import DispatchTables
from lahar.scheduler.reports.findings import findings
from lahar.scheduler.reports.measured import (
    ClockOffset,
    Fetches,
    KernelTime,
    Measured,
    PhaseTime,
    PlacedStage,
    WorkerTime,
)
from lahar.scheduler.reports.measurements import DispatchList, Measurements, PhaseTotals
from lahar.scheduler.reports.paths import critical_nodes, gaps_of
from lahar.scheduler.reports.words import headline

_PHASES = ("prefill", "decode", "graph")
_NS_PER_S = 1e9


def build_report(graph: Graph, measurements: Measurements) -> dict[str, Any]:
    """The content of `report.json`."""
    return report_of(analyze_as_run(graph, measurements), measure(graph, measurements))


def analyze_as_run(graph: Graph, measurements: Measurements) -> GraphAnalysis:
    """Static analysis on the devices that ran the graph, with the launches that they made."""
    _check_nodes_exist(graph, measurements)
    as_run = graph.copy()
    for node, launch in _launches(measurements).items():
        as_run.set_workgroups(node, *launch.workgroups)
        as_run.set_threads_per_workgroup(node, min(max(1, launch.threads_per_workgroup), 2**31 - 1))
    stages = _stages(measurements)
    if stages:
        as_run.set_hardware_context(stages[0].hardware)
    return analyze(as_run, {node: stage.hardware for stage in stages for node in _nodes(stage)})


def measure(graph: Graph, measurements: Measurements, costs: NodeCosts | None = None) -> Measured:
    _check_nodes_exist(graph, measurements)
    ran, clocks = measurements.phases, measurements.clocks
    stages = _stages(measurements)
    phases = {name: _phase(graph, stages, ran[name]) for name in _PHASES if name in ran}
    return Measured(
        load_ns=measurements.load_ns,
        stages=tuple(_placed_stage(stage) for stage in stages),
        phases=phases,
        findings=findings(graph, measurements, phases, costs or node_costs(graph, measurements)),
        clocks=tuple(
            ClockOffset(
                clock="gpu" if clock.kind == "gpu" else "worker",
                worker=clock.worker,
                offset_ns=clocks.offsets_ns[clock],
                uncertainty_ns=uncertainty_ns,
            )
            for clock, uncertainty_ns in clocks.uncertainties_ns.items()
        ),
        reloads=measurements.reloads,
        reload_ns=measurements.reload_ns,
        missing_steps=measurements.missing_steps,
        untraced_steps=sum(phase.untraced for phase in ran.values()),
        headline=headline(*[*phases.items()][-1]) if phases else None,
    )


def report_of(analysis: GraphAnalysis, measured: Measured) -> dict[str, Any]:
    return analysis.to_dict() | {"measured": measured.model_dump(mode="json")}


def _stages(measurements: Measurements) -> tuple[StagePlacement, ...]:
    return measurements.placed.stages if measurements.placed else ()


def _nodes(stage: StagePlacement) -> list[int]:
    return [node for batch in stage.batches for node in batch]


def _check_nodes_exist(graph: Graph, measurements: Measurements) -> None:
    if (highest := measurements.highest_node) >= graph.node_count():
        raise GraphError(f"the timings are of another graph: {graph.name!r} has no node {highest}")


def _launches(measurements: Measurements) -> dict[int, DispatchInfo]:
    """Each node's widest launch in the recording that best stands for its stage."""
    samples: Counter[DispatchList] = Counter()
    prefill_samples: Counter[DispatchList] = Counter()
    for name, phase in measurements.phases.items():
        for recording, totals in phase.recordings.items():
            (prefill_samples if name == "prefill" else samples)[recording] += totals.samples
    # Sorted from worst to best, so that the best is written last.
    recordings = sorted(measurements.recordings, key=lambda x: (samples[x], prefill_samples[x]))
    return {
        node: dispatch
        for recording in recordings
        for dispatch in sorted(recording.dispatches, key=lambda x: math.prod(x.workgroups))
        if dispatch.domain is ExecDomain.GPU_COMPUTE
        for node in dispatch.nodes
    }


def _placed_stage(stage: StagePlacement) -> PlacedStage:
    return PlacedStage(
        stage=stage.stage,
        worker=stage.worker,
        device=stage.device,
        hardware=stage.hardware,
        layers=stage.layers,
        node_count=len(_nodes(stage)),
        weight_bytes=stage.weight_bytes,
    )


def _phase(graph: Graph, stages: Sequence[StagePlacement], totals: PhaseTotals) -> PhaseTime:
    steps = totals.steps
    workers = tuple(
        WorkerTime(
            worker=name,
            gpu_ns_per_step=None if worker.gpu_ns is None else worker.gpu_ns / steps,
            host_ns_per_step=worker.host_ns / steps,
            untimed_ns_per_step=worker.untimed_ns / steps,
            setup_ns=worker.setup_ns,
            sent_bytes=worker.sent_bytes,
        )
        for name, worker in totals.workers.items()
    )
    running_ns = totals.wall_ns - totals.setup_ns
    remainder_ns = running_ns / steps - sum(worker.ns_per_step for worker in workers)
    tables = DispatchTables(graph, totals)
    extra_ns = totals.gaps.sampling_extra_ns
    wasted = totals.drafted - totals.accepted
    return PhaseTime(
        steps=steps,
        tokens=totals.tokens,
        drafted_tokens=totals.drafted,
        accepted_tokens=totals.accepted,
        wasted_tokens=wasted,
        sampled_steps=totals.sampled_steps,
        wall_ns=totals.wall_ns,
        setup_ns=totals.setup_ns,
        tokens_per_s=_per_second(totals.tokens - wasted, running_ns),
        tokens_per_s_with_setup=_per_second(totals.tokens - wasted, totals.wall_ns),
        ns_per_step=running_ns / steps,
        other_ns_per_step=max(0.0, remainder_ns),
        overlap_ns_per_step=max(0.0, -remainder_ns),
        workers=workers,
        domains=tables.domains(),
        layers=tables.layers(),
        kernels=(kernels := tables.kernels()),
        fetches=_fetches(totals, kernels),
        dispatches=tables.dispatches(),
        gaps=gaps_of(totals.gaps, list(totals.workers)),
        critical_nodes=critical_nodes(graph, tables.node_ns(), stages, totals.gaps),
        sampling_extra_ns=extra_ns,
        sampling_overhead_pct=100 * extra_ns * totals.sampled_steps / running_ns
        if extra_ns is not None and running_ns
        else None,
    )


def _fetches(totals: PhaseTotals, kernels: Sequence[KernelTime]) -> Fetches | None:
    if not (totals.fetched_bytes or totals.expert_hits):
        return None
    return Fetches(
        expert_hits=totals.expert_hits,
        expert_misses=totals.expert_misses,
        bytes_per_step=totals.fetched_bytes / totals.steps,
        ns_per_step=sum(row.ns_per_step for row in kernels if row.kernel in FETCH_KERNELS),
    )


def _per_second(count: int, duration_ns: int) -> float | None:
    return count * _NS_PER_S / duration_ns if duration_ns else None
