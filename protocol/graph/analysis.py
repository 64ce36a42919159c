"""Static analysis, in time linear in the nodes and edges."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from lahar.protocol.graph import bottlenecks, ordering
from lahar.protocol.graph.findings import (
    CriticalPathNode,
    GraphAnalysis,
    Hotspot,
    NodeAnalysis,
    OpCount,
)
from lahar.protocol.graph.nodes import HardwareInfo, Node, OpCost

MAX_HOTSPOTS = 12


class Analysable(Protocol):
    """As much of a `Graph` as analysis reads."""

    @property
    def name(self) -> str: ...
    @property
    def nodes(self) -> Sequence[Node]: ...
    @property
    def hardware(self) -> HardwareInfo: ...
    @property
    def assumed_decode_seq_len(self) -> int: ...
    def dependencies(self) -> list[list[int]]: ...
    def cost(self, node: int) -> OpCost: ...
    def workgroups(self, node: int) -> tuple[int, int, int]: ...


class _Structure:
    """Depths, fan-out and the longest chain of dependencies."""

    def __init__(self, graph: Analysable) -> None:
        self.waits_for = graph.dependencies()
        self.dependents = Counter(node for waits in self.waits_for for node in waits)
        self.depths = [0] * len(self.waits_for)
        order = ordering.topological_order(graph.nodes, self.waits_for)
        for node in order:
            self.depths[node] = max((self.depths[x] + 1 for x in self.waits_for[node]), default=0)
        self.critical_path = self._walk_back(order)
        self.critical = frozenset(self.critical_path)

    def _walk_back(self, candidates: Sequence[int]) -> list[int]:
        path = []
        while candidates:
            # `max` keeps the first of equals, which is the rule for ties.
            path.append(max(candidates, key=self.depths.__getitem__))
            candidates = self.waits_for[path[-1]]
        return path[::-1]


def analyze(
    graph: Analysable, node_hardware: Mapping[int, HardwareInfo] | None = None
) -> GraphAnalysis:
    """Judges each node on its entry in `node_hardware`, or else on the graph's hardware."""
    structure = _Structure(graph)
    placed = node_hardware or {}
    nodes = tuple(
        _analyze_node(graph, node, structure, placed.get(node.id, graph.hardware))
        for node in graph.nodes
    )
    path = [nodes[node_id] for node_id in structure.critical_path]
    widths = Counter(structure.depths)
    edges = tuple(ordering.edges(structure.waits_for))
    total_bytes = sum(node.total_bytes for node in nodes)
    return GraphAnalysis(
        name=graph.name,
        node_count=len(nodes),
        edge_count=len(edges),
        root_count=sum(node.is_root for node in nodes),
        leaf_count=sum(node.is_leaf for node in nodes),
        max_depth=max(widths, default=0),
        critical_path_node_count=len(path),
        critical_path_edge_count=max(0, len(path) - 1),
        max_parallel_width=max(widths.values(), default=0),
        assumed_decode_seq_len=graph.assumed_decode_seq_len,
        hardware=graph.hardware,
        total_read_bytes=sum(node.read_bytes for node in nodes),
        total_write_bytes=sum(node.write_bytes for node in nodes),
        total_weight_bytes=sum(node.weight_bytes for node in nodes),
        total_bytes=total_bytes,
        total_flops=sum(node.flops for node in nodes),
        depth_widths=tuple(widths[depth] for depth in range(len(widths))),
        op_counts=tuple(
            OpCount(op=op, count=count) for op, count in Counter(x.op for x in nodes).most_common()
        ),
        critical_path=tuple(
            CriticalPathNode(id=node.id, name=node.name, op=node.op, depth=node.depth)
            for node in path
        ),
        hotspots=tuple(
            _hotspot(node, total_bytes)
            for node in heapq.nlargest(MAX_HOTSPOTS, nodes, key=lambda node: node.total_bytes)
        ),
        nodes=nodes,
        edges=edges,
    )


def _analyze_node(
    graph: Analysable, node: Node, structure: _Structure, hardware: HardwareInfo
) -> NodeAnalysis:
    cost = graph.cost(node.id)
    workgroups = graph.workgroups(node.id)
    total_workgroups = math.prod(workgroups)
    ceiling_pct = bottlenecks.bandwidth_ceiling_pct(node, total_workgroups, hardware)
    bottleneck = bottlenecks.classify(node, cost, total_workgroups, ceiling_pct)
    return NodeAnalysis(
        id=node.id,
        name=node.name,
        op=node.op,
        dependency_count=len(structure.waits_for[node.id]),
        dependent_count=structure.dependents[node.id],
        depth=structure.depths[node.id],
        is_root=not structure.waits_for[node.id],
        is_leaf=not structure.dependents[node.id],
        is_on_critical_path=node.id in structure.critical,
        layer_index=node.layer_index,
        domain=node.domain,
        workgroups=workgroups,
        threads_per_workgroup=node.threads_per_workgroup,
        total_workgroups=total_workgroups,
        read_bytes=cost.read_bytes,
        write_bytes=cost.write_bytes,
        weight_bytes=cost.weight_bytes,
        total_bytes=cost.total_bytes,
        flops=cost.flops,
        arithmetic_intensity=bottlenecks.arithmetic_intensity(cost),
        estimated_bandwidth_time_us=bottlenecks.bandwidth_time_us(cost, hardware),
        bandwidth_ceiling_pct=ceiling_pct,
        bottleneck=bottleneck,
        requires_host_sync=node.requires_host_sync,
        bottleneck_reason=bottleneck.reason,
        note=node.note,
    )


def _hotspot(node: NodeAnalysis, graph_bytes: int) -> Hotspot:
    return Hotspot(
        id=node.id,
        name=node.name,
        op=node.op,
        layer_index=node.layer_index,
        estimated_share_pct=100 * node.total_bytes / graph_bytes if graph_bytes else 0.0,
        estimated_bandwidth_time_us=node.estimated_bandwidth_time_us,
        total_bytes=node.total_bytes,
        flops=node.flops,
        bottleneck=node.bottleneck,
        bottleneck_reason=node.bottleneck_reason,
    )
