"""Writes general ops into a graph, from values that may be constants, sizes or buffers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Buffer, Graph, TensorType
from lahar.protocol.graph.buffers import Shape
from lahar.protocol.graph.general_signatures import broadcast
from lahar.protocol.graph.sizes import Formula, Size, product
from lahar.protocol.values import Array

_MAX_NAME = 200
_MAX_FORMULAS = 64


@dataclass(frozen=True)
class Tensor:
    """A value that each step computes. A scalar has no axes, and lies in a buffer of one number."""

    buffer: Buffer
    shape: Shape


Value: TypeAlias = Tensor | Array
"""An array of objects holds sizes: numbers, and formulas of named dimensions."""


def is_float(value: Value) -> bool:
    if isinstance(value, Tensor):
        return value.buffer.type is TensorType.F32
    return value.dtype.kind not in "iubO"


class Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.prefix = ""
        """What new nodes and weights are named after."""
        self.layer: int | None = None
        """Of new nodes."""
        self.reserved: set[str] = set()
        """Names that they must not take."""
        self._weights: dict[tuple[object, ...], Buffer] = {}
        self._numbers: dict[str, int] = {}

    def apply(self, op: str, *operands: Value, **params: Any) -> Tensor:
        buffers = [self.buffer(operand) for operand in operands]
        result = self.graph.apply(op, *buffers, name=self._new_name(), layer=self.layer, **params)
        return Tensor(result, result.shape)

    def buffer(self, value: Value) -> Buffer:
        if isinstance(value, Tensor):
            return value.buffer
        if not value.size:
            raise GraphError("an empty tensor is not supported")
        if value.dtype == object:
            return self._of_sizes(value)
        with np.errstate(over="ignore"):
            array = value.astype("<f4") if is_float(value) else _within_i32(value)
        array = np.ascontiguousarray(np.atleast_1d(array))
        key = array.shape, array.dtype, hashlib.sha256(array.data).digest()
        if key not in self._weights:
            name = self._new_name(".weight")
            self._weights[key] = self.graph.weight(name, array, as_i32=not is_float(value))
        return self._weights[key]

    def tensor(self, value: Value) -> Tensor:
        return Tensor(self.buffer(value), tuple(value.shape))

    def map(self, function: str, *operands: Value | float) -> Tensor:
        """A plain number takes the type of the last value."""
        like = [each for each in operands if isinstance(each, Tensor | np.ndarray)][-1]
        kind = np.float32 if is_float(like) else np.int32
        values = [x if isinstance(x, Tensor | np.ndarray) else np.array(x, kind) for x in operands]
        result = self.apply("elementwise", *values, function=function)
        return Tensor(result.buffer, broadcast(*(value.shape for value in values)))

    def floats(self, x: Value) -> Value:
        if isinstance(x, np.ndarray) and x.dtype != object:
            return x.astype(np.float32)
        return x if is_float(x) else self.map("to_f32", x)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if isinstance(x, np.ndarray) and all(isinstance(size, int) for size in shape):
            return x.reshape([*map(int, shape)])
        if self.buffer(x).shape == (stored := tuple(shape) or (1,)):
            return Tensor(self.buffer(x), tuple(shape))
        return Tensor(self.apply("reshape", x, shape=stored).buffer, tuple(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved) and sorted(order) == [*range(len(x.shape))]:
            return self.reshape(x, [x.shape[axis] for axis in order])
        return self.apply("transpose", x, order=tuple(order))

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        if product(whole := broadcast(x.shape, shape)) == product(x.shape):
            return self.reshape(x, whole)
        return self.apply("expand", x, shape=whole)

    def slice(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        if (start, count, step) == (0, x.shape[axis], 1):
            return x

        def along(own: Size, others: Sequence[Size]) -> Shape:
            return (*others[:axis], own, *others[axis + 1 :])

        rank = len(x.shape)
        starts, steps = along(start, [0] * rank), along(step, [1] * rank)
        return self.apply(
            "strided_slice", x, starts=starts, counts=along(count, x.shape), steps=steps
        )

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """In a tree, so that each part is copied few times."""
        if len(parts) == 1:
            return parts[0]
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        return self.apply("concat", *(self.concat(half, axis) for half in halves), axis=axis)

    def arange(self, start: Size, count: Size, step: int = 1) -> Tensor:
        return self.apply("arange", np.array(step), start=(start,), shape=(count,))

    def reduce(self, function: str, x: Value, axes: Sequence[int]) -> Value:
        """It keeps the axes, with a size of one."""
        shape = list(x.shape)
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        axes = sorted(axes)
        while axes:
            first = last = axes.pop()
            while axes and axes[-1] == first - 1:
                first = axes.pop()
            shape[first : last + 1] = [product(shape[first : last + 1])]
            x = self.apply("reduce", self.reshape(x, shape), function=function, axis=first)
            shape[first] = 1
        return self.reshape(x, kept)

    def _of_sizes(self, sizes: Array) -> Buffer:
        if sizes.size > _MAX_FORMULAS:
            raise GraphError(f"more than {_MAX_FORMULAS} sizes are used as data")
        parts = [self.arange(Formula.of(size).size, 1) for size in sizes.reshape(-1)]
        return self.buffer(self.reshape(self.concat(parts, 0), sizes.shape))

    def _new_name(self, suffix: str = "") -> str:
        name = stem = f"{self.prefix[-_MAX_NAME:] or 'node'}{suffix}"
        while name in self.graph.buffers or name in self.reserved:
            self._numbers[stem] = self._numbers.get(stem, 0) + 1
            name = f"{stem}.{self._numbers[stem]}"
        return name


def _within_i32(value: Array) -> Array:
    """Exporters write the ends of int64 for "no limit"."""
    return np.asarray(value.astype(np.int64).clip(-(2**31), 2**31 - 1), "<i4")
