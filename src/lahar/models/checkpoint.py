"""A checkpoint, whatever format it came in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from lahar.models.config import Config
from lahar.models.files import MappedFile
from lahar.models.tokenizer import Tokenizer
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType
from lahar.protocol.graph.tensor_types import NUMPY_TYPES
from lahar.protocol.scattered import Scattered
from lahar.protocol.values import Array


@dataclass(frozen=True, eq=False)
class Tensor:
    """A run of bytes in a file. `name` is the one that the file uses."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    file: MappedFile
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block_elements * self.type.block_bytes

    @property
    def data(self) -> memoryview:
        return self.file.data[self.offset : self.offset + self.nbytes]

    def to_f32(self) -> Array:
        if self.type.is_quantised:
            raise ModelError(f"{self.file.path}: {self.name} must be a float, not {self.type.name}")
        if self.type is TensorType.BF16:
            return np.frombuffer(np.frombuffer(self.data, "<u2").astype("<u4") << 16, "<f4")
        return np.frombuffer(self.data, NUMPY_TYPES[self.type]).astype("<f4")


@dataclass(frozen=True, eq=False)
class Stack:
    """Tensors of one type and shape, which may lie in several files, as one of a higher rank."""

    name: str
    parts: tuple[Tensor, ...]

    @property
    def type(self) -> TensorType:
        return self.parts[0].type

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts), *self.parts[0].shape)

    @property
    def file(self) -> MappedFile:
        """Where it begins."""
        return self.parts[0].file

    @property
    def nbytes(self) -> int:
        return len(self.parts) * self.parts[0].nbytes

    @property
    def data(self) -> Scattered:
        return Scattered([part.data for part in self.parts])


Weight: TypeAlias = Tensor | Stack


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    tensors: Mapping[str, Weight]
    """Keyed by GGUF's names, such as "blk.0.attn_q.weight"."""
    tied_output: bool
    load_tokenizer: Callable[[], Tokenizer]

    def check_gains(self) -> None:
        """An unfinished download can have its full size, with zeros. Gains lie all over a file."""
        for name, tensor in self.tensors.items():
            if name.endswith("norm.weight") and isinstance(tensor, Tensor):
                gains = tensor.to_f32() + self.config.gain_offset
                if not np.isfinite(gains).all():
                    raise tensor.file.damaged(f"{tensor.name} holds NaN or infinity")
                if not gains.any():
                    raise tensor.file.damaged(f"{tensor.name} is all zeros; download it again")
