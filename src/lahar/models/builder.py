"""What a family builds its graph from: a checkpoint's tensors, checked and turned into weights."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from lahar.models.checkpoint import Checkpoint, Weight, f32_values
from lahar.models.layouts import wrong_shape
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer, Graph, TensorType
from lahar.protocol.scattered import Scattered
from lahar.protocol.values import Array

_ASSUMED_DEPTH = 2048
_MAX_TENSORS_SHOWN = 3


class BaseBuilder:
    def __init__(
        self, name: str, path: Path, tensors: Mapping[str, Weight], digest: Callable[[Weight], str]
    ) -> None:
        self.graph = Graph(name)
        self.weights: dict[str, memoryview | Scattered] = {}
        self._path = path
        self._tensors = tensors
        self._unused = dict(tensors)
        self._digest = digest

    def has(self, name: str) -> bool:
        return name in self._unused

    def rows_of(self, name: str) -> int:
        """The rows of a matrix, or of each in a stack, where no setting is sure to give them."""
        shape = self._find(name).shape
        return shape[-2] if len(shape) > 1 else 1

    def values_of(self, vector: str) -> Array:
        return f32_values(self._tensors[vector])

    def matrix(self, name: str, *shape: int) -> Buffer:
        """A weight in the type that the checkpoint stores it in."""
        return self._as_stored(name, self._take(name, shape), shape)

    def vector(
        self, name: str, *shape: int, change: Callable[[Array], Array] | None = None
    ) -> Buffer:
        """A small weight, in f32."""
        tensor = self._take(name, shape)
        if tensor.type is TensorType.F32 and not change:
            return self._as_stored(name, tensor, shape)
        with np.errstate(all="ignore"):
            data = (change or np.asarray)(f32_values(tensor)).astype("<f4").tobytes()
        digest = hashlib.sha256(data).hexdigest()
        self.weights[digest] = memoryview(data)
        return self.graph.stored_weight(name, shape, TensorType.F32, digest)

    def constant(self, name: str, values: Callable[[], Array]) -> Buffer:
        """An inline weight, which layers share by name."""
        return self.graph.buffers.get(name) or self.graph.weight(name, values())

    def check_all_used(self, family: str) -> None:
        """A tensor left over means arithmetic left out, and so wrong results."""
        if names := [tensor.name[:80] for tensor in self._unused.values()]:
            hidden = len(names) - _MAX_TENSORS_SHOWN
            raise ModelError(
                f"{self._path} has tensors that Lahar's {family} family does not use: "
                + ", ".join(names[:_MAX_TENSORS_SHOWN])
                + (f" and {hidden} more" if hidden > 0 else "")
            )

    def _find(self, name: str) -> Weight:
        if name not in self._unused:
            raise ModelError(f"{self._path} lacks a tensor that its settings call for: {name}")
        return self._unused[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> Weight:
        tensor = self._find(name)
        # Formats differ in the dimensions of one that they keep.
        if [n for n in shape if n != 1] != [n for n in tensor.shape if n != 1]:
            raise wrong_shape(tensor, shape)
        return self._unused.pop(name)

    def _as_stored(self, name: str, tensor: Weight, shape: tuple[int, ...]) -> Buffer:
        digest = self._digest(tensor)
        self.weights[digest] = tensor.data
        return self.graph.stored_weight(name, shape, tensor.type, digest)


class Builder(BaseBuilder):
    """For a decoder."""

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        digest: Callable[[Weight], str],
        kv_bits: int | None,
    ) -> None:
        super().__init__(name, checkpoint.path, checkpoint.tensors, digest)
        self.config = checkpoint.config
        self.tied_output = checkpoint.tied_output
        self.kv_bits = kv_bits
        """Of each element in a compressed KV cache."""

    def gain(self, name: str, length: int) -> Buffer:
        offset = self.config.gain_offset
        return self.vector(name, length, change=(lambda gains: gains + offset) if offset else None)

    def finish(self) -> Graph:
        self.check_all_used(self.config.family)
        self.graph.set_assumed_decode_seq_len(min(self.config.context_length, _ASSUMED_DEPTH))
        return self.graph
