"""Quantised matrices times several tokens or more, decoded straight into cooperative matrices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lahar.worker.kernels.dispatch import Dispatch, Target, ceil_div, kernel
from lahar.worker.kernels.matmul import MAX_COLUMNS, round_to_f16
from lahar.worker.kernels.matrices import decoding_bytes
from lahar.worker.kernels.products import Product
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS
from lahar.worker.vulkan.memory import round_up

_LANES = 32
_TILE = 8
"""Pairs of rows, or tokens."""
_STRIDE_COLUMNS = 128
_TILE_SUMS_BYTES = 16 * _LANES
_STAGED_TOKEN_BYTES = 64
"""An octet of each block of a stride."""


@dataclass(frozen=True)
class Fragments:
    """See shaders/matmul_fragments.comp."""

    pair_tiles: int
    token_tiles: int
    pair_bands: int = 1
    token_bands: int = 1
    splits: int = 1
    unroll: int = 1
    ahead: bool = True
    staged: int = 0

    @property
    def subgroups(self) -> int:
        return self.pair_bands * self.token_bands * self.splits

    @property
    def tile_tokens(self) -> int:
        return _TILE * self.token_tiles * self.token_bands

    def padded_tokens(self, product: Product) -> int:
        return round_up(product.tokens, self.tile_tokens)

    def groups(self, product: Product) -> tuple[int, int, int]:
        across = ceil_div(product.tokens, self.tile_tokens)
        per_group = _TILE * self.pair_tiles * self.pair_bands
        return across, sum(ceil_div(pairs, per_group) for pairs in product.pairs), 1

    def for_rows_of(self, strides: int) -> "Fragments":
        unroll = 1 if strides % self.unroll else self.unroll
        return replace(self, unroll=unroll, splits=min(self.splits, strides // unroll))

    def fits(self, product: Product, target: Target) -> bool:
        device, columns = target.device, round_up(product.columns, _STRIDE_COLUMNS)
        shared_bytes = self.subgroups * self.token_tiles * _TILE_SUMS_BYTES * (self.splits > 1)
        shared_bytes += 2 * self.tile_tokens * self.staged * _STAGED_TOKEN_BYTES
        return (
            shared_bytes + decoding_bytes(product.types) <= device.max_shared_bytes
            and self.subgroups * _LANES <= device.max_threads
            and self.padded_tokens(product) * columns * 2 <= device.max_binding_bytes
            and max(self.groups(product)) <= MAX_GROUPS_PER_AXIS
        )

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        rounded = yield from round_to_f16(
            product, target, self.padded_tokens(product), _STRIDE_COLUMNS
        )
        skips_padding = product.skips_padding(self.tile_tokens)
        tokens = product.token_table(target, skips_padding)
        yield Dispatch(
            kernel(
                "matmul_fragments",
                self.subgroups * _LANES,
                **product.matrix_constants | product.epilogue_constants,
                **{name.upper(): value for name, value in vars(self).items()},
                PER_TOKEN=skips_padding,
            ),
            product.matrices | tokens | rounded | product.ending,
            self.groups(product),
            product.push,
            product.label,
        )


# By the most tokens that they suit.
VARIANTS = {
    8: (
        Fragments(1, 1, splits=8, unroll=2, ahead=False),
        Fragments(1, 1, splits=16, unroll=2, ahead=False),
        Fragments(1, 1, splits=16),
    ),
    16: (
        Fragments(1, 2, splits=8, unroll=2, ahead=False),
        Fragments(1, 2, splits=16),
        Fragments(2, 2, splits=4),
    ),
    32: (
        Fragments(1, 4, splits=8),
        Fragments(2, 4, splits=8),
        Fragments(2, 4, splits=4),
        Fragments(2, 4, splits=16),
    ),
    128: (
        Fragments(2, 8, splits=4),
        Fragments(2, 8, splits=8),
        Fragments(2, 8, pair_bands=2, splits=2),
    ),
    2**31: (
        Fragments(2, 8, pair_bands=4, staged=2),
        Fragments(2, 8, pair_bands=8, staged=4),
        Fragments(2, 8, pair_bands=2, splits=2),
    ),
}
# One workgroup of these fills a compute unit. With more tiles, they would spill.
_WIDE = [Fragments(2, n, pair_bands=8, staged=4) for n in range(8, 14)]
# Decoding the weights takes about as long as multiplying them by this many tiles of tokens.
_DECODING_TILES = 2.5


def fragment_variants(product: Product, target: Target) -> list[Fragments]:
    suited = next(variants for most, variants in VARIANTS.items() if product.tokens <= most)
    # Where shared memory is short, they stage half as much at a time.
    wide = (
        each if each.fits(product, target) else replace(each, staged=2)
        for each in _in_whole_waves(product, target)
    )
    return fitting_fragments(product, target, [*suited, *wide])


def _in_whole_waves(product: Product, target: Target) -> list[Fragments]:
    """Up to two with more tokens than the usual 64, if they would leave fewer units idle."""

    def cost(variant: Fragments) -> float:
        waves = ceil_div(math.prod(variant.groups(product)), target.compute_units)
        return waves * (variant.token_tiles + _DECODING_TILES)

    usual, *wider = _WIDE
    better = [each for each in wider if cost(each) < cost(usual) and product.tokens > 128]
    return sorted(better, key=cost)[:2]


def fitting_fragments(
    product: Product, target: Target, suited: Sequence[Fragments]
) -> list[Fragments]:
    strides = ceil_div(product.columns, _STRIDE_COLUMNS)
    if not (target.device.tile and target.device.fragments and product.types[0].is_quantised):
        return []
    if product.columns > MAX_COLUMNS:
        return []
    found = (variant.for_rows_of(strides) for variant in suited)
    return [variant for variant in found if variant.fits(product, target)]
