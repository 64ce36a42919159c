"""Matrices times a few tokens. It is also the fallback for any number, on any device."""

from collections.abc import Iterator
from dataclasses import dataclass

from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    Temp,
    ceil_div,
    floor_power_of_two,
    kernel,
    long_y,
)
from lahar.worker.kernels.products import Product
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS

_MAX_TOKENS_AT_ONCE = 8
_ROUNDED_BLOCK_BYTES = 32 + 8

# Threads, workgroups per compute unit (0: as many as it takes), pairs, unroll, rounds its own x.
ONE_TOKEN_INT8 = (
    (256, 4, 1, 2, True),
    (512, 1, 1, 4, True),
    (512, 2, 1, 2, True),
    (128, 0, 1, 4, False),
)
FEW_TOKENS_INT8 = ((128, 0, 1, 2, False), (128, 0, 2, 1, False), (128, 0, 2, 2, False))
FLOAT = ((128, 0, 1, 4, False), (256, 0, 1, 8, False), (128, 0, 2, 4, False))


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

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        source = product.source
        constants = {"ROUNDS_X": self.rounds_x} if self.int8 else {}
        if self.int8 and not self.rounds_x:
            source, rounding = _round_to_int8(product, target)
            yield rounding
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
            ),
            product.matrices | source | product.ending,
            long_y(
                sum(ceil_div(pairs, per_group) for pairs in product.pairs),
                ceil_div(product.tokens, self.tokens),
            ),
            product.push,
            product.label,
        )


def matvec_variants(product: Product, target: Target) -> Iterator[Matvec]:
    device = target.device
    is_quantised = product.types[0].is_quantised
    int8 = is_quantised and device.int8_dot
    lanes = min(device.subgroup_size, 64)
    tokens = min(product.tokens, _MAX_TOKENS_AT_ONCE, lanes)
    units = ceil_div(product.columns, 32 if is_quantised else 8)
    own_x_bytes = units * _ROUNDED_BLOCK_BYTES + 4 * device.max_threads // lanes
    table = FLOAT if not int8 else ONE_TOKEN_INT8 if tokens == 1 else FEW_TOKENS_INT8
    for wanted_threads, waves, pairs, unroll, rounds_x in table:
        team = min(
            lanes, max(floor_power_of_two(units), floor_power_of_two(2 * pairs * tokens - 1))
        )
        if pairs * tokens > team or (rounds_x and own_x_bytes > device.max_shared_bytes):
            continue
        threads = target.threads(wanted_threads)
        groups = waves * target.compute_units or MAX_GROUPS_PER_AXIS - len(product.pairs)
        rounds = ceil_div(sum(product.pairs), threads // team * pairs * groups)
        unroll = min(unroll, ceil_div(units, team))
        yield Matvec(int8, rounds_x, threads, team, pairs, tokens, rounds, unroll)


def _round_to_int8(product: Product, target: Target) -> tuple[dict[str, Operand], Dispatch]:
    blocks = product.columns // 32
    rounded: dict[str, Operand] = {
        "rounded": Temp(product.tokens * product.columns),
        "factors": Temp(product.tokens * blocks * 8),
    }
    threads = target.threads(256)
    groups = ceil_div(blocks * min(8, target.device.subgroup_size), threads)
    return rounded, Dispatch(
        kernel("round_int8", threads, COLUMNS=product.columns, NORM=product.has_norm),
        product.source | rounded,
        long_y(groups, product.tokens),
        product.push,
    )
