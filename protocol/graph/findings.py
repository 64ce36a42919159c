"""What static analysis finds. The fields are the keys of a JSON report."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from lahar.protocol.graph.bottlenecks import BottleneckKind
from lahar.protocol.graph.nodes import Edge, ExecDomain, HardwareInfo, OpType
from lahar.protocol.graph.text import json_text

REPORT_FORMAT = "lahar-report"
REPORT_VERSION = 1


@dataclass(frozen=True, slots=True)
class OpCount:
    op: OpType
    count: int


@dataclass(frozen=True, slots=True)
class CriticalPathNode:
    id: int
    name: str
    op: OpType
    depth: int


@dataclass(frozen=True, slots=True)
class NodeAnalysis:
    """A node's place in the graph, its cost, and what probably limits it."""

    id: int
    name: str
    op: OpType
    dependency_count: int
    dependent_count: int
    depth: int
    is_root: bool
    is_leaf: bool
    is_on_critical_path: bool
    layer_index: int | None
    domain: ExecDomain
    workgroups: tuple[int, int, int]
    threads_per_workgroup: int
    total_workgroups: int
    read_bytes: int
    write_bytes: int
    weight_bytes: int
    total_bytes: int
    flops: int
    arithmetic_intensity: float
    estimated_bandwidth_time_us: float | None
    bandwidth_ceiling_pct: float | None
    bottleneck: BottleneckKind
    requires_host_sync: bool
    bottleneck_reason: str
    note: str | None


@dataclass(frozen=True, slots=True)
class Hotspot:
    """One of the nodes that move the most bytes."""

    id: int
    name: str
    op: OpType
    layer_index: int | None
    estimated_share_pct: float
    estimated_bandwidth_time_us: float | None
    total_bytes: int
    flops: int
    bottleneck: BottleneckKind
    bottleneck_reason: str


@dataclass(frozen=True, slots=True)
class GraphAnalysis:
    """What can be told about a graph without running it."""

    name: str
    node_count: int
    edge_count: int
    root_count: int
    leaf_count: int
    max_depth: int
    critical_path_node_count: int
    critical_path_edge_count: int
    max_parallel_width: int
    assumed_decode_seq_len: int
    hardware: HardwareInfo
    total_read_bytes: int
    total_write_bytes: int
    total_weight_bytes: int
    total_bytes: int
    total_flops: int
    depth_widths: tuple[int, ...]
    op_counts: tuple[OpCount, ...]
    critical_path: tuple[CriticalPathNode, ...]
    hotspots: tuple[Hotspot, ...]
    nodes: tuple[NodeAnalysis, ...]
    edges: tuple[Edge, ...]

    def to_dict(self) -> dict[str, Any]:
        """The JSON report, as plain data."""
        fields = TypeAdapter(GraphAnalysis).dump_python(self, mode="json")
        return {"format": REPORT_FORMAT, "version": REPORT_VERSION, **fields}

    def to_json(self) -> str:
        return json_text(self.to_dict())
