"""Typed buffers: what a graph's nodes read and write."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Literal, Self, TypeAlias, cast, get_args

from pydantic import AfterValidator, Field, model_validator

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.sizes import Size, canonical, names_in, value_of
from lahar.protocol.graph.tensor_types import TensorType
from lahar.protocol.values import Frozen, Name, Positive

MAX_RANK = 8

Axis: TypeAlias = Literal["tokens", "sampled", "slots", "sequences"]
"""A leading dimension that is sized at run time: a step's tokens, those of them that get an
output row, the token slots of a KV cache, or the sequences that have recurrent state."""

AXES = frozenset(get_args(Axis))

Shape: TypeAlias = tuple[Size, ...]
"""Besides numbers and an axis, it may have formulas of *named dimensions*, which inputs set."""
Extents: TypeAlias = Mapping[str, int]
"""The size of each axis and named dimension. "sequences" may be left out, and is then 1."""

_STATE_TYPES = {"slots": (TensorType.F16, TensorType.I32), "sequences": (TensorType.F32,)}


def _as_formula(text: str) -> str:
    try:
        if isinstance(found := canonical(text), int):
            raise ValueError(f"write {text!r} as a number")
    except GraphError as error:
        raise ValueError(str(error)) from None
    return found


_Formula: TypeAlias = Annotated[Name, AfterValidator(_as_formula)]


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
    shape: Annotated[tuple[Positive | _Formula, ...], Field(min_length=1, max_length=MAX_RANK)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The digest of a weight's bytes."""
    window: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    """A KV cache with a window keeps only so many of a sequence's last tokens."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if reserved := self.dimensions & AXES:
            raise ValueError(f"only the first dimension can be symbolic as {min(reserved)!r} is")
        if self.width % self.type.block_elements:
            raise ValueError(f"{self.type} rows are multiples of {self.type.block_elements} long")
        if (self.kind is BufferKind.WEIGHT) != (self.sha256 is not None):
            raise ValueError("weights, and only weights, have a sha256")
        if (self.kind is BufferKind.STATE) != (self.axis in _STATE_TYPES):
            raise ValueError("state, and only state, has 'slots' or 'sequences' as a dimension")
        if self.window and self.axis != "slots":
            raise ValueError("only a KV cache has a window")
        match self.kind:
            case BufferKind.WEIGHT | BufferKind.STATE if self.dimensions:
                raise ValueError(f"a {self.kind} has no named dimensions")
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
        return cast(Axis, self.shape[0]) if self.shape[0] in AXES else None

    @property
    def dimensions(self) -> set[str]:
        """The named ones that its shape depends on."""
        sizes = self.shape[self.axis is not None :]
        return {name for size in sizes if isinstance(size, str) for name in names_in(size)}

    def at(self, sizes: Extents, least: int = 0) -> Self:
        """With numbers for its named dimensions."""
        first = int(self.axis is not None)
        if all(isinstance(size, int) for size in self.shape[first:]):
            return self
        rest = (max(least, value_of(size, sizes)) for size in self.shape[first:])
        return self.model_copy(update={"shape": (*self.shape[:first], *rest)})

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
        return tuple(value_of(size, extents) for size in self.shape)

    def rows(self, extents: Extents) -> int:
        return math.prod(self.sized(extents)) // self.width

    def nbytes(self, extents: Extents) -> int:
        return self.rows(extents) * self.row_bytes

    def __str__(self) -> str:
        return f"{self.name!r} ({self.type} [{', '.join(map(str, self.shape))}])"
