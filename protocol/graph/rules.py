"""What an op's signature is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, Shape
from lahar.protocol.graph.nodes import Param
from lahar.protocol.graph.tensor_types import TensorType

Params: TypeAlias = Mapping[str, Param]

F32 = frozenset({TensorType.F32})
I32 = frozenset({TensorType.I32})
MATRIX = frozenset(TensorType) - I32


@dataclass(frozen=True)
class Signature:
    operands: Mapping[str, frozenset[TensorType]]
    shape: Callable[..., Shape]
    """Takes the parameters and the operands. Raises `GraphError` if they do not fit."""
    flops_per_element: Callable[..., int]
    """Work per element of the first operand, given the KV depth and the operands."""
    defaults: Params = field(default_factory=dict)
    result_type: TensorType | None = TensorType.F32
    """None means the first operand's."""
    updates: int | None = None
    """The operand that the op changes in place, and that is also its result."""


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise GraphError(complaint)


def is_per_token(x: Buffer) -> None:
    require(len(x.shape) == 2 and x.axis == "tokens", f"{x} must be shaped ('tokens', width)")


def flops(count: int) -> Callable[..., int]:
    return lambda *_: count
