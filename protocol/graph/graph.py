"""The compute graph: a table of typed buffers, and the nodes that read and write them."""

import base64
import hashlib
import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from lahar.protocol.errors import GraphError, explain
from lahar.protocol.graph import analysis, document, ordering
from lahar.protocol.graph.arrays import real_array
from lahar.protocol.graph.buffers import Axis, Buffer, BufferKind, Extents
from lahar.protocol.graph.cache_signatures import compressed_width
from lahar.protocol.graph.custom import check_custom
from lahar.protocol.graph.document import MAX_NODES, GraphDocument
from lahar.protocol.graph.dot import dot_text
from lahar.protocol.graph.findings import GraphAnalysis
from lahar.protocol.graph.nodes import (
    MAX_CUSTOM_BINDINGS,
    MAX_SPIRV_BYTES,
    Edge,
    ExecDomain,
    HardwareInfo,
    Node,
    OpCost,
    OpType,
    Param,
)
from lahar.protocol.graph.signatures import SIGNATURES, infer_cost, infer_result
from lahar.protocol.graph.sizes import Size
from lahar.protocol.graph.state_checks import check_state
from lahar.protocol.graph.tensor_types import NUMPY_TYPES, TensorType
from lahar.protocol.graph.validation import check_runnable
from lahar.protocol.paths import expanded
from lahar.protocol.values import Frozen

_Value = TypeVar("_Value", bound=Frozen)


