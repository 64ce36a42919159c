"""From the tensors that a file has to those that a graph takes. It reads none of their bytes."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lahar.models.checkpoint import Converted, RawTensor, Stack, Tensor, Tensors, Weight
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType
from lahar.protocol.graph.expert_signatures import MAX_EXPERTS
from lahar.protocol.values import Array

_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


def each_named(tensors: Tensors, name: str, *shape: int) -> Iterator[tuple[str, Tensor]]:
    """Takes out each layer's tensor of this name, and yields it after its "blk.N."."""
    for full in [each for each in tensors if _BLOCK.sub("", each, count=1) == name]:
        if isinstance(tensor := tensors[full], Tensor):
            if tensor.shape != shape:
                raise wrong_shape(tensor, shape)
            del tensors[full]
            yield full.removesuffix(name), tensor


def split_rows(tensors: Tensors, joined: str, columns: int, **parts: int) -> None:
    """Replaces each layer's matrix `joined` by matrices with so many of its rows, in order."""
    for prefix, whole in each_named(tensors, f"{joined}.weight", sum(parts.values()), columns):
        first = 0
        for name, rows in parts.items():
            tensors[f"{prefix}{name}.weight"] = whole.rows(first, rows)
            first += rows


def split_columns(tensors: Tensors, joined: str, rows: int, columns: int, *names: str) -> None:
    """Replaces each layer's matrix `joined` by matrices with so many of its columns, in order."""

    def make(whole: Tensor, index: int) -> bytes:
        data = np.frombuffer(whole.file.read_unchecked(whole.offset, whole.nbytes), np.uint8)
        return data.reshape(rows, len(names), -1)[:, index].tobytes()

    for prefix, whole in each_named(tensors, f"{joined}.weight", rows, len(names) * columns):
        if columns % whole.type.block_elements:
            raise wrong_shape(whole, (rows, columns))
        for index, name in enumerate(f"{prefix}{each}.weight" for each in names):
            nbytes = whole.nbytes // len(names)
            part = Converted(whole.type, nbytes, (whole,), partial(make, whole, index))
            tensors[name] = Stack(name, (part,), (rows, columns))


def join_rows(tensors: Tensors, joined: str, shape: tuple[int, int], *names: str) -> None:
    """Makes one matrix of each layer's small ones, so that they take one product."""
    found = [dict(each_named(tensors, f"{name}.weight", *shape)) for name in names]
    for prefix in set().union(*found):
        parts = [each[prefix] for each in found if prefix in each]
        is_mixed = len({part.type for part in parts}) > 1
        rows = tuple(_widened(part) if is_mixed else part for part in parts)
        joined_shape = (len(rows) * shape[0], shape[1])
        tensors[f"{prefix}{joined}.weight"] = Stack(parts[0].name, rows, joined_shape)


def _widened(tensor: Tensor) -> Converted:
    def make() -> bytes:
        import gguf  # It is slow to import, and seldom needed.

        data = np.frombuffer(tensor.file.read_unchecked(tensor.offset, tensor.nbytes), np.uint8)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.type.name]).tobytes()

    return Converted(TensorType.F32, 4 * math.prod(tensor.shape), (tensor,), make)


def rearranged(name: str, stack: Tensor, rank: int, change: Callable[[Array], Array]) -> Stack:
    """Floats, with each entry of the first dimension transposed or sliced by `change`."""
    if stack.type.is_quantised or len(stack.shape) != rank or not 0 < stack.shape[0] <= MAX_EXPERTS:
        raise stack.file.damaged(f"{stack.name} is {stack.type.name} {list(stack.shape)}")
    count, *inner = stack.shape
    size, unit = stack.nbytes // count, stack.type.block_bytes

    def make(index: int) -> bytes:
        data = stack.file.read_unchecked(stack.offset + index * size, size)
        return change(np.frombuffer(data, f"<u{unit}").reshape(inner)).tobytes()

    shape = change(np.broadcast_to(0, inner)).shape
    nbytes = math.prod(shape) * unit
    parts = (Converted(stack.type, nbytes, (stack,), partial(make, n)) for n in range(count))
    return Stack(name, tuple(parts), (count, *shape))


def without_layers(tensors: Tensors, unused: range) -> Tensors:
    """Such as those that only draft further tokens."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (
            (layer := re.match(r"(?:.*\blayers|blk)\.(\d{1,9})\.", name))
            and int(layer[1]) in unused
        )
    }


def weights_among(tensors: Tensors) -> dict[str, Weight]:
    if raw := next((each for each in tensors.values() if isinstance(each, RawTensor)), None):
        raise raw.refusal()
    return {name: each for name, each in tensors.items() if not isinstance(each, RawTensor)}


def wrong_shape(tensor: Weight, shape: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"{tensor.file.path}: {tensor.name} has the shape {list(tensor.shape)}, "
        f"but the model's settings call for {list(shape)}"
    )


def narrowed(tensor: Tensor) -> Stack:
    """An f32 matrix in f16."""

    def make() -> bytes:
        data = tensor.file.read_unchecked(tensor.offset, tensor.nbytes)
        with np.errstate(over="ignore"):
            return np.frombuffer(data, "<f4").astype("<f2").tobytes()

    part = Converted(TensorType.F16, tensor.nbytes // 2, (tensor,), make)
    return Stack(tensor.name, (part,), tensor.shape)
