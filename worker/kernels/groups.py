"""What fusion finds: nodes that one kernel does together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import Self, TypeAlias

from lahar.protocol.graph import Node, OpType
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import f32_bits

_ACTIVATIONS = ("swiglu", "geglu", "clamped_swiglu")


class Epilogue(IntEnum):
    """See shaders/include/epilogue.glsl."""

    PLAIN = 0
    RESIDUAL = 1
    GATED = 2
    QKV = 3
    STACKED = 4


def activation_of(node: Node) -> dict[str, int]:
    """The constants of shaders/include/activations.glsl, for a node that has a gate."""
    params = params_of(node)
    name = params.get("activation", node.op)
    bounds = ("alpha", "limit") if name == "clamped_swiglu" else ()
    return {"ACTIVATION": _ACTIVATIONS.index(str(name))} | {
        bound.upper(): f32_bits(float(params[bound])) for bound in bounds
    }


@dataclass(frozen=True)
class Router:
    """How routes are picked. See shaders/include/topk.glsl."""

    operands: dict[str, str]
    """By binding."""
    constants: dict[str, int]

    @classmethod
    def of(cls, node: Node) -> Self:
        params, roles = params_of(node), ["logits", "route_scales"]
        constants = {"SCORING": int(params.get("over") == "all")}
        if node.op is OpType.SIGMOID_TOPK:
            roles.insert(1, "route_biases")
            constants = {name.upper(): int(params[name]) for name in ("groups", "active_groups")}
            constants["SCORING"] = 2 + int(params["renormalise"])
        operands = dict(zip(roles, node.inputs, strict=False))
        return cls(operands, constants | {"SCALED": "route_scales" in operands})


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
    options: dict[str, int] = field(default_factory=dict)
    """Constants for the epilogue."""
    biases: Sequence[str] = ()
    shares: str | None = None
    further_results: Sequence[str] = ()
    """Of the second and third matrices: caches, or rows for each token."""
    routes: str | None = None
    """With these, the matrices are stacks of experts."""
    gathers: bool = False
    router: Router | None = None
    """Where the routes come from, if they are yet to be picked."""

    @property
    def given(self) -> list[str | None]:
        """What must be in memory before it starts."""
        routing = self.router.operands.values() if self.router else [self.routes]
        return [self.x, *self.matrices, self.extra, *self.biases, self.shares, *routing]


class HeadStep(IntFlag):
    """See shaders/heads.comp."""

    BIAS = 1
    NORM = 2
    ROPE = 4
    CACHE = 8


@dataclass(frozen=True)
class HeadChain:
    """One buffer's way from its projection to attention."""

    x: str
    result: str
    steps: HeadStep
    bias: str | None
    gain: str | None


@dataclass(frozen=True)
class Heads:
    """Up to three chains, which agree on each of the settings that they have."""

    nodes: Sequence[Node]
    chains: Sequence[HeadChain]
    settings: dict[str, int | float | str | None]

    @property
    def given(self) -> list[str | None]:
        operands = (name for chain in self.chains for name in (chain.x, chain.bias, chain.gain))
        return [*operands, str(self.settings.get("frequencies", ""))]


@dataclass(frozen=True)
class Norm:
    """An RMS norm. Then perhaps an `add` or a gate with `extra`, and a `mul` by one number."""

    nodes: Sequence[Node]
    extra: str | None = None
    factor: str | None = None

    @property
    def given(self) -> list[str | None]:
        return [self.extra, self.factor]


@dataclass(frozen=True)
class Finished:
    """A batched matmul, a convolution or a pool. An add of `extra` and an activation may follow."""

    nodes: Sequence[Node]
    extra: str | None = None
    activation: str | None = None

    @property
    def given(self) -> list[str | None]:
        return [self.extra]


@dataclass(frozen=True)
class Alone:
    nodes: Sequence[Node]
    given: Sequence[str] = ()


Group: TypeAlias = Projection | Heads | Norm | Finished | Alone