class Graph:
    """A compute graph, to analyse, save or run.

    `apply` is the short way to write one. It infers shapes, dependencies and costs:

        graph = Graph("layer")
        x = graph.input("x", ("tokens", 64))
        y = graph.apply("matmul", x, graph.weight("w", matrix), name="y")
        graph.output(y)

    `add_node` and the `set_*` methods are the long way. They take the node ids that `add_node`
    and `node_id` return.
    """

    def __init__(self, name: str = "graph") -> None:
        self._header = _build(GraphDocument, "graph", name=name)
        self._nodes: list[Node] = []
        self._buffers: dict[str, Buffer] = {}
        self._inline_weights: dict[str, bytes] = {}

    @property
    def name(self) -> str:
        return self._header.name

    @property
    def assumed_decode_seq_len(self) -> int:
        return self._header.assumed_decode_seq_len

    @property
    def hardware(self) -> HardwareInfo:
        return self._header.hardware

    @property
    def nodes(self) -> Sequence[Node]:
        return self._nodes

    @property
    def buffers(self) -> Mapping[str, Buffer]:
        return MappingProxyType(self._buffers)

    @property
    def inline_weights(self) -> Mapping[str, bytes]:
        return MappingProxyType(self._inline_weights)

    @property
    def assumed_sizes(self) -> Mapping[str, int]:
        """The size of each named dimension at which the graph is analysed and placed."""
        return self._header.assumed_sizes or {}

    def node_count(self) -> int:
        return len(self._nodes)

    def node_id(self, name: str) -> int:
        """The id of the first node with this name."""
        for node in self._nodes:
            if node.name == name:
                return node.id
        raise GraphError(f"the graph has no node named {name!r}")

    # Buffers

    def add_buffer(
        self,
        name: str,
        kind: BufferKind | str,
        shape: Sequence[Size],
        type: TensorType | str = TensorType.F32,
        sha256: str | None = None,
        *,
        window: int | None = None,
    ) -> Buffer:
        if name in self._buffers:
            raise GraphError(f"the graph already has a buffer named {name!r}")
        fields = {"kind": kind, "shape": shape, "type": type, "sha256": sha256, "window": window}
        buffer = self._buffers[name] = _build(Buffer, f"buffer {name!r}", name=name, **fields)
        if new := buffer.dimensions - self.assumed_sizes.keys():
            self.set_assumed_sizes(dict.fromkeys(sorted(new), 1))
        return buffer

    def input(
        self, name: str, shape: Sequence[Size], type: TensorType | str = TensorType.F32
    ) -> Buffer:
        """A buffer that each step supplies. Any dimension may be a name, and the first "tokens"."""
        return self.add_buffer(name, BufferKind.INPUT, shape, type)

    def weight(self, name: str, values: ArrayLike, *, as_i32: bool = False) -> Buffer:
        """A constant that the graph holds and saves: as f16 if `values` is, otherwise as f32."""
        array = real_array(values, f"weight {name!r}")
        type = TensorType.F16 if array.dtype == np.float16 else TensorType.F32
        type = TensorType.I32 if as_i32 else type
        data = array.astype(NUMPY_TYPES[type], copy=False).tobytes()
        buffer = self.stored_weight(name, array.shape, type, hashlib.sha256(data).hexdigest())
        self._inline_weights[name] = data
        return buffer

    def stored_weight(
        self, name: str, shape: Sequence[int], type: TensorType | str, sha256: str
    ) -> Buffer:
        """A constant whose bytes are supplied when the graph is loaded."""
        return self.add_buffer(name, BufferKind.WEIGHT, shape, type, sha256)

    def state(self, name: str, width: int, *, window: int | None = None) -> Buffer:
        """A KV cache: one f16 row for each token of a sequence, kept from step to step.

        With a `window`, only so many of the last tokens are kept.
        """
        return self.add_buffer(name, BufferKind.STATE, ("slots", width), "f16", window=window)

    def compressed_state(
        self, name: str, width: int, head_dim: int, bits: int = 4, *, window: int | None = None
    ) -> Buffer:
        """A KV cache for the `tq_*` ops: `bits` for each of `width` elements, and a norm a head."""
        try:
            words = compressed_width(width, head_dim, bits)
        except GraphError as error:
            raise GraphError(f"buffer {name!r}: {error}") from None
        return self.add_buffer(name, BufferKind.STATE, ("slots", words), "i32", window=window)

    def recurrent_state(self, name: str, width: int) -> Buffer:
        """One f32 row for each sequence. It starts as zeros, and one node updates it each token."""
        return self.add_buffer(name, BufferKind.STATE, ("sequences", width))

    def output(self, buffer: Buffer | str) -> Buffer:
        """Makes an op's result one of the graph's outputs."""
        found = self._buffer(buffer)
        if found.kind not in (BufferKind.ACTIVATION, BufferKind.OUTPUT):
            raise GraphError(f"the {found.kind} {found} cannot be an output; copy it first")
        self._buffers[found.name] = found.model_copy(update={"kind": BufferKind.OUTPUT})
        return self._buffers[found.name]

    # Nodes

    def apply(
        self,
        op: OpType | str,
        *operands: Buffer | str,
        name: str | None = None,
        layer: int | None = None,
        domain: ExecDomain | str = ExecDomain.GPU_COMPUTE,
        **params: Param,
    ) -> Buffer:
        """Adds a node and returns its result. Both are called `name`."""
        inputs = [self._buffer(operand) for operand in operands]
        node = self._new_node(
            op=op,
            name=name or f"{op}_{len(self._nodes)}",
            inputs=[buffer.name for buffer in inputs],
            params=params,
            layer_index=layer,
            domain=domain,
        )
        if node.op is OpType.CUSTOM:
            raise GraphError(f"{node}: add it with Graph.custom")
        type, shape = infer_result(node, inputs)
        updates = SIGNATURES[node.op].updates
        if updates is None:
            result = self.add_buffer(node.name, BufferKind.ACTIVATION, shape, type)
        else:
            result = inputs[updates]
        self._nodes.append(node.model_copy(update={"outputs": (result.name,)}))
        return result

    def custom(
        self,
        spirv: bytes,
        *operands: Buffer | str,
        shape: Sequence[Size],
        workgroups: Sequence[int | Axis],
        type: TensorType | str = TensorType.F32,
        bindings: Sequence[int] | None = None,
        push: Sequence[float] = (),
        constants: Mapping[int, float] | None = None,
        entry_point: str = "main",
        name: str | None = None,
        layer: int | None = None,
    ) -> Buffer:
        """Adds a node that runs a compute shader, and returns its result, of `shape` and `type`.

        The operands and then the result take `bindings`, by default 0, 1, 2 and so on. `push` has
        each scalar of the push constants, and `constants` the specialization constants by id.
        """
        inputs = [self._buffer(operand) for operand in operands]
        name = name or f"custom_{len(self._nodes)}"
        if not isinstance(spirv, bytes | bytearray) or len(spirv) > MAX_SPIRV_BYTES:
            raise GraphError(f"node {name!r}: spirv is the bytes of a module, at most 1 MiB")
        if len(inputs) >= MAX_CUSTOM_BINDINGS:
            raise GraphError(f"node {name!r} can have at most {MAX_CUSTOM_BINDINGS - 1} operands")
        if not (isinstance(workgroups, tuple | list) and 1 <= len(workgroups) <= 3):
            raise GraphError(f"node {name!r}: workgroups is a tuple of one to three counts")
        kernel = {
            "spirv": base64.b64encode(spirv).decode(),
            "entry_point": entry_point,
            "workgroups": (*workgroups, 1, 1)[:3],
            "bindings": range(len(inputs) + 1) if bindings is None else bindings,
            "push": push,
            "constants": constants or {},
        }
        names = {"inputs": [buffer.name for buffer in inputs], "outputs": [name]}
        node = self._new_node(op="custom", name=name, kernel=kernel, layer_index=layer, **names)
        result = _build(
            Buffer, f"buffer {name!r}", name=name, kind="activation", shape=shape, type=type
        )
        threads = math.prod(check_custom(node, inputs, result).workgroup)
        node = _changed(node, str(node), threads_per_workgroup=threads)
        self.add_buffer(name, result.kind, shape, type)
        self._nodes.append(node)
        return result

    def add_node(self, op: OpType | str, name: str, **params: Param) -> int:
        """Adds a node with no buffers yet, and returns its id."""
        self._nodes.append(self._new_node(op=op, name=name, params=params))
        return self._nodes[-1].id

    def set_inputs(self, node: int, buffers: Iterable[Buffer | str]) -> None:
        if isinstance(buffers, Buffer | str):
            raise GraphError("set_inputs takes a list of buffers, even of one")
        self._update(node, inputs=[self._buffer(buffer).name for buffer in buffers])

    def set_output(self, node: int, buffer: Buffer | str) -> None:
        self._update(node, outputs=[self._buffer(buffer).name])

    def set_workgroups(self, node: int, x: int, y: int = 1, z: int = 1) -> None:
        self._update(node, workgroups=(x, y, z))

    def set_layer_index(self, node: int, layer: int | None) -> None:
        self._update(node, layer_index=layer)

    def set_exec_domain(self, node: int, domain: ExecDomain | str) -> None:
        self._update(node, domain=domain)

    def set_threads_per_workgroup(self, node: int, threads: int) -> None:
        self._update(node, threads_per_workgroup=threads)

    def set_cost_estimate(
        self,
        node: int,
        read_bytes: int = 0,
        write_bytes: int = 0,
        weight_bytes: int = 0,
        flops: int = 0,
    ) -> None:
        """Replaces the cost that analysis would infer from the node's buffers."""
        moved = {"read_bytes": read_bytes, "write_bytes": write_bytes, "weight_bytes": weight_bytes}
        self._update(node, cost={**moved, "flops": flops})

    def set_host_sync(self, node: int, required: bool = True) -> None:
        """Makes the host wait for this node to finish before it submits any later one."""
        self._update(node, requires_host_sync=required)

    def set_note(self, node: int, note: str | None) -> None:
        self._update(node, note=note)

    def add_dependency(self, node: int, depends_on: int) -> None:
        """Makes `node` run after `depends_on`, whether or not it reads its result."""
        found, dependency = self._node(node), self._node(depends_on).id
        if dependency not in found.depends_on:
            declared = (*found.depends_on, dependency)
            self._nodes[node] = found.model_copy(update={"depends_on": declared})

    def set_assumed_decode_seq_len(self, tokens: int) -> None:
        """Sets the KV depth at which analysis prices attention."""
        self._header = _changed(self._header, "graph", assumed_decode_seq_len=tokens)

    def set_assumed_sizes(self, sizes: Mapping[str, int]) -> None:
        self._header = _changed(
            self._header, "graph", assumed_sizes={**self.assumed_sizes, **sizes}
        )

    def set_hardware_context(self, hardware: HardwareInfo) -> None:
        self._header = _changed(self._header, "graph", hardware=hardware)

    # Questions

    def dependencies(self) -> list[list[int]]:
        """For each node, the ids that it waits for: declared ones first, then inferred ones."""
        return ordering.dependencies(self._nodes, self._buffers)

    def edges(self) -> list[Edge]:
        return ordering.edges(self.dependencies())

    def topological_order(self) -> list[int]:
        """Node ids in the order they run. Raises `GraphError` naming a cycle, if there is one."""
        return ordering.topological_order(self._nodes, self.dependencies())

    def cost(self, node: int, extents: Extents | None = None) -> OpCost:
        """The node's declared cost, or its inferred cost, or zero.

        `extents` sizes the symbolic dimensions. The default is a step that decodes one token.
        """
        found = self._node(node)
        if found.cost is not None:
            return found.cost
        if not found.outputs:
            return OpCost()
        operands = [self._buffers[name] for name in found.inputs]
        try:
            if not (found.op is OpType.CUSTOM and operands):
                infer_result(found, operands)
        except GraphError:
            return OpCost()
        result = self._buffers[found.outputs[0]]
        extents = self._sized(extents) if extents else self._one_token()
        cost = infer_cost(found, operands, result, extents)
        # An assumed size may be too small for some window.
        return cost if min(cost.write_bytes, cost.read_bytes, cost.flops) >= 0 else OpCost()

    def workgroups(self, node: int) -> tuple[int, int, int]:
        """The node's declared workgroups, or enough for one thread per element of a token."""
        found = self._node(node)
        if found.kernel and found.workgroups is None:
            return found.kernel.sized(self._one_token())
        if found.workgroups is not None or not (found.inputs and found.outputs):
            return found.workgroups or (1, 1, 1)
        in_place = found.outputs[0] in found.inputs
        covered = self._buffers[found.inputs[0] if in_place else found.outputs[0]]
        elements = math.prod(covered.sized(self._one_token()))
        return (math.ceil(max(1, elements) / found.threads_per_workgroup), 1, 1)

    def validate(self) -> None:
        """Raises `GraphError` unless workers can run this graph."""
        self.topological_order()
        check_runnable(self._nodes, self._buffers)
        check_state(self._nodes, self._buffers)

    # Static analysis

    def analyze(self) -> GraphAnalysis:
        """Finds the critical path, the hotspots and each node's likely bottleneck."""
        return analysis.analyze(self)

    def write_json_report(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(self.analyze().to_json(), encoding="utf-8")

    def write_dot(self, path: str | PathLike[str]) -> None:
        """Writes the graph for Graphviz, with its layers and its critical path marked."""
        Path(path).write_text(dot_text(self.analyze()), encoding="utf-8")

    # Storage

    def copy(self) -> Self:
        """A graph that can be changed without changing this one."""
        return self.from_document(self.to_document(), self._inline_weights)

    def at_assumed_sizes(self) -> Self:
        """With numbers in place of the named dimensions of its buffers, each at least 1."""
        if not (sizes := self.assumed_sizes):
            return self
        buffers = tuple(buffer.at(sizes, least=1) for buffer in self._buffers.values())
        return self.from_document(self.to_document().model_copy(update={"buffers": buffers}))

    @classmethod
    def from_onnx(
        cls, path: str | PathLike[str], *, sizes: Mapping[str, int] | None = None
    ) -> "Graph":
        """Imports an ONNX file, with its weights. `sizes` fixes some of its named dimensions."""
        # The importer is built on this class, and onnx is slow to import.
        importer = importlib.import_module("lahar.models.onnx")
        return cast(Graph, importer.import_graph(expanded(Path(path)), sizes or {}))

    def save(self, path: str | PathLike[str]) -> None:
        document.write_file(Path(path), self.to_document(), self._inline_weights)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return cls.from_document(*document.read_file(Path(path)))

    def to_document(self) -> GraphDocument:
        """The graph as plain data, without its inline weights."""
        parts = {"buffers": tuple(self._buffers.values()), "nodes": tuple(self._nodes)}
        return self._header.model_copy(update=parts)

    @classmethod
    def from_document(
        cls, source: GraphDocument, inline_weights: Mapping[str, bytes] | None = None
    ) -> Self:
        graph = cls(source.name)
        graph._header = source.model_copy(update={"buffers": (), "nodes": ()})
        graph._nodes = list(source.nodes)
        graph._buffers = {buffer.name: buffer for buffer in source.buffers}
        graph._inline_weights = dict(inline_weights or {})
        named = {name for buffer in source.buffers for name in buffer.dimensions}
        if new := named - graph.assumed_sizes.keys():
            graph.set_assumed_sizes(dict.fromkeys(sorted(new), 1))
        return graph

    def _one_token(self) -> Extents:
        return self._sized(
            {"tokens": 1, "sampled": 1, "slots": max(1, self.assumed_decode_seq_len)}
        )

    def _sized(self, extents: Extents) -> Extents:
        if not (assumed := self.assumed_sizes):
            return extents
        return {**assumed, **extents}

    def _new_node(self, **fields: Any) -> Node:
        if len(self._nodes) >= MAX_NODES:
            raise GraphError(f"a graph has at most {MAX_NODES:,} nodes")
        return _build(Node, f"node {fields['name']!r}", id=len(self._nodes), **fields)

    def _node(self, node: int) -> Node:
        if not (isinstance(node, int | np.integer) and 0 <= node < len(self._nodes)):
            raise GraphError(f"the graph has no node with id {node}; see add_node and node_id")
        return self._nodes[node]

    def _buffer(self, buffer: Buffer | str) -> Buffer:
        name = buffer.name if isinstance(buffer, Buffer) else buffer
        if not isinstance(name, str):
            raise GraphError(f"expected a buffer or its name, not {type(name).__name__}")
        if name not in self._buffers:
            raise GraphError(f"the graph has no buffer named {name!r}")
        return self._buffers[name]

    def _update(self, node: int, **fields: Any) -> None:
        found = self._node(node)
        self._nodes[node] = _changed(found, str(found), **fields)


def _build(kind: type[_Value], subject: str, /, **fields: Any) -> _Value:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise GraphError(f"{subject}: {explain(error)}") from None


def _changed(value: _Value, subject: str, /, **fields: Any) -> _Value:
    return _build(type(value), subject, **(vars(value) | fields))
