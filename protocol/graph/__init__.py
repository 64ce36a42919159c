"""Compute graphs: how they are written, checked, stored and analysed."""

from lahar.protocol.graph.bottlenecks import BottleneckKind
from lahar.protocol.graph.buffers import Axis, Buffer, BufferKind, Extents
from lahar.protocol.graph.dot import dot_text
from lahar.protocol.graph.findings import (
    CriticalPathNode,
    GraphAnalysis,
    Hotspot,
    NodeAnalysis,
    OpCount,
)
from lahar.protocol.graph.graph import Graph
from lahar.protocol.graph.nodes import Edge, ExecDomain, HardwareInfo, Node, OpCost, OpType
from lahar.protocol.graph.tensor_types import TensorType

__all__ = [
    "Axis",
    "BottleneckKind",
    "Buffer",
    "BufferKind",
    "CriticalPathNode",
    "Edge",
    "ExecDomain",
    "Extents",
    "Graph",
    "GraphAnalysis",
    "HardwareInfo",
    "Hotspot",
    "Node",
    "NodeAnalysis",
    "OpCost",
    "OpCount",
    "OpType",
    "TensorType",
    "dot_text",
]
