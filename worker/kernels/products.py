"""A projection, or one slice of it, in the terms of the matrix kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

from lahar.protocol.graph import TensorType
from lahar.worker.kernels.dispatch import Operand, Target, ceil_div
from lahar.worker.kernels.fusion import Epilogue, Projection
from lahar.worker.kernels.matrices import TYPE_CODES


@dataclass(frozen=True)
class Product:
    epilogue: Epilogue
    types: tuple[TensorType, ...]
    rows: tuple[int, ...]
    columns: int
    tokens: int
    per_token: bool
    """Whether the rows of x are the step's tokens."""
    source: dict[str, Operand]
    """Bindings for x and its norm."""
    matrices: dict[str, Operand]
    ending: dict[str, Operand]
    """Bindings for the epilogue."""
    rotary: dict[str, int]
    push: dict[str, float]

    @property
    def has_norm(self) -> bool:
        return "gain" in self.source

    @property
    def problem(self) -> str:
        parts = "+".join(f"{type}:{rows}" for type, rows in zip(self.types, self.rows, strict=True))
        norm = "norm " if self.has_norm else ""
        return f"{norm}{self.label} {parts} x{self.columns} tokens={self.tokens}"

    @property
    def label(self) -> str:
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
        codes = {f"TYPE{part}": TYPE_CODES[type] for part, type in enumerate(self.types)}
        return {"COLUMNS": self.columns, **codes, **self.row_constants}

    @property
    def epilogue_constants(self) -> dict[str, int]:
        return {"EPILOGUE": int(self.epilogue), **self.rotary, **self.row_constants}


def products_of(projection: Projection, target: Target) -> Iterator[Product]:
    x = target.buffers[projection.x]
    source = {"x": projection.x, "gain": projection.gain}
    caches = dict(zip(("keys", "values"), projection.caches, strict=False))
    ending = _operands(target, {"result": projection.result, "extra": projection.extra, **caches})
    rotary = {}
    if projection.epilogue is Epilogue.QKV and projection.extra:
        ending["tokens"] = target.table("tokens")
        rotary = {"HEAD_DIM": 2 * target.elements(projection.extra), "HALVES": projection.halves}
    for parts in zip(*map(target.slices, projection.matrices), strict=True):
        yield Product(
            epilogue=projection.epilogue,
            types=tuple(target.buffers[name].type for name in projection.matrices),
            rows=tuple(rows for _, _, rows in parts),
            columns=x.width,
            tokens=target.rows(x.name),
            per_token=x.shape == ("tokens", x.width),
            source=_operands(target, source),
            matrices={f"matrix{index}": part[0] for index, part in enumerate(parts)},
            ending=ending,
            rotary=rotary,
            push={
                "token_count": target.rows(x.name),
                "padded_tokens": 0,
                "first_row": parts[0][1],
                "result_width": target.buffers[projection.result].width,
                "eps": projection.eps,
            },
        )


def _operands(target: Target, names: dict[str, str | None]) -> dict[str, Operand]:
    return {binding: target.operand(name) for binding, name in names.items() if name}
