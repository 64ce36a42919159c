"""Typed buffers: what a graph's nodes read and write."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from lahar.protocol.graph.tensor_types import TensorType
from lahar.protocol.values import Frozen, Name, Positive

MAX_RANK = 8

Axis: TypeAlias = Literal["tokens", "sampled", "slots", "sequences"]
"""A leading dimension that is sized at run time: a step's tokens, those of them that get an
output row, the token slots of a KV cache, or the sequences that have recurrent state."""

Shape: TypeAlias = tuple[int | Axis, ...]
Extents: TypeAlias = Mapping[Axis, int]
"""The size of each axis. "sequences" may be left out, and is then 1."""

_STATE_TYPES = {"slots": (TensorType.F16, TensorType.I32), "sequences": (TensorType.F32,)}


class BufferKind(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ACTIVATION = "activation"
    STATE = "state"


class Buffer(Frozen):
    """A named tensor. Ops see it as rows of `width` elements."""

    name: Name
    kind: BufferKind
    type: TensorType
    shape: Annotated[tuple[Positive | Axis, ...], Field(min_length=1, max_length=MAX_RANK)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The digest of a weight's bytes."""
    window: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    """A KV cache with a window keeps only so many of a sequence's last tokens."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(isinstance(size, str) for size in self.shape[1:]):
            raise ValueError("only the first dimension can be symbolic")
        if self.width % self.type.block_elements:
            raise ValueError(f"{self.type} rows are multiples of {self.type.block_elements} long")
        if (self.kind is BufferKind.WEIGHT) != (self.sha256 is not None):
            raise ValueError("weights, and only weights, have a sha256")
        if (self.kind is BufferKind.STATE) != (self.axis in _STATE_TYPES):
            raise ValueError("state, and only state, has 'slots' or 'sequences' as a dimension")
        if self.window and self.axis != "slots":
            raise ValueError("only a KV cache has a window")
        match self.kind:
            case BufferKind.WEIGHT if self.axis:
                raise ValueError("a weight has a fixed shape")
            case BufferKind.STATE if (
                self.type not in _STATE_TYPES[str(self.axis)] or len(self.shape) != 2
            ):
                raise ValueError(
                    "state is f16, or i32 if compressed, shaped ('slots', width); "
                    "or f32, shaped ('sequences', width)"
                )
            case BufferKind.INPUT if self.axis == "sampled":
                raise ValueError("an input has a fixed shape or one row per token")
            case BufferKind.INPUT | BufferKind.OUTPUT | BufferKind.ACTIVATION:
                if self.type not in (TensorType.F32, TensorType.I32):
                    raise ValueError(f"an {self.kind} is f32 or i32")
        return self

    @property
    def axis(self) -> Axis | None:
        return self.shape[0] if isinstance(self.shape[0], str) else None

    @property
    def width(self) -> int:
        """Elements in a row. A buffer shaped ('tokens',) has one."""
        return self.shape[-1] if isinstance(self.shape[-1], int) else 1

    @property
    def row_bytes(self) -> int:
        return self.width // self.type.block_elements * self.type.block_bytes

    @property
    def is_recurrent(self) -> bool:
        return self.shape[0] == "sequences"

    def sized(self, extents: Extents) -> tuple[int, ...]:
        if self.is_recurrent:
            return extents.get("sequences", 1), self.width
        return tuple(extents[size] if isinstance(size, str) else size for size in self.shape)

    def rows(self, extents: Extents) -> int:
        return math.prod(self.sized(extents)) // self.width

    def nbytes(self, extents: Extents) -> int:
        return self.rows(extents) * self.row_bytes

    def __str__(self) -> str:
        return f"{self.name!r} ({self.type} [{', '.join(map(str, self.shape))}])"
