"""What fusion finds: nodes that one matrix kernel does together."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from lahar.protocol.graph import Node


class Epilogue(IntEnum):
    """See shaders/include/epilogue.glsl."""

    PLAIN = 0
    RESIDUAL = 1
    GATED = 2
    QKV = 3
    STACKED = 4


@dataclass(frozen=True)
class Heads:
    """What comes between QKV's matrices and its rotations, and so takes a kernel of its own."""

    biases: Sequence[str]
    gains: Sequence[str]
    eps: float


@dataclass(frozen=True)
class Projection:
    """Up to three matrices times one x, perhaps after a norm, and what follows at once."""

    nodes: Sequence[Node]
    x: str
    matrices: Sequence[str]
    result: str
    epilogue: Epilogue = Epilogue.PLAIN
    extra: str | None = None
    """The residual, or the rotary frequencies."""
    gain: str | None = None
    eps: float = 0.0
    gelu: bool = False
    keys_and_values: Sequence[str] = ()
    """Caches, or rows for each token."""
    halves: bool = False
    heads: Heads | None = None
    routes: str | None = None
    """With these, the matrices are stacks of experts."""
    gathers: bool = False
    logits: str | None = None
    """Where the routes come from, if they are yet to be picked."""
    over_all: bool = False

    @property
    def written(self) -> list[str | None]:
        return [self.result, *self.keys_and_values, self.routes if self.logits else None]

    @property
    def given(self) -> list[str | None]:
        """What must be in memory before it starts, besides the logits."""
        heads = [*self.heads.biases, *self.heads.gains] if self.heads else []
        return [self.x, *self.matrices, self.extra, *heads, None if self.logits else self.routes]
