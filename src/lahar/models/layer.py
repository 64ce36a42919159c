"""The parts that blocks are made of."""

from collections.abc import Callable
from typing import TypeVar

from lahar.models.builder import Builder
from lahar.models.config import Experts
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer
from lahar.protocol.graph.nodes import Param
from lahar.protocol.values import Array

_Own = TypeVar("_Own")


class Layer:
    """Adds nodes to one layer. Names, of nodes and tensors alike, leave out its "blk.N."."""

    def __init__(self, model: Builder, index: int) -> None:
        self.model = model
        self.config = model.config
        self.index = index
        self.prefix = f"blk.{index}."

    def own(self, kind: type[_Own]) -> _Own:
        """The family's own settings."""
        assert isinstance(self.config.own, kind)
        return self.config.own

    def has(self, tensor: str) -> bool:
        return self.model.has(self.prefix + tensor)

    def rows_of(self, matrix: str) -> int:
        return self.model.rows_of(f"{self.prefix}{matrix}.weight")

    def matrix(self, name: str, *shape: int) -> Buffer:
        return self.model.matrix(f"{self.prefix}{name}.weight", *shape)

    def vector(
        self, tensor: str, *shape: int, change: Callable[[Array], Array] | None = None
    ) -> Buffer:
        return self.model.vector(self.prefix + tensor, *shape, change=change)

    def node(self, name: str, op: str, *operands: Buffer, **params: Param) -> Buffer:
        # A drafter comes after the last layer, and stays with the head.
        name, layer = self.prefix + name, self.index if self.index < self.config.layers else None
        return self.model.graph.apply(
            op, *operands, name=name, layer=layer, domain="gpu_compute", **params
        )

    def norm(self, name: str, x: Buffer, width: int | None = None, **params: Param) -> Buffer:
        """With a `width`, of each head."""
        gain = self.model.gain(f"{self.prefix}{name}.weight", width or x.width)
        return self.norm_by(name.removeprefix("attn_") if width else name, x, gain, **params)

    def norm_by(self, name: str, x: Buffer, gain: Buffer, **params: Param) -> Buffer:
        return self.node(name, "rms_norm_mul", x, gain, eps=self.config.norm_eps, **params)

    def project(
        self, name: str, x: Buffer, matrix: str, width: int, *, biased: bool = False
    ) -> Buffer:
        x = self.node(name, "dmmv", x, self.matrix(matrix, width, x.width))
        if not biased:
            return x
        return self.node(f"{name}_bias", "add", x, self.vector(f"{matrix}.bias", width))

    def feed_forward(self, x: Buffer, activation: str = "swiglu") -> Buffer:
        return self._gated(x, self.config.ffn or self.rows_of("ffn_gate"), activation, "", "")

    def shared_expert(self, x: Buffer) -> Buffer:
        return self._gated(x, self.rows_of("ffn_gate_shexp"), "swiglu", "shared_", "_shexp")

    @property
    def mixture(self) -> Experts:
        if self.config.experts is None:
            raise ModelError(
                f"this {self.config.family} model does not say how many experts it has"
            )
        return self.config.experts

    def route(self, x: Buffer, *scales: Buffer, biased: bool = False) -> Buffer:
        """Routes by a softmax."""
        logits = self.project("router", x, "ffn_gate_inp", self.mixture.count, biased=biased)
        over = "chosen" if self.mixture.renormalise else "all"
        return self.node(
            "routes", "softmax_topk", logits, *scales, count=self.mixture.active, over=over
        )

    def experts(
        self, x: Buffer, routes: Buffer | None = None, *, biased: bool = False, **activation: Param
    ) -> Buffer:
        routes, count, width = (
            routes or self.route(x),
            self.mixture.count,
            self.rows_of("ffn_gate_exps"),
        )

        def weights(rows: int, columns: int, *parts: str) -> list[Buffer]:
            stacks = [self.matrix(f"ffn_{part}_exps", count, rows, columns) for part in parts]
            return stacks + [
                self.vector(f"ffn_{p}_exps.bias", count, rows) for p in parts if biased
            ]

        gated = self.node(
            "experts", "moe_gate", x, routes, *weights(width, x.width, "gate", "up"), **activation
        )
        name = "experts_down" if self.prefix + "down" in self.model.graph.buffers else "down"
        return self.node(name, "moe_gather", gated, routes, *weights(x.width, width, "down"))

    def _gated(self, x: Buffer, width: int, activation: str, prefix: str, suffix: str) -> Buffer:
        gate = self.project(f"{prefix}gate", x, f"ffn_gate{suffix}", width)
        up = self.project(f"{prefix}up", x, f"ffn_up{suffix}", width)
        gated = self.node(prefix + activation, activation, gate, up)
        return self.project(f"{prefix}down", gated, f"ffn_down{suffix}", x.width)
