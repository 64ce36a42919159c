"""Attention for one token at a time, whose keys are split among workgroups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from lahar.worker.kernels.attention_constants import Attention
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    Temp,
    ceil_div,
    floor_power_of_two,
    kernel,
)
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.pipelines import Kernel

_MIN_KEYS_PER_SPLIT = 64
_MAX_SPLITS = 64
DEEPEST_TUNED = _MIN_KEYS_PER_SPLIT * _MAX_SPLITS
"""Deeper steps have the same variants, and take the same winner."""

# Threads, the most query heads in a workgroup, workgroups per compute unit to aim for, unroll.
SPREADS = ((256, 4, 2, 4), (1024, 1, 0, 2), (512, 2, 0, 4), (256, 1, 2, 4), (256, 2, 0, 2))
LEAN_SPREADS = ((256, 2, 2, 1), (256, 1, 0, 2), (256, 1, 2, 2))
# On cooperative matrices: a workgroup's subgroups, and workgroups per compute unit to aim for.
GROUPINGS = ((8, 1), (8, 2))
# With fewer query heads to a KV head, or fewer keys, the matrices have too little to do.
_FEWEST_GROUPED_HEADS, _FEWEST_GROUPED_KEYS = 4, 1024


@dataclass(frozen=True)
class Spread:
    """See shaders/attention.comp."""

    threads: int
    heads: int
    splits: int
    unroll: int

    def kernel(self, attention: Attention, target: Target) -> Kernel:
        return kernel(
            "attention",
            self.threads,
            **attention.constants,
            HEADS=self.heads,
            SPLITS=self.splits,
            TEAM=min(target.lanes, floor_power_of_two(attention.HEAD_DIM // 8)),
            UNROLL=self.unroll,
        )


@dataclass(frozen=True)
class Grouping:
    """See shaders/attention_group.comp."""

    subgroups: int
    heads: int
    splits: int
    keys: int

    def kernel(self, attention: Attention, target: Target) -> Kernel:
        device = target.device
        return kernel(
            "attention_group",
            self.subgroups * device.subgroup_size,
            **attention.constants,
            TILE=device.tile,
            HEIGHT=device.tile_height,
            HEADS=self.heads,
            SPLITS=self.splits,
            KEYS=self.keys,
        )

    def fits(self, device: DeviceInfo, attention: Attention) -> bool:
        staged = (1 if attention.ONE_CACHE else 2) * self.keys * (attention.HEAD_DIM + 8)
        halves = staged + device.tile_height * (self.keys + 8)
        floats = (self.subgroups + 1) * device.tile_height * device.tile
        return (
            2 * halves + 4 * floats + attention.table_bytes <= device.max_shared_bytes
            and self.subgroups * device.subgroup_size <= device.max_threads
            and self.subgroups <= device.tile_height
        )


def one_at_a_time(
    attention: Attention, bindings: dict[str, Operand], target: Target
) -> Iterator[Dispatch]:
    tokens, lanes = target.shape.lone, target.lanes
    depth = min(attention.reach(target.shape.depth), DEEPEST_TUNED)
    problem = f"attention {tuple(attention)} tokens={tokens} depth={depth}"
    ways: list[Spread | Grouping] = [*_spreads(attention, target), *_groupings(attention, target)]
    spread = target.choose(problem, list(dict.fromkeys(ways)))
    partials = Temp(tokens * attention.QUERY_HEADS * spread.splits * (attention.VALUE_DIM + 4) * 4)
    yield Dispatch(
        spread.kernel(attention, target),
        bindings | {"result": partials} if spread.splits > 1 else bindings,
        (attention.QUERY_HEADS // spread.heads, tokens, spread.splits),
        problem=problem,
    )
    if spread.splits > 1:
        threads = target.threads(128)
        team = math.gcd(lanes, spread.splits, floor_power_of_two(spread.splits // 4))
        sizes = {"HEAD_DIM": attention.VALUE_DIM, "QUERY_HEADS": attention.QUERY_HEADS}
        yield Dispatch(
            kernel("attention_merge", threads, **sizes, SPLITS=spread.splits, TEAM=team),
            {"work": bindings["work"], "partials": partials, "result": bindings["result"]},
            (ceil_div(attention.QUERY_HEADS * attention.VALUE_DIM // 4 * team, threads), tokens, 1),
            problem=problem,
        )


def _spreads(attention: Attention, target: Target) -> Iterator[Spread]:
    device = target.device
    for threads, most_heads, waves, unroll in LEAN_SPREADS if device.has_few_registers else SPREADS:
        heads = attention.heads_together(most_heads)
        bands = (device.max_shared_bytes - attention.table_bytes) // (
            heads * (attention.VALUE_DIM * 4 + 16)
        )
        threads = target.threads(min(threads, floor_power_of_two(bands) * target.lanes))
        yield Spread(threads, heads, _splits(attention, target, heads, waves), unroll)


def _groupings(attention: Attention, target: Target) -> Iterator[Grouping]:
    """Only for a device that can load a tile of values as they are stored."""
    device, tile = target.device, target.device.tile
    if (
        not (tile and device.transposes_tiles)
        or attention.HEAD_DIM % tile
        or attention.VALUE_DIM % tile
    ):
        return
    heads, depth = attention.heads_together(device.tile_height), attention.reach(target.shape.depth)
    if heads < _FEWEST_GROUPED_HEADS or depth < _FEWEST_GROUPED_KEYS:
        return
    for subgroups, waves in GROUPINGS:
        splits = _splits(attention, target, heads, waves)
        ways = (Grouping(subgroups, heads, splits, tiles * tile) for tiles in (4, 2, 1))
        yield from islice((way for way in ways if way.fits(device, attention)), 1)


def _splits(attention: Attention, target: Target, heads: int, waves: int) -> int:
    """Finely rounded, since a few workgroups more than the device runs at once double the time."""
    wanted = waves * target.compute_units // (target.shape.lone * attention.QUERY_HEADS // heads)
    splits = min(wanted, attention.reach(target.shape.depth) // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS)
    return splits // 4 * 4 or floor_power_of_two(splits)
