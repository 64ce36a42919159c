"""The NumPy versions of the general ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lahar.protocol.graph import OpType
from lahar.protocol.values import Array
from lahar.worker.host.activations import sigmoid
from lahar.worker.host.attention import self_attention

Numbers = Sequence[int]

# Abramowitz and Stegun's formula 7.1.26, which is right to 1.5e-7. NumPy has no erf.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)


def _erf(x: Array) -> Any:
    wide = x.astype(np.float64)
    return np.sign(x) * (
        1 - np.polyval(_ERF_TERMS, 1 / (1 + _ERF_SCALE * abs(wide))) * np.exp(-wide * wide)
    )


def _divide(a: Array, b: Array) -> Any:
    """Integers round toward zero, and give 0 where b is."""
    return a / b if a.dtype.kind == "f" else abs(a) // abs(b) * np.sign(a) * np.sign(b)


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)),
    "sigmoid": sigmoid,
    "erf": _erf,
    "softplus": lambda x: np.logaddexp(x, 0),
    "neg": np.negative,
    "to_f32": lambda x: x.astype(np.float32),
    "to_i32": lambda x: (
        np.nan_to_num(x).clip(-(2**31), 2**31 - 128).astype(np.int32) if x.dtype.kind == "f" else x
    ),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
}


def _stored(result: Any) -> Array:
    return np.ascontiguousarray(result, np.float32 if result.dtype.kind == "f" else np.int32)


def _elementwise(_: object, *operands: Array, function: str) -> Array:
    return _stored((_FUNCTIONS.get(function) or getattr(np, function))(*operands))


def _strided_slice(_: object, x: Array, starts: Numbers, counts: Numbers, steps: Numbers) -> Array:
    begun = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return _stored(begun[tuple(map(slice, counts))])


def _gather(_: object, x: Array, indices: Array, axis: int) -> Array:
    return x.take(np.where(indices < 0, indices + x.shape[axis], indices), axis, mode="clip")


def _reduce(_: object, x: Array, function: str, axis: int) -> Array:
    kept = {} if function == "cumsum" else {"keepdims": True}
    return _stored(getattr(np, function)(x, axis, **kept))


def _layer_norm(_: object, x: Array, gain: Array, bias: Array, eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps) * gain + bias


def _batched_matmul(_: object, a: Array, b: Array, *bias: Array, transposed: int) -> Any:
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    return sum(bias, (rows @ (b.mT if transposed else b)).reshape(*a.shape[:-1], -1))


def _windows(
    x: Array, window: Numbers, fill: float, strides: Numbers, dilations: Numbers, pads: Numbers
) -> Array:
    """Shaped (batch, channels, *positions, *window)."""
    rank = len(window)
    edges = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]
    views = sliding_window_view(np.pad(x, edges, constant_values=fill), reach, range(2, 2 + rank))  # type: ignore[call-overload]
    return np.asarray(views[..., *(slice(None, None, step) for step in (*strides, *dilations))])


def _conv(
    _: object, x: Array, filters: Array, *bias: Array, groups: int, **sliding: Numbers
) -> Array:
    rank, images = x.ndim - 2, []
    for image in _windows(x, filters.shape[2:], 0, **sliding):
        columns = np.moveaxis(image, range(1, 1 + rank), range(-rank, 0))
        positions = columns.shape[-rank:]
        columns = columns.reshape(groups, -1, math.prod(positions))
        images.append(
            (filters.reshape(groups, -1, columns.shape[1]) @ columns).reshape(-1, *positions)
        )
    return sum((each.reshape(-1, *[1] * rank) for each in bias), np.stack(images))


def _pool(_: object, x: Array, function: str, window: Numbers, **sliding: Numbers) -> Array:
    axes = tuple(range(-len(window), 0))
    if function == "max":
        return _stored(_windows(x, window, -np.inf, **sliding).max(axes))
    sums, counts = (
        _windows(y, window, 0, **sliding).sum(axes) for y in (x, np.ones_like(x[:1, :1]))
    )
    return _stored(sums / counts)


GENERAL_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.ELEMENTWISE: _elementwise,
    OpType.RESHAPE: lambda _, x, shape: x.reshape(shape),
    OpType.TRANSPOSE: lambda _, x, order: _stored(x.transpose(order)),
    OpType.STRIDED_SLICE: _strided_slice,
    OpType.EXPAND: lambda _, x, shape: np.broadcast_to(
        x, np.broadcast_shapes(x.shape, shape)
    ).copy(),
    OpType.CONCAT: lambda _, a, b, axis: np.concatenate([a, b], axis),
    OpType.PAD: lambda _, x, value, before, after: np.pad(
        x, [*zip(before, after, strict=True)], constant_values=value[0]
    ),
    OpType.GATHER: _gather,
    OpType.ARANGE: lambda _, step, start, shape: _stored(start[0] + step * np.arange(*shape)),
    OpType.REDUCE: _reduce,
    OpType.LAYER_NORM: _layer_norm,
    OpType.BATCHED_MATMUL: _batched_matmul,
    OpType.SELF_ATTENTION: self_attention,
    OpType.CONV: _conv,
    OpType.POOL: _pool,
}
