"""A projection, or one slice of it, in the terms of the matrix kernels."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from lahar.protocol.graph import BufferKind, TensorType
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, ceil_div
from lahar.worker.kernels.groups import Epilogue, Projection
from lahar.worker.kernels.matrices import experts_in, type_constants

Rounding: TypeAlias = Generator[Dispatch, None, dict[str, Operand]]
"""Yields any dispatch that rounds x, and returns the bindings that it writes."""


@dataclass(frozen=True)
class Routing:
    experts: int
    count: int
    routes: Operand
    gathers: bool
    router: dict[str, Operand]
    """Bindings for picking the routes, if that is yet to be done."""
    picking: dict[str, int]
    """And its constants."""

    @property
    def constants(self) -> dict[str, int]:
        return {"ROUTES": self.count, "EXPERTS": self.experts}


@dataclass(frozen=True)
class Product:
    epilogue: Epilogue
    types: tuple[TensorType, ...]
    rows: tuple[int, ...]
    columns: int
    tokens: int
    x_rows: int
    """As many as `tokens`, unless those are routes."""
    per_token: bool
    """Whether the rows of x are the step's tokens."""
    source: dict[str, Operand]
    """Bindings for x and its norm."""
    matrices: dict[str, Operand]
    ending: dict[str, Operand]
    """Bindings for the epilogue."""
    options: dict[str, int]
    """Constants for the epilogue, and for routing."""
    push: dict[str, float]
    routing: Routing | None = None
    sorting: dict[str, Operand] = field(default_factory=dict)
    """The tables that moe_sort writes, if the tokens are sorted routes."""
    share: int = 1
    """The routes that read each row of x."""

    @property
    def has_norm(self) -> bool:
        return "gain" in self.source

    @property
    def problem(self) -> str:
        parts = "+".join(f"{type}:{rows}" for type, rows in zip(self.types, self.rows, strict=True))
        norm = "norm " if self.has_norm else ""
        routed = f" {self.routing.count} of {self.routing.experts}" if self.routing else ""
        return f"{norm}{self.label} {parts} x{self.columns}{routed} tokens={self.tokens}"

    @property
    def label(self) -> str:
        if self.routing:
            return "moe_gather" if self.routing.gathers else "moe_gate"
        return self.epilogue.name.lower()

    @property
    def pairs(self) -> tuple[int, ...]:
        """The pairs of results in each part, as the epilogue counts them."""
        if self.epilogue is Epilogue.GATED:
            return self.rows[:1]
        return tuple(ceil_div(rows, 2) for rows in self.rows)

    @property
    def row_constants(self) -> dict[str, int]:
        return {f"ROWS{part}": rows for part, rows in enumerate(self.rows)}

    @property
    def matrix_constants(self) -> dict[str, int]:
        return {"COLUMNS": self.columns, **type_constants(self.types), **self.row_constants}

    @property
    def epilogue_constants(self) -> dict[str, int]:
        return {"EPILOGUE": int(self.epilogue), **self.options, **self.row_constants}

    def skips_padding(self, tokens_at_once: int) -> bool:
        """Whether some workgroups may have no live token."""
        return bool(self.sorting) or (self.per_token and self.x_rows > tokens_at_once)

    def token_table(self, target: Target, skips_padding: bool) -> dict[str, Operand]:
        """The binding that tells a kernel which of its tokens are live."""
        if self.sorting:
            return {"tokens": self.sorting["sorted"]}
        return {"tokens": target.table("tokens")} if skips_padding else {}


def products_of(
    projection: Projection, target: Target, result: Operand | None = None
) -> Iterator[Product]:
    """`result` stands in for the projection's own."""
    x = target.buffers[projection.x]
    types = tuple(target.buffers[name].type for name in projection.matrices)
    source = target.operands({"x": projection.x, "gain": projection.gain})
    further = dict(zip(("keys", "values"), projection.further_results, strict=False))
    biases = {f"bias{part}": name for part, name in enumerate(projection.biases)}
    ending = target.operands(
        {"extra": projection.extra, "shares": projection.shares, **further, **biases}
    )
    ending["result"] = result or target.operand(projection.result)
    options = projection.options | {"BIASED": bool(biases), "SHARED": bool(projection.shares)}
    if further:
        options["CACHED"] = target.buffers[further["keys"]].kind is BufferKind.STATE
    if projection.epilogue is Epilogue.QKV and projection.extra:
        ending["tokens"] = target.table("tokens", further["keys"])
        options["HEAD_DIM"] = 2 * target.elements(projection.extra)
    routing = _routing(projection, target)
    leading = x.shape[: -2 if projection.gathers else -1]
    tokens = target.rows(x.name) // (routing.count if routing and routing.gathers else 1)
    for parts in zip(*map(target.slices, projection.matrices), strict=True):
        yield Product(
            epilogue=projection.epilogue,
            types=types,
            rows=tuple(rows for _, _, rows in parts),
            columns=x.width,
            tokens=tokens,
            x_rows=tokens,
            per_token=leading == ("tokens",),
            source=source,
            matrices={f"matrix{index}": part[0] for index, part in enumerate(parts)}
            | target.grid(types),
            ending=ending,
            options=options,
            push={
                "token_count": tokens,
                "padded_tokens": 0,
                "first_row": parts[0][1],
                "result_width": target.buffers[projection.result].width,
                "eps": projection.eps,
            },
            routing=routing,
        )
        routing = routing and replace(routing, router={})


def _routing(projection: Projection, target: Target) -> Routing | None:
    if not projection.routes:
        return None
    return Routing(
        experts=experts_in(target.buffers[projection.matrices[0]]),
        count=int(target.buffers[projection.routes].shape[-2]),
        routes=target.operand(projection.routes),
        gathers=projection.gathers,
        router=target.operands(projection.router.operands if projection.router else {}),
        picking=projection.router.constants if projection.router else {},
    )


def rounded_once(rounding: Dispatch, target: Target) -> Rounding:
    first, is_new = target.shared(rounding)
    if is_new:
        yield rounding
    assert first.kernel
    return {name: first.bindings[name] for name in first.kernel.shader.writes}
