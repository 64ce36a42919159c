"""The signatures of the general ops, of which imported graphs are made.

They take any shape, with named dimensions on any axis. A truth value is an i32 of 0 or 1.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

from lahar.protocol.graph.buffers import Buffer, Shape
from lahar.protocol.graph.cache_signatures import has_scale, is_head
from lahar.protocol.graph.nodes import OpType
from lahar.protocol.graph.rules import (
    F32,
    I32,
    Params,
    Signature,
    flops,
    is_in_range,
    is_one_of,
    require,
)
from lahar.protocol.graph.sizes import Formula, Size, canonical, may_equal, product
from lahar.protocol.graph.tensor_types import TensorType

ON_FLOATS = (
    *("relu", "gelu", "gelu_tanh", "sigmoid", "tanh", "exp", "log", "sqrt", "erf", "sin", "cos"),
    *("floor", "ceil", "round", "softplus"),
)
UNARY = (*ON_FLOATS, "neg", "abs", "sign", "to_f32", "to_i32")
COMPARISONS = ("equal", "less")
BINARY = ("add", "sub", "mul", "div", "pow", "min", "max", *COMPARISONS)
FUNCTIONS = (*UNARY, *BINARY, "where")
"""Of `elementwise`, as shaders/include/functions.glsl numbers them."""
REDUCTIONS = ("sum", "mean", "max", "min", "prod", "argmax", "argmin", "cumsum")

_ANY = F32 | I32
_MAX_PAD = 2**20


def broadcast(*shapes: Sequence[Size]) -> Shape:
    found: list[Size] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        found.append(size := min(sizes, key=lambda size: (size == 1, isinstance(size, str))))
        fits = all(each == 1 or may_equal(each, size) for each in sizes)
        require(fits, f"the shapes {' and '.join(str(list(x)) for x in shapes)} do not broadcast")
    return tuple(reversed(found))


def _same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(may_equal, a, b))


def _sizes(params: Params, name: str, count: int | None = None, least: int = 1) -> Shape:
    sizes = tuple(map(canonical, params[name]))
    require(count in (None, len(sizes)) and bool(sizes), f"{name} needs {count or 'some'} entries")
    fits = all(isinstance(size, str) or least <= size < 2**31 for size in sizes)
    require(fits, f"{name} cannot be {list(sizes)}")
    return sizes


def _numbers(params: Params, name: str, count: int, least: int = 1) -> tuple[int, ...]:
    numbers = tuple(size for size in _sizes(params, name, count, least) if isinstance(size, int))
    require(len(numbers) == count and max(numbers) <= _MAX_PAD, f"{name} must be small numbers")
    return numbers


def _axis(params: Params, x: Buffer) -> int:
    require(0 <= params["axis"] < len(x.shape), f"{x} has no axis {params['axis']}")
    return int(params["axis"])


def _elementwise(params: Params, *operands: Buffer) -> Shape:
    is_one_of(params, "function", *FUNCTIONS)
    function = params["function"]
    count = 1 if function in UNARY else 2 if function in BINARY else 3
    require(len(operands) == count, f"{function} takes {count} operands, not {len(operands)}")
    types = {operand.type for operand in operands[function == "where" :]}
    require(len(types) == 1, f"the operands of {function} must have one type")
    require(function not in (*ON_FLOATS, "pow") or types == F32, f"{function} takes f32")
    require(function != "where" or operands[0].type in I32, "the condition of where is i32")
    return broadcast(*(operand.shape for operand in operands))


def _type_of(params: Params, *operands: Buffer) -> TensorType:
    if params["function"] in (*COMPARISONS, "to_i32", "argmax", "argmin"):
        return TensorType.I32
    return TensorType.F32 if params["function"] == "to_f32" else operands[-1].type


def _reshape(params: Params, x: Buffer) -> Shape:
    shape = _sizes(params, "shape")
    require(may_equal(product(shape), product(x.shape)), f"{x} does not fill {list(shape)}")
    return shape


def _transpose(params: Params, x: Buffer) -> Shape:
    order = _numbers(params, "order", len(x.shape), 0)
    require(sorted(order) == [*range(len(order))], f"order must name each axis of {x} once")
    return tuple(x.shape[axis] for axis in order)


def _strided_slice(params: Params, x: Buffer) -> Shape:
    rank = len(x.shape)
    starts, counts = _sizes(params, "starts", rank, 0), _sizes(params, "counts", rank)
    steps = _numbers(params, "steps", rank, -_MAX_PAD)
    for start, count, step, size in zip(starts, counts, steps, x.shape, strict=True):
        for end in (start, ((Formula.of(count) - 1) * step + start).size):
            fits = isinstance(end, str) or (end >= 0 and (isinstance(size, str) or end < size))
            require(fits and step != 0, f"{count} entries from {start} do not lie within {x}")
    return counts


def _expand(params: Params, x: Buffer) -> Shape:
    return broadcast(_sizes(params, "shape"), x.shape)


def _concat(params: Params, a: Buffer, b: Buffer) -> Shape:
    axis = _axis(params, a)
    others = [(*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in (a, b)]
    fits = a.type is b.type and len(a.shape) == len(b.shape) and _same_sizes(*others)
    require(fits, f"{a} and {b} may differ only along axis {axis}")
    return (*a.shape[:axis], (Formula.of(a.shape[axis]) + b.shape[axis]).size, *a.shape[axis + 1 :])


def _pad(params: Params, x: Buffer, value: Buffer) -> Shape:
    require(value.shape == (1,) and value.type is x.type, f"{value} must be one number like {x}'s")
    before, after = (_sizes(params, name, len(x.shape), 0) for name in ("before", "after"))
    return tuple(
        (Formula.of(n) + a + b).size for n, a, b in zip(x.shape, before, after, strict=True)
    )


def _gather(params: Params, x: Buffer, indices: Buffer) -> Shape:
    axis = _axis(params, x)
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _arange(params: Params, step: Buffer) -> Shape:
    require(step.shape == (1,), f"{step} must be one number")
    _sizes(params, "start", 1, -(2**31))
    return _sizes(params, "shape", 1)


def _reduce(params: Params, x: Buffer) -> Shape:
    is_one_of(params, "function", *REDUCTIONS)
    axis = _axis(params, x)
    require(params["function"] != "mean" or x.type in F32, "mean takes f32")
    return x.shape if params["function"] == "cumsum" else (*x.shape[:axis], 1, *x.shape[axis + 1 :])


def _layer_norm(params: Params, x: Buffer, gain: Buffer, bias: Buffer) -> Shape:
    is_in_range(params, "eps", 0)
    for each in (gain, bias):
        require(_same_sizes(each.shape, x.shape[-1:]), f"{each} must be as long as a row of {x}")
    return x.shape


def _batched_matmul(params: Params, a: Buffer, b: Buffer, *bias: Buffer) -> Shape:
    is_one_of(params, "transposed", 0, 1)
    require(
        min(len(a.shape), len(b.shape)) >= 2, f"{a} and {b} must be matrices, or stacks of them"
    )
    inner, columns = b.shape[-2:][:: -1 if params["transposed"] else 1]
    require(may_equal(a.shape[-1], inner), f"rows of {a} do not fit {b}")
    fits = len(b.shape) == 2 or _same_sizes(a.shape[:-2], b.shape[:-2])
    require(fits, f"{b} must be one matrix, or one for each of {a}")
    for each in bias:
        require(_same_sizes(each.shape, [columns]), f"{each} must have an entry for each column")
    return (*a.shape[:-1], columns)


def _windows(params: Params, x: Buffer, window: Sequence[Size]) -> list[Size]:
    rank = len(window)
    require(rank in (1, 2) and len(x.shape) == 2 + rank, f"{x} must be (batch, channels, ...)")
    strides, dilations = (_numbers(params, name, rank) for name in ("strides", "dilations"))
    pads, found = _sizes(params, "pads", 2 * rank, 0), []
    for at, size in enumerate(x.shape[2:]):
        reach = (Formula.of(window[at]) - 1) * dilations[at] + 1
        found.append(
            (((Formula.of(size) + pads[at] + pads[rank + at] - reach) // strides[at]) + 1).size
        )
        require(isinstance(found[-1], str) or found[-1] > 0, f"{x} is smaller than its window")
    return found


def _conv(params: Params, x: Buffer, filters: Buffer, *bias: Buffer) -> Shape:
    windows, groups = _windows(params, x, filters.shape[2:]), params["groups"]
    count, each = filters.shape[:2]
    fits = groups > 0 and may_equal(x.shape[1], product([each, groups]))
    fits = fits and (isinstance(count, str) or count % groups == 0)
    require(fits, f"{filters} does not fit the channels of {x} in {groups} groups")
    for one in bias:
        require(_same_sizes(one.shape, [count]), f"{one} must have an entry for each filter")
    return (x.shape[0], count, *windows)


def _self_attention(
    params: Params, queries: Buffer, keys: Buffer, values: Buffer, lengths: Buffer
) -> Shape:
    require(len(shape := queries.shape) == 4, f"{queries} must be (batch, length, heads, head_dim)")
    is_fixed = all(isinstance(size, int) for size in shape[2:])
    require(is_fixed, f"the heads of {queries} must have a fixed number and size")
    is_head(queries.width)
    has_scale(params)
    for each in (keys, values):
        require(_same_sizes(each.shape, shape), f"{each} must have the shape of {queries}")
    require(_same_sizes(lengths.shape, shape[:1]), f"{lengths} must have one entry for each text")
    return shape


def _pool(params: Params, x: Buffer) -> Shape:
    is_one_of(params, "function", "max", "mean")
    return (*x.shape[:2], *_windows(params, x, _sizes(params, "window")))


def _general(
    operands: Mapping[str, frozenset[TensorType]],
    shape: Callable[..., Shape],
    defaults: Params,
    work: Callable[..., int] | None = None,
    optional: int = 0,
    result_type: TensorType | Callable[..., TensorType] | None = None,
) -> Signature:
    return Signature(operands, shape, flops(0), defaults, result_type, None, optional, True, work)


_SLIDING: Params = {"strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0)}

GENERAL_SIGNATURES: Mapping[OpType, Signature] = {
    OpType.ELEMENTWISE: _general(
        dict.fromkeys("abc", _ANY),
        _elementwise,
        {"function": "add"},
        lambda _, result, *rest: math.prod(result),
        optional=2,
        result_type=_type_of,
    ),
    OpType.RESHAPE: _general({"x": _ANY}, _reshape, {"shape": ()}),
    OpType.TRANSPOSE: _general({"x": _ANY}, _transpose, {"order": ()}),
    OpType.STRIDED_SLICE: _general(
        {"x": _ANY}, _strided_slice, {"starts": (), "counts": (), "steps": ()}
    ),
    OpType.EXPAND: _general({"x": _ANY}, _expand, {"shape": ()}),
    OpType.CONCAT: _general({"a": _ANY, "b": _ANY}, _concat, {"axis": 0}),
    OpType.PAD: _general({"x": _ANY, "value": _ANY}, _pad, {"before": (), "after": ()}),
    OpType.GATHER: _general({"x": _ANY, "indices": I32}, _gather, {"axis": 0}),
    OpType.ARANGE: _general({"step": I32}, _arange, {"start": (0,), "shape": ()}),
    OpType.REDUCE: _general(
        {"x": _ANY},
        _reduce,
        {"function": "sum", "axis": 0},
        lambda _, result, x: math.prod(x),
        result_type=_type_of,
    ),
    OpType.LAYER_NORM: _general(
        {"x": F32, "gain": F32, "bias": F32},
        _layer_norm,
        {"eps": 1e-5},
        lambda _, result, *rest: 8 * math.prod(result),
    ),
    OpType.BATCHED_MATMUL: _general(
        {"a": F32, "b": F32, "bias": F32},
        _batched_matmul,
        {"transposed": 0},
        lambda _, result, a, *rest: 2 * math.prod(result) * a[-1],
        optional=1,
    ),
    OpType.SELF_ATTENTION: _general(
        {"queries": F32, "keys": F32, "values": F32, "lengths": I32},
        _self_attention,
        {"scale": 0.0},
        lambda _, result, *rest: 4 * math.prod(result) * result[1],
    ),
    OpType.CONV: _general(
        {"x": F32, "filters": F32, "bias": F32},
        _conv,
        {**_SLIDING, "groups": 1},
        lambda _, result, x, filters, *rest: 2 * math.prod(result) * math.prod(filters[1:]),
        optional=1,
    ),
    OpType.POOL: _general(
        {"x": F32},
        _pool,
        {**_SLIDING, "function": "max", "window": ()},
        lambda _, result, x: math.prod(x),
    ),
}
