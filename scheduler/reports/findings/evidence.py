"""What the findings of one phase draw on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lahar.protocol.graph import ExecDomain, Graph, Node, OpType
from lahar.protocol.timing import StagePlacement
from lahar.scheduler.reports.costs import NodeCosts
from lahar.scheduler.reports.measured import Gaps, PhaseTime
from lahar.scheduler.reports.measurements import Measurements, PhaseTotals


class Remedy(NamedTuple):
    advice: str = ""
    gain_ns: float = 0
    """What following the advice should save in each gap, if that can be told."""


class Claim(NamedTuple):
    kind: str
    worker: str | None
    ns_per_gap: float
    title: str
    advice: str
    remedy: Remedy = Remedy()


@dataclass
class Evidence:
    graph: Graph
    measurements: Measurements
    name: str
    phase: PhaseTime
    gaps: Gaps
    costs: NodeCosts

    @property
    def totals(self) -> PhaseTotals:
        return self.measurements.phases[self.name]

    @property
    def stages(self) -> Sequence[StagePlacement]:
        return self.measurements.placed.stages if self.measurements.placed else ()

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(stage.worker for stage in self.stages))

    def nodes(self, stage: StagePlacement) -> list[Node]:
        return [self.graph.nodes[id] for batch in stage.batches for id in batch]

    def on_path(self, worker: str, *kinds: str) -> float:
        own = (part for part in self.gaps.parts if part.worker == worker and part.kind in kinds)
        return max(0, sum(part.ns_per_gap for part in own))

    def sent_bytes(self, worker: str | None) -> float:
        sent_bytes = sum(each.sent_bytes for each in self.phase.workers if each.worker == worker)
        return sent_bytes / self.phase.steps

    @cached_property
    def work(self) -> tuple[Counter[str], Counter[str]]:
        """Each worker's bytes, and its operations. Without a graph, its weights stand for both."""
        moved, computed = Counter[str](), Counter[str]()
        for stage in self.stages:
            is_cpu = stage.device == "cpu"
            on_device = (x for x in self.nodes(stage) if is_cpu or x.domain != ExecDomain.CPU_HOST)
            costs = [self.costs(self.name, node.id) for node in on_device]
            total_bytes, flops = sum(x.total_bytes for x in costs), sum(x.flops for x in costs)
            moved[stage.worker] += total_bytes or stage.weight_bytes
            computed[stage.worker] += flops if total_bytes else stage.weight_bytes
        return moved, computed

    @cached_property
    def knows_work(self) -> bool:
        """Only its author knows what a custom kernel computes."""
        nodes = (node for stage in self.stages for node in self.nodes(stage))
        return all(x.op is not OpType.CUSTOM or self.costs(self.name, x.id).flops for x in nodes)

    def alone_on(self, worker: str, step_ns: float) -> Remedy | None:
        """Moving everything to one worker, on which a step would take so long."""
        if (gain_ns := self.gaps.mean_ns - step_ns) <= 0:
            return None
        layers = [layer for stage in self.stages for layer in stage.layers or ()]
        how = "--workers 1"
        if layers and self.name != "graph":
            how += f", or {pins({worker: (min(layers), max(layers))})} for a service"
        return Remedy(f"If it all fits on {worker}, run it there alone: {how}.", gain_ns)


def pins(layers: dict[str, tuple[int, int]]) -> str:
    each = (f'"{worker}" = [{first}, {last}]' for worker, (first, last) in layers.items())
    return f"pins = {{ {', '.join(each)} }}"
