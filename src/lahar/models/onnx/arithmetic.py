"""Converters for ONNX's elementwise ops and reductions."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np
import onnx

from lahar.models.onnx.calls import Call, Converter, FloatSizes, normalised
from lahar.models.tensors import Value, Writer, is_float
from lahar.protocol.errors import GraphError

_TYPES = onnx.TensorProto
FLOAT_TYPES = (_TYPES.FLOAT, _TYPES.DOUBLE, _TYPES.FLOAT16, _TYPES.BFLOAT16)
"""All are computed in f32."""
WHOLE_TYPES = (_TYPES.INT32, _TYPES.INT64, _TYPES.BOOL)

_SAME_NAME = (
    "Abs Ceil Cos Div Equal Erf Exp Floor Less Log Neg Round Sigmoid Sign Sin Softplus Sqrt Sub "
    "Tanh Where"
)
_FOLDING = {"Add": "add", "Sum": "add", "Mul": "mul", "Min": "min", "Max": "max"}
_FOLDING |= {"And": "mul", "Or": "max"}


def _over_all(function: str, call: Call) -> Value:
    return reduce(partial(call.writer.map, function), call.given)


def _clamp(w: Writer, x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    x = x if low is None else w.map("max", x, low)
    return x if high is None else w.map("min", x, high)


def _clip(call: Call) -> Value:
    low, high = (call.get(name, call.optional(at)) for at, name in enumerate(("min", "max"), 1))
    return _clamp(call.writer, call[0], low, high)


def _by_sign(call: Call, negative: Value) -> Value:
    return call.writer.map("where", call.writer.map("less", call[0], 0), negative, call[0])


def _elu(call: Call, alpha: float) -> Value:
    w = call.writer
    return _by_sign(call, w.map("mul", w.map("sub", w.map("exp", call[0]), 1), alpha))


def _hard_sigmoid(call: Call, alpha: float, beta: float) -> Value:
    w = call.writer
    return _clamp(w, w.map("add", w.map("mul", call[0], alpha), beta), 0, 1)


def _or_equal(w: Writer, a: Value, b: Value) -> Value:
    return w.map("max", w.map("less", a, b), w.map("equal", a, b))


def _pow(call: Call) -> Value:
    w = call.writer
    power = w.map("pow", w.floats(call[0]), w.floats(call[1]))
    if is_float(call[0]):
        return power
    # A whole power may come out just below its value.
    return w.map("to_i32", w.map("mul", power, 1 + 2**-20))


def _cast(call: Call) -> Value:
    w, x, to = call.writer, call[0], call.get("to")
    if to in FLOAT_TYPES and isinstance(x, np.ndarray) and x.dtype == object:
        return FloatSizes(w.buffer(w.floats(x)), x.shape, x)
    if to in FLOAT_TYPES:
        return w.floats(x)
    if to not in WHOLE_TYPES:
        raise GraphError(f"a cast to {_TYPES.DataType.Name(to)} is not supported")
    if to == _TYPES.BOOL:
        return w.map("equal", w.map("equal", x, 0), 0)
    return w.map("to_i32", x) if is_float(x) else x


def _dropout(call: Call) -> Value:
    if call.optional(2) is not None and call.constant(2).any():
        raise GraphError("training is not supported")
    return call[0]


def _reduction(function: Callable[[Writer, Value, list[int]], Value], call: Call) -> Value:
    rank, axes = len(call[0].shape), call.numbers(1, "axes")
    axes = axes or ([] if call.get("noop_with_empty_axes") else [*range(rank)])
    axes = sorted({normalised(axis, rank) for axis in axes})
    return _kept(call, function(call.writer, call[0], axes), axes)


def _kept(call: Call, reduced: Value, axes: list[int]) -> Value:
    sizes = [
        n for axis, n in enumerate(reduced.shape) if call.get("keepdims", 1) or axis not in axes
    ]
    return call.writer.reshape(reduced, sizes)


def log_sum_exp(w: Writer, x: Value, axes: list[int]) -> Value:
    top = _clamp(w, w.reduce("max", x, axes), -3e38, 3e38)
    total = w.reduce("sum", w.map("exp", w.map("sub", x, top)), axes)
    return w.map("add", w.map("log", total), top)


def _arg(function: str, call: Call) -> Value:
    call.refuse_unless("select_last_index", 0)
    axes = [call.axis(0)]
    return _kept(call, call.writer.reduce(function, call[0], axes), axes)


def _cumsum(call: Call) -> Value:
    w, x = call.writer, call[0]
    axis = normalised(int(call.constant(1).item()), len(x.shape))
    call.refuse_unless("reverse", 0)
    call.refuse_unless("exclusive", 0)
    return w.apply("reduce", x, function="cumsum", axis=axis)


_REDUCTIONS: Mapping[str, Callable[[Writer, Value, list[int]], Value]] = {
    **{
        name: lambda w, x, axes, name=name: w.reduce(name.lower(), x, axes)
        for name in ("Sum", "Mean", "Max", "Min", "Prod")
    },
    "L1": lambda w, x, axes: w.reduce("sum", w.map("abs", x), axes),
    "L2": lambda w, x, axes: w.map("sqrt", w.reduce("sum", w.map("mul", x, x), axes)),
    "SumSquare": lambda w, x, axes: w.reduce("sum", w.map("mul", x, x), axes),
    "LogSumExp": log_sum_exp,
}

ARITHMETIC: Mapping[str, Converter] = {
    **dict.fromkeys(_SAME_NAME.split(), lambda c: c.writer.map(c.op.lower(), *c.given)),
    **{op: partial(_over_all, function) for op, function in _FOLDING.items()},
    **{f"Reduce{name}": partial(_reduction, each) for name, each in _REDUCTIONS.items()},
    "ArgMax": partial(_arg, "argmax"),
    "ArgMin": partial(_arg, "argmin"),
    "Cast": _cast,
    "CastLike": lambda c: c.writer.floats(c[0]) if is_float(c[1]) else c.writer.map("to_i32", c[0]),
    "Clip": _clip,
    "CumSum": _cumsum,
    "Dropout": _dropout,
    "Elu": lambda c: _elu(c, c.get("alpha", 1.0)),
    "Gelu": lambda c: c.writer.map("gelu_tanh" if c.get("approximate") == "tanh" else "gelu", c[0]),
    "Greater": lambda c: c.writer.map("less", c[1], c[0]),
    "GreaterOrEqual": lambda c: _or_equal(c.writer, c[1], c[0]),
    "HardSigmoid": lambda c: _hard_sigmoid(c, c.get("alpha", 0.2), c.get("beta", 0.5)),
    "HardSwish": lambda c: c.writer.map("mul", c[0], _hard_sigmoid(c, 1 / 6, 0.5)),
    "IsInf": lambda c: c.writer.map(
        "max",
        *(
            c.writer.map("equal", c[0], sign * math.inf if c.get(f"detect_{name}", 1) else math.nan)
            for sign, name in ((1, "positive"), (-1, "negative"))
        ),
    ),
    "IsNaN": lambda c: c.writer.map("equal", c.writer.map("equal", c[0], c[0]), 0),
    "LeakyRelu": lambda c: _by_sign(c, c.writer.map("mul", c[0], c.get("alpha", 0.01))),
    "LessOrEqual": lambda c: _or_equal(c.writer, c[0], c[1]),
    "Mean": lambda c: c.writer.map("div", _over_all("add", c), len(c.given)),
    "Not": lambda c: c.writer.map("equal", c[0], 0),
    "Pow": _pow,
    "PRelu": lambda c: _by_sign(c, c.writer.map("mul", c[0], c[1])),
    "Reciprocal": lambda c: c.writer.map("div", np.array(1, np.float32), c[0]),
    "Relu": lambda c: (
        c.writer.map("relu", c[0]) if is_float(c[0]) else c.writer.map("max", c[0], 0)
    ),
    "Xor": lambda c: c.writer.map("equal", c.writer.map("equal", c[0], c[1]), 0),
}
