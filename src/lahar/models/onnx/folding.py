"""Works out, at import, the nodes that read only constants and shapes."""

import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from lahar.models.onnx.calls import Call, as_sizes
from lahar.models.tensors import Tensor, Value
from lahar.protocol.graph.sizes import Formula, Size, product
from lahar.protocol.values import Array

# A result may be this much larger than its inputs. Larger ones are left to the workers.
_MOST_GROWTH = 2**20
# Their results cost no more than their inputs, but for broadcasting.
_ON_EACH = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Cos", "Div", "Equal", "Exp", "Floor"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul"),
    *("Neg", "Not", "Or", "Pow", "Reciprocal", "Sin", "Sqrt", "Sub", "Where"),
}
# By how many of their first inputs they move.
_MOVING = dict.fromkeys(
    ["Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Transpose", "Flatten", "Split"], 1
)
_MOVING |= {"Concat": 2**31}
_ARITHMETIC: Mapping[str, Any] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a * -1 // b * -1 if a.is_negative else a // b,
    "Min": Formula.at_most,
    "Max": lambda a, b: a + b - a.at_most(b),
    "Mod": lambda a, b: a - a // b * b,
}
_INTEGER_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32)


def folded(node: onnx.NodeProto, call: Call) -> list[Value] | None:
    arrays = [value for value in call.given if not isinstance(value, Tensor)]
    if len(arrays) < len(call.given) or _grows(call, arrays):
        return None
    if any(array.dtype == object for array in arrays):
        return _on_sizes(node, call, arrays)
    if call.op in _ON_EACH or call.op in _MOVING or call.op == "ReduceProd":
        return [*_evaluated(node, call, arrays)]
    return None


def _grows(call: Call, arrays: Sequence[Array]) -> bool:
    given = sum({id(array): array.size for array in arrays}.values())
    if call.op == "Gather":
        made = arrays[0].size // max(1, arrays[0].shape[call.axis(0)]) * arrays[1].size
    elif call.op in _ON_EACH:
        made = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    else:
        made = sum(array.size for array in arrays)
    return made > max(given, _MOST_GROWTH)


def _evaluated(node: onnx.NodeProto, call: Call, arrays: Sequence[Array]) -> list[Array]:
    inputs = dict(zip(filter(None, node.input), arrays, strict=True))
    untyped = helper.make_empty_tensor_value_info
    graph = helper.make_graph([node], "", [*map(untyped, inputs)], [*map(untyped, node.output)])
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={node.domain: call.opset}).run(None, inputs)
    return [*map(np.asarray, results)]


def _on_sizes(node: onnx.NodeProto, call: Call, arrays: Sequence[Array]) -> list[Value] | None:
    if moved := _MOVING.get(call.op):
        return _moved(node, call, arrays[:moved], arrays[moved:])
    if any(array.dtype.kind == "f" for array in arrays):
        return None
    if call.op == "Cast" and call.get("to") in _INTEGER_TYPES:
        return [arrays[0]]
    if call.op == "Where" and arrays[0].dtype != object:
        return [as_sizes(np.where(arrays[0], *(array.astype(object) for array in arrays[1:])))]
    if call.op == "ReduceProd" and arrays[0].ndim == 1:
        return [as_sizes(product(arrays[0].tolist())).reshape([1] * call.get("keepdims", 1))]
    op, operands = ("Sub", [np.array(0), *arrays]) if call.op == "Neg" else (call.op, arrays)
    with suppress(_Unknown):
        if op in (*_ARITHMETIC, "Equal"):
            each = np.frompyfunc(partial(_combined, op), 2, 1)
            found = as_sizes(reduce(each, (array.astype(object) for array in operands)))
            return [found.astype(bool) if op == "Equal" else found]
    return None


class _Unknown(Exception):
    """Only a step can tell."""


def _combined(op: str, a: Size, b: Size) -> Size:
    if op != "Equal":
        return Formula.of(_ARITHMETIC[op](Formula.of(a), Formula.of(b))).size
    # Exporters compare sizes with -1, and a dimension is positive.
    signs_differ = Formula.of(a).is_negative != Formula.of(b).is_negative
    is_negative = signs_differ and any(isinstance(size, int) and size < 0 for size in (a, b))
    if a != b and (isinstance(a, str) or isinstance(b, str)) and not is_negative:
        raise _Unknown
    return int(a == b)


def _moved(
    node: onnx.NodeProto, call: Call, data: Sequence[Array], others: Sequence[Array]
) -> list[Value] | None:
    """Moves the places of the sizes, and then looks the sizes up."""
    if any(array.dtype == object for array in others) or len(set(node.input)) < len(node.input):
        return [as_sizes(np.concatenate(data, call.axis(0)))] if call.op == "Concat" else None
    sizes = np.concatenate([array.astype(object).reshape(-1) for array in data])
    starts = np.cumsum([0, *(array.size for array in data)])
    places = [at + np.arange(x.size).reshape(x.shape) for at, x in zip(starts, data, strict=False)]
    return [as_sizes(sizes[each]) for each in _evaluated(node, call, [*places, *others])]
