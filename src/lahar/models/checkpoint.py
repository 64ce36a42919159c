"""A checkpoint, whatever format it came in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lahar.models.config import Config
from lahar.models.files import CheckpointFile
from lahar.models.tokenizer import Tokenizer
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType
from lahar.protocol.graph.tensor_types import NUMPY_TYPES
from lahar.protocol.scattered import Deferred, Scattered
from lahar.protocol.values import Array

_COMPARED_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Tensor:
    """A run of bytes in a file. `name` is the one that the file uses."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    file: CheckpointFile
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block_elements * self.type.block_bytes

    @property
    def data(self) -> memoryview:
        """To hand on as a weight. To look at the bytes, use `read`."""
        return self.file.view(self.offset, self.nbytes)

    def read(self) -> bytes:
        return self.file.read(self.offset, self.nbytes)

    def rows(self, first: int, count: int) -> "Tensor":
        """Of a matrix."""
        part = replace(self, shape=(1, self.shape[-1]))
        return replace(
            part, shape=(count, self.shape[-1]), offset=self.offset + first * part.nbytes
        )

    def equals(self, other: "Tensor") -> bool:
        def piece(of: Tensor, start: int) -> bytes:
            return of.file.read(of.offset + start, min(_COMPARED_AT_ONCE, of.nbytes - start))

        starts = range(0, self.nbytes if self.file.has_tensors else 0, _COMPARED_AT_ONCE)
        is_alike = (self.type, self.shape) == (other.type, other.shape)
        return is_alike and all(piece(self, start) == piece(other, start) for start in starts)


@dataclass(frozen=True, eq=False)
class RawTensor:
    """A tensor whose `dtype`, such as U8, no op takes. A family may convert or ignore it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: CheckpointFile
    offset: int
    nbytes: int

    def read(self) -> bytes:
        return self.file.read(self.offset, self.nbytes)

    def refusal(self) -> ModelError:
        return ModelError(
            f"{self.file.path}: tensor {self.name[:80]!r} has the unsupported type "
            f"{self.dtype[:20]}; Lahar reads F32, F16 and BF16 from safetensors"
        )


@dataclass(frozen=True, eq=False)
class Converted:
    """A matrix that its file lays out otherwise than the graph needs. It is made on each read."""

    type: TensorType
    nbytes: int
    sources: tuple[Tensor | RawTensor, ...]
    make: Callable[[], bytes]

    @property
    def file(self) -> CheckpointFile:
        return self.sources[0].file

    @property
    def data(self) -> Deferred:
        views = [source.file.view(source.offset, source.nbytes) for source in self.sources]
        return Deferred(self.nbytes, self.make, views)


@dataclass(frozen=True, eq=False)
class Stack:
    """Parts of one type, which may lie in several files, joined into one tensor."""

    name: str
    parts: tuple[Tensor | Converted, ...]
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.shape:
            first = self.parts[0]
            assert isinstance(first, Tensor)
            object.__setattr__(self, "shape", (len(self.parts), *first.shape))

    @property
    def type(self) -> TensorType:
        return self.parts[0].type

    @property
    def file(self) -> CheckpointFile:
        """Where it begins."""
        return self.parts[0].file

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def read(self) -> bytes:
        return b"".join(p.read() if isinstance(p, Tensor) else p.make() for p in self.parts)

    @property
    def data(self) -> Scattered:
        return Scattered([part.data for part in self.parts])


Weight: TypeAlias = Tensor | Stack


Tensors: TypeAlias = dict[str, Weight | RawTensor]


def f32_values(weight: Weight) -> Array:
    """Flat. Ones stand in for the values of a file that has only its header."""
    if weight.type.is_quantised:
        raise ModelError(
            f"{weight.file.path}: {weight.name} must be a float, not {weight.type.name}"
        )
    if not weight.file.has_tensors:
        return np.ones(math.prod(weight.shape), "<f4")
    if weight.type is TensorType.BF16:
        return np.frombuffer(np.frombuffer(weight.read(), "<u2").astype("<u4") << 16, "<f4")
    return np.frombuffer(weight.read(), NUMPY_TYPES[weight.type]).astype("<f4")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    tensors: Mapping[str, Weight]
    """Keyed by GGUF's names, such as "blk.0.attn_q.weight"."""
    tied_output: bool
    load_tokenizer: Callable[[], Tokenizer]
    load_sampling: Callable[[], Mapping[str, Any]] = dict
    load_drafter: Callable[[], Mapping[str, Weight]] = dict
    """The tensors of its MTP block, which `tensors` leaves out."""

    def check_gains(self) -> None:
        """An unfinished download can have its full size, with zeros. Gains lie all over a file."""
        for name, tensor in self.tensors.items():
            if name.endswith("norm.weight") and isinstance(tensor, Tensor):
                gains = f32_values(tensor) + self.config.gain_offset
                if not np.isfinite(gains).all():
                    raise tensor.file.damaged(f"{tensor.name} holds NaN or infinity")
                if not gains.any():
                    raise tensor.file.damaged(f"{tensor.name} is all zeros; download it again")
