"""Matrices times many tokens, on cooperative matrices."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from lahar.protocol.graph import TensorType
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    Temp,
    ceil_div,
    kernel,
    long_x,
    long_y,
)
from lahar.worker.kernels.matrices import decoding_bytes
from lahar.worker.kernels.products import Product, Rounding, rounded_once
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS
from lahar.worker.vulkan.memory import round_up
from lahar.worker.vulkan.pipelines import Kernel

_Tiling: TypeAlias = tuple[int, int, int, int, int, int]

_MAX_SPLITS = 16
MAX_COLUMNS = 2**16
_FINISH_PAIRS_EACH = 4

# By the most tokens that they suit. A workgroup's rows, tokens and stride; a subgroup's rows and
# tokens; and the workgroups per compute unit that splitting the columns aims for.
TILINGS = {
    16: ((64, 16, 128, 16, 16, 4), (128, 16, 64, 32, 16, 4)),
    32: ((64, 32, 128, 16, 32, 4), (128, 32, 64, 32, 32, 4)),
    64: ((128, 64, 64, 32, 64, 2), (64, 64, 64, 32, 32, 4)),
    2**31: ((128, 128, 64, 64, 64, 2), (128, 128, 64, 32, 64, 1), (128, 256, 32, 64, 64, 1)),
}
# With few registers, more subgroups share the loading.
LEAN_TILINGS = {
    16: ((128, 16, 32, 16, 16, 4), (64, 16, 32, 16, 16, 4)),
    32: ((128, 32, 32, 16, 32, 4), (128, 32, 64, 16, 16, 4)),
    2**31: ((128, 128, 32, 16, 32, 2), (128, 64, 32, 16, 32, 2)),
}
_SMALLEST = (32, 16, 32, 16, 16, 2)


@dataclass(frozen=True)
class Tiled:
    """A way whose workgroups each write a tile of partial sums, for matmul_finish."""

    group_rows: int
    group_tokens: int
    stride: int
    splits: int = field(default=1, kw_only=True)

    @property
    def tile_tokens(self) -> int:
        return self.group_tokens

    def padded_tokens(self, product: Product) -> int:
        return round_up(product.tokens, self.group_tokens)

    def partial_bytes(self, product: Product) -> int:
        return self.splits * self.padded_tokens(product) * sum(product.rows) * 4

    def groups(self, product: Product) -> tuple[int, int, int]:
        row_groups = sum(ceil_div(rows, self.group_rows) for rows in product.rows)
        return ceil_div(product.tokens, self.group_tokens), row_groups, self.splits

    def split(self, product: Product, groups: int) -> Self:
        """With its columns split to give about so many workgroups."""
        across, down, _ = self.groups(product)
        splits = min(groups // (across * down), _MAX_SPLITS, product.columns // (4 * self.stride))
        return replace(self, splits=max(1, splits))

    def fits(self, product: Product, target: Target) -> bool:
        return (
            product.columns % self.stride == 0
            and self.partial_bytes(product) <= target.device.max_binding_bytes
            and max(self.groups(product)) <= MAX_GROUPS_PER_AXIS
        )

    def _multiplied(
        self,
        shader: Kernel,
        x: dict[str, Operand],
        product: Product,
        target: Target,
        scaling: dict[str, Operand],
    ) -> Iterator[Dispatch]:
        """`shader` has only the constants of its own. `scaling` is what matmul_finish undoes."""
        push = product.push | {"padded_tokens": self.padded_tokens(product)}
        partials: dict[str, Operand] = {"partials": Temp(self.partial_bytes(product))}
        skips_padding = product.skips_padding(self.group_tokens)
        yield Dispatch(
            kernel(
                shader.name,
                shader.threads,
                **dict(shader.constants) | product.matrix_constants,
                GROUP_ROWS=self.group_rows,
                GROUP_TOKENS=self.group_tokens,
                STRIDE=self.stride,
                SPLITS=self.splits,
                PER_TOKEN=skips_padding,
                SORTED=bool(product.sorting),
            ),
            product.matrices | product.token_table(target, skips_padding) | x | partials,
            self.groups(product),
            push,
            product.label,
        )
        threads = target.threads(256)
        each = _FINISH_PAIRS_EACH if product.tokens >= target.compute_units else 1
        constants = product.epilogue_constants | {"SCALED": bool(scaling)}
        yield Dispatch(
            kernel("matmul_finish", threads, **constants, SPLITS=self.splits, PAIRS_EACH=each),
            product.token_table(target, False) | product.ending | partials | scaling,
            long_y(ceil_div(sum(product.pairs), threads * each), product.tokens),
            push,
        )


@dataclass(frozen=True)
class Matmul(Tiled):
    """See shaders/matmul_tiles.comp."""

    subgroup_rows: int
    subgroup_tokens: int

    @property
    def subgroups(self) -> int:
        return self.group_rows * self.group_tokens // (self.subgroup_rows * self.subgroup_tokens)

    def fits(self, product: Product, target: Target) -> bool:
        device = target.device
        shared_bytes = (self.group_rows + self.group_tokens) * (self.stride + 8) * 2
        sums_each = self.subgroup_rows * self.subgroup_tokens // device.subgroup_size
        return (
            super().fits(product, target)
            and shared_bytes + decoding_bytes(product.types) <= device.max_shared_bytes
            and self.subgroups * device.subgroup_size <= device.max_threads
            and 2 * sums_each < device.registers
            and self.padded_tokens(product) * product.columns * 2 <= device.max_binding_bytes
        )

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        x = yield from round_to_f16(product, target, self.padded_tokens(product))
        device, scaling = target.device, {"factors": x.pop("factors")}
        shader = kernel(
            "matmul_tiles",
            self.subgroups * device.subgroup_size,
            TILE=device.tile,
            HEIGHT=device.tile_height,
            ROW_TILES=self.subgroup_rows // device.tile,
            TOKEN_TILES=self.subgroup_tokens // device.tile_height,
        )
        yield from self._multiplied(shader, x, product, target, scaling)


def round_to_f16(product: Product, target: Target, padded_tokens: int, stride: int = 0) -> Rounding:
    """With a `stride`, in the order that matmul_fragments reads."""
    columns = round_up(product.columns, stride or 1)
    threads = target.threads(1024 if product.x_rows < target.compute_units else 256)
    rounded, factors = Temp(padded_tokens * columns * 2), Temp(product.tokens * 4)
    places = {"places": product.sorting["places"]} if product.sorting else {}
    rounding = Dispatch(
        kernel(
            "round_f16",
            threads,
            COLUMNS=product.columns,
            NORM=product.has_norm,
            FRAGMENTS=bool(stride),
            SORTED=bool(places),
            SHARE=product.share,
        ),
        product.source | places | {"rounded": rounded, "factors": factors},
        long_x(product.x_rows),
        product.push | {"token_count": product.x_rows},
    )
    return rounded_once(rounding, target)


def matmul_variants(product: Product, target: Target) -> list[Matmul]:
    """None for f32 matrices, whose users expect f32 arithmetic."""
    tile = target.device.tile
    if not tile or TensorType.F32 in product.types or product.columns > MAX_COLUMNS:
        return []
    if any(rows % tile for rows in product.rows):
        return []
    table = LEAN_TILINGS if target.device.has_few_registers else TILINGS
    suited = next(tilings for most, tilings in table.items() if product.tokens <= most)
    tilings: tuple[_Tiling, ...] = (*suited, _SMALLEST)
    if target.device.kind == "software":
        # Lavapipe's compile time grows faster than the tiles in a subgroup's share: to minutes.
        tilings = ((32, 16, 32, tile, tile, 2),)
    found = [Matmul(*each[:5]).split(product, each[5] * target.compute_units) for each in tilings]
    fitting = [variant for variant in found if variant.fits(product, target)]
    return [variant for variant in fitting if variant is not found[-1]] or fitting
