"""The general ops that move data, or apply a function to each element, or reduce an axis.

Their sizes are push constants, so a step of another size compiles nothing new.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Node, OpType, TensorType
from lahar.protocol.graph.general_signatures import FUNCTIONS, REDUCTIONS
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, ceil_div, kernel, long_x
from lahar.worker.kernels.simple import bind, per_element

IDENTITY = len(FUNCTIONS)

_MAX_RANK = 7
# With fewer results than this, a team of threads shares each one.
_ENOUGH_RESULTS = 16_384

Numbers = Sequence[int]


def _strides(shape: Numbers, broadcast_to: Numbers | None = None) -> list[int]:
    own = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
    return [0] * (len(broadcast_to or shape) - len(shape)) + own


def _strided(
    node: Node,
    target: Target,
    bindings: Mapping[str, Operand],
    shape: Numbers,
    strides: Sequence[Numbers],
    starts: tuple[int, int] = (0, 0),
    **constants: int,
) -> Dispatch:
    """`strides` are a's, b's and c's. Neighbouring axes that all three cross alike become one."""
    axes: list[list[int]] = []
    for size, *steps in reversed([*zip(shape, *strides, strict=True)]):
        if axes and steps == [step * axes[-1][0] for step in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *steps])
    if len(axes) > _MAX_RANK:
        raise LaharError(f"{node} moves data along {len(axes)} axes, and the limit is {_MAX_RANK}")
    push = {"count": math.prod(shape), "a_start": starts[0] % 2**32, "c_start": starts[1]}
    for number, axis in enumerate([*axes, *[[1, 0, 0, 0]] * _MAX_RANK][:_MAX_RANK]):
        push |= {
            f"{name}{number}": n % 2**32 for name, n in zip(("size", *"abc"), axis, strict=True)
        }
    constants = {
        "FUNCTION": IDENTITY,
        "RANK": next(n for n in (1, 4, 7) if n >= len(axes)),
    } | constants
    return per_element(
        "strided", target, bindings, push, constants, params_of(node).get("function", node.op)
    )


def _copy(
    node: Node,
    target: Target,
    source: str,
    shape: Numbers,
    strides: Numbers,
    starts: tuple[int, int],
) -> Dispatch:
    """Into a part of the node's result."""
    bindings = target.operands({"a": source, "result": node.outputs[0]})
    into = _strides(target.sized(node.outputs[0]))
    return _strided(node, target, bindings, shape, [strides, [0] * len(shape), into], starts)


def _elementwise(node: Node, target: Target) -> Iterator[Dispatch]:
    shape = target.sized(node.outputs[0])
    strides = [_strides(target.sized(name), shape) for name in node.inputs]
    yield _strided(
        node,
        target,
        bind(node, target, *"abc"[: len(strides)], "result"),
        shape,
        [*strides, *[[0] * len(shape)] * 2][:3],
        FUNCTION=FUNCTIONS.index(params_of(node)["function"]),
        INTEGERS=target.buffers[node.inputs[-1]].type is TensorType.I32,
    )


def _reshape(node: Node, target: Target) -> Iterator[Dispatch]:
    """Its result is its operand's memory, unless that is a weight."""
    if isinstance(source := target.operand(node.inputs[0]), Temp) and not node.depends_on:
        target.temps[node.outputs[0]] = source
    else:
        yield Dispatch(None, bind(node, target, "source", "result"))


def _view(node: Node, target: Target) -> Iterator[Dispatch]:
    (x,), shape, params = node.inputs, target.sized(node.outputs[0]), params_of(node)
    strides, start = _strides(target.sized(x), shape), 0
    if node.op is OpType.TRANSPOSE:
        strides = [strides[axis] for axis in params["order"]]
    elif node.op is OpType.STRIDED_SLICE:
        start = _dot(strides, params["starts"])
        strides = [stride * step for stride, step in zip(strides, params["steps"], strict=True)]
    yield _copy(node, target, x, shape, strides, (start, 0))


def _concat(node: Node, target: Target) -> Iterator[Dispatch]:
    axis, start = params_of(node)["axis"], 0
    for name in node.inputs:
        shape = target.sized(name)
        yield _copy(node, target, name, shape, _strides(shape), (0, start))
        start += math.prod(shape[axis:])


def _pad(node: Node, target: Target) -> Iterator[Dispatch]:
    (x, value), whole = node.inputs, target.sized(node.outputs[0])
    yield _copy(node, target, value, whole, [0] * len(whole), (0, 0))
    shape, start = target.sized(x), _dot(_strides(whole), params_of(node)["before"])
    yield _copy(node, target, x, shape, _strides(shape), (0, start))


def _arange(node: Node, target: Target) -> Iterator[Dispatch]:
    params, bindings = params_of(node), bind(node, target, "a", "result")
    yield _strided(
        node, target, bindings, params["shape"], [[0]] * 3, (params["start"][0], 0), COUNTS=True
    )


def _around_axis(node: Node, target: Target) -> dict[str, int]:
    shape, axis = target.sized(node.inputs[0]), params_of(node)["axis"]
    return {"size": shape[axis], "inner": math.prod(shape[axis + 1 :])}


def _gather(node: Node, target: Target) -> Iterator[Dispatch]:
    counts = {
        "count": target.elements(node.outputs[0]),
        "index_count": target.elements(node.inputs[1]),
    }
    bindings = bind(node, target, "x", "indices", "result")
    yield per_element("gather", target, bindings, counts | _around_axis(node, target))


def _reduce(node: Node, target: Target) -> Iterator[Dispatch]:
    function, push, threads = (
        params_of(node)["function"],
        _around_axis(node, target),
        target.threads(256),
    )
    count = target.elements(node.inputs[0]) // push["size"]
    shares = function != "cumsum" and (push["inner"] == 1 or count < _ENOUGH_RESULTS)
    team = next(n for n in (threads, 16, 1) if n == 1 or (shares and 2 * n <= push["size"]))
    is_i32 = target.buffers[node.inputs[0]].type is TensorType.I32
    yield Dispatch(
        kernel("reduce", threads, FUNCTION=REDUCTIONS.index(function), INTEGERS=is_i32, TEAM=team),
        bind(node, target, "x", "result"),
        long_x(ceil_div(count * team, threads)),
        push | {"count": count},
        function,
    )


def _layer_norm(node: Node, target: Target) -> Iterator[Dispatch]:
    width = target.sized(node.inputs[0])[-1]
    rows = target.elements(node.inputs[0]) // width
    yield Dispatch(
        kernel("layer_norm", target.threads(256 if width > 256 else 32)),
        bind(node, target, "x", "gain", "bias", "result"),
        long_x(rows),
        {"rows": rows, "width": width, "eps": params_of(node)["eps"]},
    )


def _dot(a: Numbers, b: Numbers) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


STRIDED_OPS: Mapping[OpType, Callable[[Node, Target], Iterator[Dispatch]]] = {
    OpType.ELEMENTWISE: _elementwise,
    OpType.RESHAPE: _reshape,
    **dict.fromkeys([OpType.TRANSPOSE, OpType.STRIDED_SLICE, OpType.EXPAND], _view),
    OpType.CONCAT: _concat,
    OpType.PAD: _pad,
    OpType.ARANGE: _arange,
    OpType.GATHER: _gather,
    OpType.REDUCE: _reduce,
    OpType.LAYER_NORM: _layer_norm,
}
