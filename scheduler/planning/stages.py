"""Stages, and what crosses the cuts between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lahar.protocol.graph import Buffer, BufferKind, Graph, Node, OpType
from lahar.protocol.measures import LinkSpeed
from lahar.protocol.messages import Register, Route
from lahar.protocol.timing import StagePlacement
from lahar.scheduler.planning.batches import Nodes
from lahar.scheduler.planning.costs import speeds_of, work_of
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.offloading import Offloading

Part: TypeAlias = tuple[Register, Sequence[Nodes], int]
"""A stage's worker, batches and memory."""

# On a faster link, or for a shorter transfer, converting to 16 bits costs about what it saves.
_FASTEST_NARROWED_GBPS, _SHORTEST_NARROWED_NS = 0.4, 500_000
# Of a stage's time for a token.
_LIMITING_SHARE = 0.25


@dataclass(frozen=True)
class StagePlan:
    index: int
    worker: Register
    batches: Sequence[Nodes]
    memory_bytes: int
    weights: Sequence[Buffer]
    reads: frozenset[str]
    writes: frozenset[str]
    sources: tuple[int, ...]
    routes: tuple[Route, ...]
    offloading: Offloading | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for batch in self.batches for node in batch]

    @property
    def layers(self) -> tuple[int, int] | None:
        found = [layer for batch in self.batches if (layer := batch[0].layer_index) is not None]
        return (min(found), max(found)) if found else None

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes({}) for weight in self.weights)

    def described(self) -> StagePlacement:
        return StagePlacement(
            stage=self.index,
            worker=self.worker.name,
            device=self.worker.device.name,
            hardware=self.worker.device.hardware,
            layers=self.layers,
            batches=tuple(tuple(node.id for node in batch) for batch in self.batches),
            weight_bytes=self.weight_bytes,
            offloaded=self.offloading.described() if self.offloading else None,
        )


def _is_the_limit(
    link: LinkSpeed, graph: Graph, buffers: Sequence[str], worker: Register, nodes: Sequence[Node]
) -> bool:
    """Whether a language model's prompts would spend much of their time on this link."""
    if link.gbps > _FASTEST_NARROWED_GBPS or all(n.op is not OpType.SAMPLE for n in graph.nodes):
        return False
    token_bytes = sum(graph.buffers[n].row_bytes for n in buffers if graph.buffers[n].axis)
    token_ns = work_of(graph, nodes, 2, 1).further_flops / (1000 * speeds_of(worker).tflops)
    return token_bytes / link.gbps > _LIMITING_SHARE * token_ns


def wire_stages(graph: Graph, parts: Sequence[Part], fleet: Fleet) -> list[StagePlan]:
    """`parts` are in topological order. Raises `NoLink` if a route has none."""
    nodes = [[node for batch in batches for node in batch] for _, batches, _ in parts]
    reads = [frozenset(name for node in own for name in node.inputs) for own in nodes]
    writes = [frozenset(node.outputs[0] for node in own) for own in nodes]
    stage_of = {node.id: index for index, own in enumerate(nodes) for node in own}
    waits_for: dict[int, set[int]] = defaultdict(set)
    for id, dependencies in enumerate(graph.dependencies()):
        waits_for[stage_of[id]].update(stage_of[earlier] for earlier in dependencies)
    for index, own in enumerate(nodes):
        waits_for[index].discard(index)
        if any(node.requires_host_sync for node in own):
            for later in range(index + 1, len(parts)):
                waits_for[later].add(index)

    def route(source: int, target: int) -> Route:
        buffers = tuple(sorted(writes[source] & reads[target]))
        address = fleet.address(parts[source][0].name, parts[target][0].name)
        link = fleet.link(parts[source][0].name, parts[target][0].name)
        is_limit = link and _is_the_limit(link, graph, buffers, parts[source][0], nodes[source])
        least = round(_SHORTEST_NARROWED_NS * link.gbps) if link and is_limit else None
        return Route(stage=target, address=address, buffers=buffers, narrow_from_bytes=least)

    return [
        StagePlan(
            index,
            worker,
            batches,
            memory_bytes,
            weights=[
                b
                for name in sorted(reads[index])
                if (b := graph.buffers[name]).kind is BufferKind.WEIGHT
            ],
            reads=reads[index],
            writes=writes[index],
            sources=tuple(sorted(waits_for[index])),
            routes=tuple(route(index, to) for to in range(len(parts)) if index in waits_for[to]),
        )
        for index, (worker, batches, memory_bytes) in enumerate(parts)
    ]
