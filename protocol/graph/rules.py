"""What an op's signature is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, Shape
from lahar.protocol.graph.nodes import Param
from lahar.protocol.graph.tensor_types import TensorType

Params: TypeAlias = Mapping[str, Any]

F32 = frozenset({TensorType.F32})
I32 = frozenset({TensorType.I32})
MATRIX = frozenset(TensorType) - I32

_MAX_F32 = 3.4e38


@dataclass(frozen=True)
class Signature:
    operands: Mapping[str, frozenset[TensorType]]
    shape: Callable[..., Shape]
    """Takes the parameters and the operands. Raises `GraphError` if they do not fit."""
    flops_per_element: Callable[..., int]
    """Work per element of the first operand, given the KV depth and the operands."""
    defaults: Params = field(default_factory=dict)
    result_type: TensorType | Callable[..., TensorType] | None = TensorType.F32
    """None means the first operand's. A function takes what `shape` does."""
    updates: int | None = None
    """The operand that the op changes in place, and that is also its result."""
    optional: int = 0
    """How many of the last operands may be left out, all together."""
    is_variadic: bool = False
    """Whether they may be left out one by one."""
    work: Callable[..., int] | None = None
    """In place of `flops_per_element`: all of it, given the parameters and then the sized shapes of
    the result and the operands."""


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise GraphError(complaint)


def is_per_token(x: Buffer) -> None:
    require(len(x.shape) == 2 and x.axis == "tokens", f"{x} must be shaped ('tokens', width)")


def is_in_range(params: Params, name: str, lowest: float = -_MAX_F32) -> None:
    value = params[name]
    assert not isinstance(value, str)
    require(abs(value) <= _MAX_F32, f"{name} is too large for f32")
    require(value >= lowest, f"{name} cannot be {f'below {lowest:g}' if lowest else 'negative'}")


def is_one_of(params: Params, name: str, *choices: Param) -> None:
    require(params[name] in choices, f"{name} is {' or '.join(map(repr, choices))}")


def is_vector(buffer: Buffer, length: int, each: str) -> None:
    require(buffer.shape == (length,), f"{buffer} must have one entry for each {each}")


def flops(count: int) -> Callable[..., int]:
    return lambda *_: count
