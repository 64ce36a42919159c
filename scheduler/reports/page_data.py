"""What the pages show. Unlike `report.json`, its shape is private to their scripts."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lahar.protocol.graph import Graph, GraphAnalysis, NodeAnalysis
from lahar.scheduler.reports import words
from lahar.scheduler.reports.dispatches import DispatchTables
from lahar.scheduler.reports.folding import drawn_nodes, folds
from lahar.scheduler.reports.gaps import STEPS_SHOWN
from lahar.scheduler.reports.measured import Measured
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.pages import page
from lahar.scheduler.reports.terminal import analysis_facts
from lahar.scheduler.reports.timeline import excerpts

_MAX_DISPATCHES_SHOWN = 4096
_MAX_NODES_RANKED = 512
_LEAST_PART_PCT = 0.5


def analysis_page(analysis: GraphAnalysis) -> str:
    critical = [node.id for node in analysis.critical_path]
    folded = folds(analysis)
    largest = heapq.nlargest(_MAX_NODES_RANKED, analysis.nodes, key=lambda node: node.total_bytes)
    shown = ("name", "op", "total_bytes", "flops", "estimated_bandwidth_time_us", "bottleneck")
    drawn = drawn_nodes(analysis, folded, set(critical))
    data = {
        "name": analysis.name,
        "facts": list(analysis_facts(analysis))[1:],
        "hotspots": [{key: getattr(node, key) for key in shown} for node in largest],
        "folds": drawn,
        "marks": _marks(folded, drawn, critical, {}, {}),
    }
    return page("report", data)


def report_page(
    graph: Graph, analysis: GraphAnalysis, measurements: Measurements, measured: Measured
) -> str:
    data, folded = timing_data(measurements, measured), folds(analysis)
    favoured = {node for phase in measured.phases.values() for node in phase.critical_nodes}
    drawn = drawn_nodes(analysis, folded, favoured)
    stages = measurements.placed.stages if measurements.placed else ()
    workers = {node: x.worker for x in stages for batch in x.batches for node in batch}
    for name, phase in measured.phases.items():
        node_ns = DispatchTables(graph, measurements.phases[name]).node_ns()
        critical = phase.critical_nodes or [node.id for node in analysis.critical_path]
        longest = heapq.nlargest(
            _MAX_DISPATCHES_SHOWN, phase.dispatches, key=lambda row: row.typical_ns_per_step
        )
        data["phases"][name] |= {
            "kernels": [row.model_dump(mode="json") for row in phase.kernels],
            "dispatches": [row.model_dump(mode="json", exclude={"node_ids"}) for row in longest],
            "marks": _marks(folded, drawn, critical, node_ns, workers),
        }
    return page("report", data | {"name": graph.name, "folds": drawn})


def timing_data(
    measurements: Measurements, measured: Measured, steps_drawn: int = STEPS_SHOWN
) -> dict[str, Any]:
    """The part that a report and the live page share."""
    return measured.model_dump(mode="json", exclude={"phases"}) | {
        "no_findings": words.NO_FINDINGS,
        "clock_accuracy": words.clock_accuracy(measured),
        "caveats": list(words.caveats(measured)),
        "phases": {
            name: {
                "tokens_per_s": phase.tokens_per_s,
                "speed": words.speed(name, phase),
                "accuracy": list(words.accuracy(phase)),
                "gaps": phase.gaps
                and phase.gaps.model_dump(mode="json")
                | {
                    "lengths": words.gap_lengths(name, phase, phase.gaps),
                    "labels": [part.label for part in phase.gaps.parts],
                    "rows": list(words.path_parts(phase.gaps, _LEAST_PART_PCT)),
                },
                "excerpts": excerpts(measurements.phases[name].gaps, steps_drawn),
            }
            for name, phase in measured.phases.items()
        },
    }


def _marks(
    folded: Mapping[str, Sequence[NodeAnalysis]],
    drawn: Sequence[Mapping[str, Any]],
    critical: Sequence[int],
    node_ns: Mapping[int, float],
    workers: Mapping[int, str],
) -> dict[str, Any]:
    """What one phase adds to the drawing of the graph."""
    on_path, shown = set(critical), {node["id"] for fold in drawn for node in fold["nodes"]}

    def shares(nodes: Sequence[NodeAnalysis]) -> list[tuple[str | None, float]]:
        """Each worker's, of a fold."""
        own: dict[str | None, float] = defaultdict(float)
        for node in nodes:
            own[workers.get(node.id)] += node_ns.get(node.id, 0) if node_ns else node.total_bytes
        total = sum(own.values())
        return [(worker, part / total if total else 1 / len(own)) for worker, part in own.items()]

    return {
        "is_measured": bool(node_ns),
        "critical": [node for node in critical if node in shown],
        "node_ns": {node: round(ns) for node, ns in node_ns.items() if node in shown},
        "folds": [
            {
                "ns": sum(node_ns.get(node.id, 0) for node in nodes),
                "shares": shares(nodes),
                "is_critical": any(node.id in on_path for node in nodes),
            }
            for nodes in folded.values()
        ],
    }
