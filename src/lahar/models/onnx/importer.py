"""Walks an ONNX graph, folding what is constant and converting the rest to general ops."""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from lahar.models.layering import assign_layers
from lahar.models.onnx.arithmetic import ARITHMETIC, FLOAT_TYPES, WHOLE_TYPES
from lahar.models.onnx.calls import Call
from lahar.models.onnx.folding import folded
from lahar.models.onnx.layers import LAYERS
from lahar.models.onnx.merging import merged
from lahar.models.onnx.movement import MOVEMENT
from lahar.models.onnx.reading import array_of, needed_nodes, opset_of, read_model
from lahar.models.tensors import Tensor, Value, Writer
from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph, OpType
from lahar.protocol.graph.buffers import AXES
from lahar.protocol.graph.signatures import params_of
from lahar.protocol.graph.sizes import Size, product

_CONVERTERS = {**ARITHMETIC, **MOVEMENT, **LAYERS}
CLAIMED_OPS = frozenset(_CONVERTERS)

# On shapes and constants only.
_FOLDED_OPS = {"Mod"}
# Until inputs tell. The first axis is taken for a batch of one.
_ASSUMED_SIZE, _ASSUMED_SIDE = 128, 224
_MAX_FOLDED_BYTES = 2**33
_MAX_AXES = 4096
# Converters write these for any open axis, and do not mean that two such axes are equal.
_UNNAMED = ("", "?", "-1", "None")


def import_graph(path: Path, sizes: Mapping[str, int]) -> Graph:
    model = read_model(path)
    try:
        return _Importer(path, model, sizes).run()
    except GraphError as error:
        raise GraphError(f"cannot import {path}: {error}") from None


