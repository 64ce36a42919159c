"""A checkpoint, whatever format it came in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType
from lahar.protocol.graph.tensor_types import NUMPY_TYPES
from lahar.protocol.values import Array
from lahar.scheduler.models.files import MappedFile
from lahar.scheduler.models.tokenizer import Tokenizer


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
class Config:
    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary_size: int
    context_length: int
    norm_eps: float
    rope_frequencies: Array
    """Radians per position for each pair in a head, with any scaling applied."""
    rope_style: Literal["halves", "pairs"]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    tensors: Mapping[str, Tensor]
    """Keyed by GGUF's names, such as "blk.0.attn_q.weight"."""
    tied_output: bool
    load_tokenizer: Callable[[], Tokenizer]
