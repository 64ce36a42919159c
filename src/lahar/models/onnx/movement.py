"""Converters for ONNX's ops on shapes, and those that only move data."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from lahar.models.onnx.calls import Call, Converter, as_sizes, normalised
from lahar.models.tensors import Tensor, Value, is_float
from lahar.protocol.errors import GraphError
from lahar.protocol.graph import BufferKind
from lahar.protocol.graph.general_signatures import broadcast
from lahar.protocol.graph.sizes import Formula, Size, product

# Exporters write ends of at least this size for "to the end".
_NO_END = 2**31 - 1
# A constant of up to so many numbers is made at import, since it may be a shape.
_SMALL = 4096
_VOCABULARY_ROWS, _LARGE_BYTES = 1024, 2**27


def _constant(call: Call) -> Value:
    ((name, value),) = call.attributes.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise GraphError(f"{name} is not supported")
    return np.asarray(value, np.float32 if "float" in name else None)


def _expanded(call: Call, x: Value, shape: list[Size]) -> Value:
    whole = broadcast(x.shape, shape)
    if isinstance(x, np.ndarray) and isinstance(count := product(whole), int) and count <= _SMALL:
        return np.broadcast_to(x, [*map(int, whole)])
    return call.writer.expand(x, shape)


def _range(call: Call) -> Value:
    w, (start, end, step) = call.writer, (call.constant(at).item() for at in range(3))
    if is_float(call[0]) and (isinstance(start, str) or isinstance(end, str)):
        if any(isinstance(each, float) and each % 1 for each in (start, end, step)):
            raise GraphError("a range of fractions needs fixed sizes")
        whole = [as_sizes(n if isinstance(n, str) else int(n)) for n in (start, end, step)]
        return w.floats(_range(replace(call, inputs=whole)))
    if not is_float(call[0]):
        reach = (Formula.of(end) - start) * (1 if step > 0 else -1)
        count = ((reach + abs(step) - 1) // abs(step)).size
        if isinstance(count, int) and isinstance(start, int) and count <= _SMALL:
            return np.arange(start, start + step * count, int(step), dtype=np.int64)
        return w.arange(start, count, step)
    steps = w.floats(w.arange(0, math.ceil((end - start) / step)))
    return w.map("add", w.map("mul", steps, step), start)


def _reshape(call: Call) -> Value:
    x, keeps = call[0], not call.get("allowzero")
    shape = [x.shape[at] if n == 0 and keeps else n for at, n in enumerate(call.sizes(1) or ())]
    if -1 in shape:
        had, has = Counter(x.shape), Counter(size for size in shape if size != -1)
        rest = Formula.of(product((had - has).elements())) // product((has - had).elements())
        shape[shape.index(-1)] = rest.size
    return call.writer.reshape(x, shape)


def _flatten(call: Call) -> Value:
    shape, axis = call[0].shape, call.get("axis", 1)
    return call.writer.reshape(call[0], [product(shape[:axis]), product(shape[axis:])])


def _squeeze(call: Call) -> Value:
    shape = call[0].shape
    axes = {normalised(axis, len(shape)) for axis in call.numbers(1, "axes") or ()}
    kept = [n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1)]
    return call.writer.reshape(call[0], kept)


def _unsqueeze(call: Call) -> Value:
    shape, axes = list(call[0].shape), call.numbers(1, "axes") or []
    for axis in sorted(normalised(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return call.writer.reshape(call[0], shape)


def _span(size: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """The first entry, and how many. An end that is a formula must lie within."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        taken = range(size)[start:end:step]
        return taken.start, len(taken)

    whole, is_backward = Formula.of(size), step < 0

    def place(index: Size) -> Formula:
        if isinstance(index, int) and abs(index) >= _NO_END:
            return Formula.of(size if index > 0 else 0) - is_backward
        return Formula.of(index) + (size if Formula.of(index).is_negative else 0)

    # From the lowest entry to just past the highest, whichever way it runs.
    lower, upper = (end, start) if is_backward else (start, end)
    low, high = place(lower) + is_backward, place(upper) + is_backward
    if (high - low).size != 1:
        if isinstance(lower, int) and -_NO_END < lower < -1:
            low = whole - (whole - low).at_most(whole)
        if isinstance(upper, int) and 0 <= upper < _NO_END and high.size != 1:
            high = high.at_most(whole)
    return (high - 1 if is_backward else low).size, ((high - low - 1) // abs(step) + 1).size


def _slice(call: Call) -> Value:
    x, starts, ends = call[0], call.sizes(1, "starts") or [], call.sizes(2, "ends") or []
    axes = call.numbers(3, "axes") or range(len(starts))
    steps = call.numbers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normalised(axis, len(x.shape))
        x = call.writer.slice(x, axis, *_span(x.shape[axis], start, end, step), step)
    return x


def _split(call: Call) -> list[Value]:
    x, axis, count = call[0], call.axis(0), call.output_count
    each = (Formula.of(x.shape[axis]) + count - 1) // count
    even = [each.size] * (count - 1) + [(Formula.of(x.shape[axis]) - each * (count - 1)).size]
    sizes = call.sizes(1, "split") or even
    starts = accumulate(sizes, lambda a, b: a + b, initial=Formula.of(0))
    return [call.writer.slice(x, axis, at.size, n) for at, n in zip(starts, sizes, strict=False)]


def _concat(call: Call) -> Value:
    axis = call.axis(0)
    return call.writer.concat([part for part in call.given if part.shape[axis] != 0], axis)


def _gather(call: Call) -> Value:
    w, x, indices, axis = call.writer, call[0], call[1], call.axis(0)
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    if isinstance(x, np.ndarray) and x.ndim == 2 and axis == 0 and is_float(x):
        # `embed` has the scheduler check the ids of an input, and takes a table of any size.
        are_ids = isinstance(indices, Tensor) and indices.buffer.kind is BufferKind.INPUT
        if (are_ids and len(x) >= _VOCABULARY_ROWS) or 4 * x.size > _LARGE_BYTES:
            return w.reshape(w.apply("embed", indices, x), shape)
    return w.reshape(w.apply("gather", x, indices, axis=axis), shape)


def _place_along(call: Call, index: Value, size: Size) -> Value:
    w = call.writer
    return w.map("where", w.map("less", index, 0), w.map("add", index, as_sizes(size)), index)


def _counting(call: Call, count: Size, trailing_axes: int) -> Value:
    return call.writer.reshape(call.writer.arange(0, count), [count, *[1] * trailing_axes])


def _gather_elements(call: Call) -> Value:
    w, x, indices, axis = call.writer, call[0], call[1], call.axis(0)
    place: Value = np.array(0)
    for at, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        own = _place_along(call, indices, size) if at == axis else None
        own = _counting(call, count, len(x.shape) - 1 - at) if own is None else own
        place = w.map("add", w.map("mul", place, as_sizes(size)), own)
    return w.apply("gather", w.reshape(x, [product(x.shape)]), place, axis=0)


def _gather_nd(call: Call) -> Value:
    call.refuse_unless("batch_dims", 0)
    w, x, indices = call.writer, call[0], call[1]
    *leading, depth = indices.shape
    place: Value = np.array(0)
    for at, size in enumerate(x.shape[: int(depth)]):
        own = _place_along(call, w.slice(indices, len(leading), at, 1), size)
        place = w.map("add", w.map("mul", place, as_sizes(size)), own)
    rest = x.shape[int(depth) :]
    rows = w.reshape(x, [product(x.shape[: int(depth)]), *rest])
    return w.reshape(w.apply("gather", rows, w.reshape(place, leading), axis=0), [*leading, *rest])


def _tile(call: Call) -> Value:
    w, x = call.writer, call[0]
    for axis, times in enumerate(call.sizes(1) or ()):
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        if times != 1:
            apart = w.reshape(x, [product(before), 1, product([size, *after])])
            x = w.reshape(w.expand(apart, [times, 1]), [*before, product([times, size]), *after])
    return x


def _pad(call: Call) -> Value:
    w, x = call.writer, call[0]
    pads, mode = call.sizes(1, "pads") or [], call.get("mode", "constant")
    rank = len(x.shape)
    axes = [normalised(axis, rank) for axis in call.numbers(3) or range(rank)]
    edges = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    # A negative pad cuts.
    cuts = {
        axis: [max(0, -pad) if isinstance(pad, int) else 0 for pad in pair]
        for axis, pair in edges.items()
    }
    for axis, (first, last) in edges.items():
        edges[axis] = 0 if cuts[axis][0] else first, 0 if cuts[axis][1] else last

    def cut(x: Value) -> Value:
        for axis, ends in cuts.items():
            x = w.slice(x, axis, ends[0], (Formula.of(x.shape[axis]) - sum(ends)).size)
        return x

    if mode == "constant":
        before, after = zip(*(edges.get(axis, (0, 0)) for axis in range(rank)), strict=True)
        plain = np.array(call.get("value", 0), np.float32 if is_float(x) else np.int32)
        value = plain if call.optional(2) is None else call[2]
        return cut(w.apply("pad", x, value, before=before, after=after))
    x = cut(x)
    for axis, pair in edges.items():
        sizes = [size for size in (x.shape[axis], *pair) if isinstance(size, int) and size < 2**24]
        if any(pair) and len(sizes) < 3:
            x = _with_borders(call, x, axis, *pair)
        elif any(pair):
            x = w.apply("gather", x, np.pad(np.arange(sizes[0]), sizes[1:], mode), axis=axis)
    return x


def _with_borders(call: Call, x: Value, axis: int, before: Size, after: Size) -> Value:
    """Each is cut from `x`, and so cannot be longer than it."""
    w, size, mode = call.writer, Formula.of(x.shape[axis]), call.get("mode")
    call.refuse_unless("mode", "edge", "reflect", "wrap")

    def border(count: Size, is_first: bool) -> Value:
        if mode == "reflect":
            return w.slice(x, axis, count if is_first else (size - 2).size, count, -1)
        if mode == "wrap":
            return w.slice(x, axis, (size - count).size if is_first else 0, count)
        edge = w.slice(x, axis, 0 if is_first else (size - 1).size, 1)
        return w.expand(edge, [*x.shape[:axis], count, *x.shape[axis + 1 :]])

    first = [border(before, True)] if before else []
    return w.concat([*first, x, *([border(after, False)] if after else [])], axis)


def _trilu(call: Call) -> Value:
    w, x = call.writer, call[0]
    above = w.map("sub", _counting(call, x.shape[-1], 0), _counting(call, x.shape[-2], 1))
    diagonal = np.array(0) if call.optional(1) is None else call[1]
    dropped = w.map("less", *(above, diagonal)[:: 1 if call.get("upper", 1) else -1])
    return w.map("where", dropped, 0, x)


MOVEMENT: Mapping[str, Converter] = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": lambda c: _expanded(
        c, c.get("value", np.zeros(1, np.float32)).reshape(()), c.sizes(0) or []
    ),
    "Expand": lambda c: _expanded(c, c[0], c.sizes(1) or []),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda c: c[0],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda c: as_sizes(c[0].shape[c.get("start") : c.get("end")]),
    "Size": lambda c: as_sizes(product(c[0].shape)),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda c: c.writer.transpose(c[0], c.get("perm", range(len(c[0].shape))[::-1])),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