class _Importer:
    def __init__(self, path: Path, model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
        self._path, self._source, self._opset = path, model.graph, opset_of(model)
        self._sizes = sizes
        self._graph = Graph(path.stem[:256] or "model")
        self._writer = Writer(self._graph)
        self._writer.reserved = {output.name for output in model.graph.output}
        self._known: dict[str, Value] = {}
        self._folded_bytes = 0

    def run(self) -> Graph:
        nodes = needed_nodes(self._source)
        _refuse_unsupported(nodes)
        readers = defaultdict(list)
        for node in nodes:
            for name in node.input:
                readers[name].append(node)
        for tensor in self._source.initializer:
            if tensor.name in readers or tensor.name in self._writer.reserved:
                self._known[tensor.name] = array_of(tensor, self._path)
        stored = {tensor.name for tensor in self._source.initializer}
        self._add_inputs([each for each in self._source.input if each.name not in stored])
        for node in nodes:
            if not any(name in self._known for name in node.output):
                own = readers[node.output[0]] if node.output[0] not in self._writer.reserved else []
                self._convert(node, own[0] if len(own) == 1 else None)
        for name in dict.fromkeys(output.name for output in self._source.output):
            source = self._writer.buffer(self._value(name))
            self._graph.output(self._graph.apply("reshape", source, name=name, shape=source.shape))
        self._graph.set_assumed_sizes(_set_by_weights(self._graph))
        assign_layers(self._graph)
        return self._graph

    def _add_inputs(self, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        if sum(len(each.type.tensor_type.shape.dim) for each in inputs) > _MAX_AXES:
            raise GraphError(f"its inputs have more than {_MAX_AXES:,} axes in all")
        names: dict[str, str] = {}
        for each in inputs:
            kind = each.type.tensor_type
            if kind.elem_type not in (*FLOAT_TYPES, *WHOLE_TYPES) or not kind.HasField("shape"):
                raise GraphError(
                    f"input {each.name!r} must be a tensor of known rank, "
                    "which holds floats, int32, int64 or bool"
                )
            shape: list[Size] = []
            for axis, dim in enumerate(kind.shape.dim):
                given = f"{each.name}_{axis}" if dim.dim_param in _UNNAMED else dim.dim_param
                name = names.setdefault(given, _identifier(given, names.values()))
                fixed = max(0, dim.dim_value) or self._sizes.get(given, self._sizes.get(name))
                shape.append(name if fixed is None else fixed)
            new = [(at, n) for at, n in enumerate(shape) if n not in self._graph.assumed_sizes]
            type = "f32" if kind.elem_type in FLOAT_TYPES else "i32"
            buffer = self._graph.input(each.name, shape or [1], type)
            usual = _ASSUMED_SIDE if len(shape) == 4 else _ASSUMED_SIZE
            if assumed := {n: usual if at else 1 for at, n in new if isinstance(n, str)}:
                self._graph.set_assumed_sizes(assumed)
            self._known[each.name] = Tensor(buffer, tuple(shape))
        if unknown := self._sizes.keys() - {*names, *names.values()}:
            listed = ", ".join(self._graph.assumed_sizes)[:200] or "none"
            raise GraphError(
                f"no input has a dimension named {min(unknown)!r}; those left open are: {listed}"
            )

    def _convert(self, node: onnx.NodeProto, reader: onnx.NodeProto | None) -> None:
        self._writer.prefix, outputs = node.name or node.output[0], node.output
        try:
            inputs = [self._value(name) if name else None for name in node.input]
            attributes = {each.name: self._attribute(each) for each in node.attribute}
            call = Call(self._writer, node.op_type, self._opset, inputs, attributes, len(outputs))
            if reader and (both := merged(call, reader, self._known)):
                call, outputs = both, reader.output
            results = self._folded(node, call) or self._converted(call)
        except (
            GraphError,
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            RuntimeError,
        ) as error:
            reason = error if isinstance(error, GraphError) else f"it is malformed ({error})"
            raise GraphError(
                f"{node.op_type} {self._writer.prefix[:100]!r}: {str(reason)[:500]}"
            ) from None
        self._known.update(zip(outputs, results, strict=False))

    def _folded(self, node: onnx.NodeProto, call: Call) -> list[Value] | None:
        results = folded(node, call)
        self._folded_bytes += sum(x.nbytes for x in results or () if not isinstance(x, Tensor))
        if self._folded_bytes > _MAX_FOLDED_BYTES:
            raise GraphError("the constants that it works out pass the limit of 8 GiB")
        return results

    def _converted(self, call: Call) -> list[Value]:
        if call.op not in _CONVERTERS:
            raise GraphError("it is supported only on constants and shapes")
        return results if isinstance(results := _CONVERTERS[call.op](call), list) else [results]

    def _value(self, name: str) -> Value:
        if name not in self._known:
            raise GraphError(
                f"nothing gives {name[:100]!r}, or it is a further output that is not supported"
            )
        return self._known[name]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return array_of(value, self._path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _set_by_weights(graph: Graph) -> dict[str, int]:
    """Exporters leave open some axes that can have only one size, such as a picture's channels."""
    found = {}
    for node in (node for node in graph.nodes if node.op in (OpType.CONV, OpType.BATCHED_MATMUL)):
        (x, weight, *_), params = (graph.buffers[n].shape for n in node.inputs), params_of(node)
        if node.op is OpType.CONV:
            name, size = x[1], product([weight[1], params["groups"]])
        else:
            name, size = x[-1], weight[-1 if params["transposed"] else -2]
        if name in graph.assumed_sizes and isinstance(size, int):
            found[str(name)] = size
    return found


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto]) -> None:
    ops = (n.op_type if n.domain in ("", "ai.onnx") else f"{n.domain}.{n.op_type}" for n in nodes)
    if missing := Counter(op for op in ops if op not in CLAIMED_OPS and op not in _FOLDED_OPS):
        listed = ", ".join(f"{op[:60]} ({count})" for op, count in sorted(missing.items())[:200])
        raise GraphError(f"these ops are not supported: {listed}")


def _identifier(name: str, taken: Collection[str]) -> str:
    """Files name their dimensions freely, and formulas cannot."""
    plain = re.sub(r"\W+", "_", name, flags=re.ASCII)[:40]
    is_free = plain.isidentifier() and not keyword.iskeyword(plain) and plain not in AXES
    found = plain if is_free else f"_{plain}"
    while found in taken:
        found += f"_{len(taken)}"
    return found
