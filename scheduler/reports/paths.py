"""A phase's critical path: through the parts of a step, and through the graph's nodes."""

from collections.abc import Mapping, Sequence
from typing import get_args

from lahar.protocol.graph import Graph
from lahar.protocol.timing import StagePlacement
from lahar.scheduler.reports.clocks import Clock
from lahar.scheduler.reports.distribution import Tally
from lahar.scheduler.reports.gaps import GapTotals
from lahar.scheduler.reports.measured import Gaps, PartTime
from lahar.scheduler.reports.tracing import Kind, Part


def gaps_of(totals: GapTotals, workers: Sequence[str]) -> Gaps | None:
    """The parts are in the order in which a step passes through `workers`."""
    sums = totals.sums
    if not (count := sums.lengths.count):
        return None

    def order(part: Part) -> tuple[int, int]:
        place = part.place.worker
        return workers.index(place) if place else len(workers), get_args(Kind).index(part.kind)

    def time(part: Part, tally: Tally) -> PartTime:
        return PartTime(
            kind=part.kind,
            worker=part.place.worker or None,
            to=part.to.worker or None if part.to else None,
            ns_per_gap=tally.total / count,
            error_ns=tally.error(count),
            share_pct=100 * tally.total / sums.tally.total if sums.tally.total else 0,
            hidden_ns_per_gap=max(0, sums.work_ns[part] - max(0, tally.total)) / count,
        )

    parts = sorted(dict.fromkeys([*sums.parts, *sums.work_ns]), key=order)
    return Gaps(
        clock="client" if totals.at_client else "scheduler",
        count=totals.count,
        explained=totals.explained,
        counted=count,
        is_warm=totals.is_warm,
        mean_ns=sums.tally.total / count,
        error_ns=sums.tally.error(count),
        p50_ns=sums.lengths.quantile(0.5),
        p99_ns=sums.lengths.quantile(0.99),
        unexplained_ns_per_gap=sums.unexplained_ns / count,
        parts=tuple(time(part, sums.parts.get(part, Tally())) for part in parts),
    )


def critical_nodes(
    graph: Graph,
    node_ns: Mapping[int, float],
    stages: Sequence[StagePlacement],
    totals: GapTotals,
) -> tuple[int, ...]:
    """The chain of dependencies with the most measured time, in its nodes and on its links."""
    if not node_ns:
        return ()
    clock_of = {
        node: Clock("worker", stage.worker)
        for stage in stages
        for batch in stage.batches
        for node in batch
    }
    sums, waits_for = totals.sums, graph.dependencies()
    done_ns: dict[int, float] = {}
    before: dict[int, int] = {}

    def arrival_ns(source: int, target: int) -> float:
        if source not in clock_of:
            return done_ns[source]
        wire = Part("wire", clock_of[source], clock_of.get(target))
        return done_ns[source] + sums.work_ns[wire] / max(1, sums.lengths.count)

    for node in graph.topological_order():
        ready_ns = 0.0
        if waits_for[node]:
            ready_ns, before[node] = max((arrival_ns(x, node), x) for x in waits_for[node])
        done_ns[node] = ready_ns + node_ns.get(node, 0)
    path = [max(reversed(done_ns), key=done_ns.__getitem__)]
    while path[-1] in before:
        path.append(before[path[-1]])
    return tuple(reversed(path))
