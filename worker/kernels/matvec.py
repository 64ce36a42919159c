"""Matrices times a few tokens. It is also the fallback for any number, on any device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lahar.protocol.graph.expert_signatures import MAX_EXPERTS, MAX_ROUTES
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    Temp,
    ceil_div,
    floor_power_of_two,
    kernel,
    long_x,
    long_y,
)
from lahar.worker.kernels.matrices import decoding_bytes
from lahar.worker.kernels.products import Product, Rounding, rounded_once
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS

_MAX_TOKENS_AT_ONCE = 8
_ROUNDED_BLOCK_BYTES = 32 + 8
_ROUTING_BYTES = 4 * (MAX_EXPERTS // 2 + MAX_ROUTES)


class Recipe(NamedTuple):
    threads: int
    unroll: int
    pairs: int = 1
    waves: int = 0
    """Workgroups per compute unit. 0 is as many as it takes."""
    subgroups: int = 1
    """In a team. Several keep a large GPU busy on a matrix with few rows."""
    rounds_x: bool = False
    ahead: bool = False
    by_quad: bool = False


ONE_TOKEN_INT8 = (
    Recipe(512, 2, rounds_x=True),
    Recipe(512, 4, rounds_x=True),
    Recipe(1024, 2, rounds_x=True),
    Recipe(256, 4, waves=4, rounds_x=True),
    Recipe(128, 4),
)
FEW_TOKENS_INT8 = (Recipe(128, 2), Recipe(64, 2), Recipe(256, 1, pairs=2))
FLOAT = (
    Recipe(256, 4),
    Recipe(256, 1, subgroups=2),
    Recipe(256, 2, subgroups=2, ahead=True),
    Recipe(256, 1, subgroups=4),
    Recipe(256, 2, subgroups=8),
)
QUANTISED_FLOAT = (
    Recipe(128, 1, pairs=2, by_quad=True),
    Recipe(256, 1, by_quad=True),
    Recipe(256, 1, pairs=2, subgroups=4, by_quad=True),
    Recipe(256, 1),
)
MANY_TOKENS_FLOAT = (Recipe(256, 4), Recipe(128, 1, pairs=2))
# Loads are what a software device pays for. Sharing x among more rows repays the longer compile
# from this many weights on.
SOFTWARE = (Recipe(64, 1, pairs=4),)
_SOFTWARE_WEIGHTS = 2**18


@dataclass(frozen=True)
class Matvec:
    """See shaders/include/matvec.glsl."""

    int8: bool
    rounds_x: bool
    threads: int
    team: int
    pairs: int
    tokens: int
    rounds: int
    unroll: int
    ahead: bool
    by_quad: bool

    @property
    def tile_tokens(self) -> int:
        return self.tokens

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        source = product.source
        constants = {"AHEAD": self.ahead, "BY_QUAD": self.by_quad}
        if self.int8:
            constants = {"ROUNDS_X": self.rounds_x, "COHERENT": target.device.sinks_loads}
        if self.int8 and not self.rounds_x:
            source = yield from round_to_int8(product, target)
        elif self.by_quad:
            source = yield from arrange_f32(product, target, by_quad=True)
        skips_padding = product.skips_padding(self.tokens)
        tokens = product.token_table(target, skips_padding)
        per_group = self.threads // self.team * self.pairs * self.rounds
        yield Dispatch(
            kernel(
                "matvec_int8" if self.int8 else "matvec_float",
                self.threads,
                **product.matrix_constants | product.epilogue_constants | constants,
                TEAM=self.team,
                PAIRS=self.pairs,
                TOKENS=self.tokens,
                ROUNDS=self.rounds,
                UNROLL=self.unroll,
                NORM="gain" in source,
                PER_TOKEN=skips_padding,
            ),
            product.matrices | source | tokens | product.ending,
            long_y(
                sum(ceil_div(pairs, per_group) for pairs in product.pairs),
                ceil_div(product.tokens, self.tokens),
            ),
            product.push,
            product.label,
        )


def matvec_variants(
    product: Product,
    target: Target,
    at_once: int = _MAX_TOKENS_AT_ONCE,
    one_token_int8: Sequence[Recipe] = ONE_TOKEN_INT8,
) -> Iterator[Matvec]:
    device = target.device
    is_quantised = product.types[0].is_quantised
    int8 = is_quantised and device.int8_dot
    lanes = target.lanes
    # The code for three matrices takes more registers than that for any one of them.
    is_tight = device.has_few_registers and len(product.types) > 2
    tokens = min(product.tokens, at_once // 2 if is_tight else at_once)
    units = ceil_div(product.columns, 32 if is_quantised else 8)
    own_x_bytes = units * _ROUNDED_BLOCK_BYTES + 12 * device.max_threads // lanes
    own_x_bytes += _ROUTING_BYTES + decoding_bytes(product.types)
    can_round_x = int8 and tokens == 1 and own_x_bytes <= device.max_shared_bytes
    table: Sequence[Recipe] = (
        FLOAT if not int8 else one_token_int8 if tokens == 1 else FEW_TOKENS_INT8
    )
    if not int8 and product.tokens > _MAX_TOKENS_AT_ONCE * 4:
        table = MANY_TOKENS_FLOAT
    if is_quantised and not int8 and device.kind != "software":
        table = QUANTISED_FLOAT
    is_large = sum(product.rows) * product.columns >= _SOFTWARE_WEIGHTS
    if device.kind == "software" and is_large and not int8:
        table = SOFTWARE
    for recipe in table:
        if recipe.rounds_x != can_round_x and (recipe.rounds_x or is_tight):
            continue
        threads, pairs = target.threads(recipe.threads), recipe.pairs
        if device.has_few_registers and (tokens > 1 or pairs > 2):
            pairs = 1
        useful = max(
            floor_power_of_two(units), min(lanes, floor_power_of_two(2 * pairs * tokens - 1))
        )
        team = min(lanes * recipe.subgroups, useful, threads)
        groups = recipe.waves * target.compute_units or MAX_GROUPS_PER_AXIS - len(product.pairs)
        rounds = ceil_div(sum(product.pairs), threads // team * pairs * groups)
        unroll = min(recipe.unroll, ceil_div(units, team))
        if device.has_few_registers:
            unroll = min(unroll, 2 if tokens == rounds == 1 and not is_tight else 1)
        yield Matvec(
            *(int8, recipe.rounds_x, threads, team, pairs, tokens, rounds, unroll),
            *(recipe.ahead, recipe.by_quad),
        )


def round_to_int8(product: Product, target: Target) -> Rounding:
    blocks = product.columns // 32
    rounded: dict[str, Operand] = {
        "rounded": Temp(product.x_rows * product.columns),
        "factors": Temp(product.x_rows * blocks * 8),
    }
    threads = target.threads(256)
    groups = ceil_div(blocks * min(8, target.device.subgroup_size), threads)
    rounding = Dispatch(
        kernel("round_int8", threads, COLUMNS=product.columns, NORM=product.has_norm),
        product.source | rounded,
        long_y(groups, product.x_rows),
        product.push | {"token_count": product.x_rows},
    )
    return rounded_once(rounding, target)


def arrange_f32(product: Product, target: Target, by_quad: bool) -> Rounding:
    """Returns the binding `x`, with any norm applied."""
    constants = {"COLUMNS": product.columns, "NORM": product.has_norm, "BY_QUAD": by_quad}
    arranging = Dispatch(
        kernel("arrange_f32", target.threads(min(1024, product.columns // 4)), **constants),
        product.source | {"result": Temp(product.x_rows * product.columns * 4)},
        long_x(product.x_rows),
        product.push | {"token_count": product.x_rows},
    )
    return {"x": (yield from rounded_once(arranging, target))["result"]}
