"""Compute graphs: how they are written, checked, stored and analysed."""

from lahar.protocol.graph.buffers import Axis, Buffer, BufferKind, Extents, TensorType
from lahar.protocol.graph.graph import Graph
from lahar.protocol.graph.nodes import Edge, ExecDomain, HardwareInfo, Node, OpCost, OpType

__all__ = [
    "Axis",
    "Buffer",
    "BufferKind",
    "Edge",
    "ExecDomain",
    "Extents",
    "Graph",
    "HardwareInfo",
    "Node",
    "OpCost",
    "OpType",
    "TensorType",
]
