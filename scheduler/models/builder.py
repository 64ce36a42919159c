"""What a family builds its graph from: a checkpoint's tensors, checked and turned into weights."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer, Graph, TensorType
from lahar.scheduler.models.checkpoint import Checkpoint, Tensor

_ASSUMED_DEPTH = 2048
_MAX_TENSORS_SHOWN = 3


class Builder:
    def __init__(self, name: str, checkpoint: Checkpoint, digest: Callable[[Tensor], str]) -> None:
        self.graph = Graph(name)
        self.config = checkpoint.config
        self.tied_output = checkpoint.tied_output
        self.weights: dict[str, memoryview] = {}
        self.places: dict[str, tuple[Path, int]] = {}
        self._path = checkpoint.path
        self._unused = dict(checkpoint.tensors)
        self._digest = digest

    def matrix(self, name: str, rows: int, columns: int) -> Buffer:
        """A weight in the type that the checkpoint stores it in."""
        return self._as_stored(name, self._take(name, (rows, columns)))

    def vector(self, name: str, length: int) -> Buffer:
        """An f32 weight."""
        tensor = self._take(name, (length,))
        if tensor.type is TensorType.F32:
            return self._as_stored(name, tensor)
        data = tensor.to_f32().tobytes()
        digest = hashlib.sha256(data).hexdigest()
        self.weights[digest] = memoryview(data)
        return self.graph.stored_weight(name, tensor.shape, TensorType.F32, digest)

    def finish(self) -> Graph:
        """The graph. A tensor left over means arithmetic left out, and so wrong text."""
        if names := [tensor.name[:80] for tensor in self._unused.values()]:
            hidden = len(names) - _MAX_TENSORS_SHOWN
            raise ModelError(
                f"{self._path} has tensors that Lahar's {self.config.family} family does not use: "
                + ", ".join(names[:_MAX_TENSORS_SHOWN])
                + (f" and {hidden} more" if hidden > 0 else "")
            )
        self.graph.set_assumed_decode_seq_len(min(self.config.context_length, _ASSUMED_DEPTH))
        return self.graph

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._unused.pop(name, None)) is None:
            raise ModelError(f"{self._path} lacks a tensor that its settings call for: {name}")
        if tensor.shape != shape:
            raise ModelError(
                f"{self._path}: {tensor.name} has the shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        return tensor

    def _as_stored(self, name: str, tensor: Tensor) -> Buffer:
        digest = self._digest(tensor)
        self.weights[digest] = tensor.data
        self.places[digest] = tensor.file.path.absolute(), tensor.offset
        return self.graph.stored_weight(name, tensor.shape, tensor.type, digest)
