"""Paged, grouped-query attention: long runs in tiles, and other tokens one at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple, Self

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.graph.cache_signatures import score_scale
from lahar.protocol.graph.signatures import params_of
from lahar.protocol.graph.turboquant import record_words
from lahar.worker.kernels.cache import CACHE_KERNELS, code_constants, rotation_of
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    Temp,
    ceil_div,
    f32_bits,
    floor_power_of_two,
    kernel,
)
from lahar.worker.kernels.tables import TILE_RUN_TOKENS
from lahar.worker.vulkan.info import DeviceInfo

_MIN_KEYS_PER_SPLIT = 64
_MAX_SPLITS = 64
DEEPEST_TUNED = _MIN_KEYS_PER_SPLIT * _MAX_SPLITS
"""Deeper steps have the same variants, and take the same winner."""

# Threads, the most query heads in a workgroup, workgroups per compute unit to aim for, unroll.
SPREADS = ((256, 4, 2, 4), (1024, 1, 0, 2), (512, 2, 0, 4), (256, 1, 2, 4), (256, 2, 0, 2))
LEAN_SPREADS = ((256, 2, 2, 1), (256, 1, 0, 2), (256, 1, 2, 2))
# The most keys at a time, the query heads in a workgroup, and whether keys are fetched ahead.
TILE_WAYS = ((32, 1, True), (32, 2, True), (64, 1, False))
TILE_SPANS = (128, 256)
_OTHER_REGISTERS, _AHEAD_REGISTERS = 52, 24
# Without cooperative matrices: a team's threads, its queries, and a thread's most octets of values.
TEAMS = ((16, 4, 1), (16, 4, 2), (8, 2, 2), (8, 4, 1))


def scale_bits(node: Node, head_dim: int) -> int:
    """Of the factor that turns a dot product into a score in powers of two."""
    return f32_bits(score_scale(float(params_of(node)["scale"]), head_dim) / math.log(2))


class Attention(NamedTuple):
    """The constants of shaders/include/cache.glsl."""

    HEAD_DIM: int
    QUERY_HEADS: int
    KV_HEADS: int
    BITS: int
    WINDOW: int
    SCALE: int
    """The bits of an f32."""
    VALUE_DIM: int
    ONE_CACHE: bool
    SINKS: bool
    CAUSAL: bool = True

    @classmethod
    def of(cls, node: Node, buffers: Mapping[str, Buffer]) -> Self:
        params, widths = params_of(node), [buffers[name].width for name in node.inputs]
        bits = int(params.get("bits", 0))
        head_dim = widths[3] if bits else int(params["head_dim"])
        kv_heads = widths[1] // (record_words(head_dim, bits) if bits else head_dim)
        scale = scale_bits(node, head_dim)
        heads, window = widths[0] // head_dim, int(params["window"])
        value_dim, is_one = (
            int(params.get("value_dim", 0)) or head_dim,
            node.inputs[1] == node.inputs[2],
        )
        has_sinks = len(node.inputs) > (4 if bits else 3)
        return cls(head_dim, heads, kv_heads, bits, window, scale, value_dim, is_one, has_sinks)

    @property
    def constants(self) -> dict[str, int]:
        return self._asdict() | code_constants(self.BITS)

    @property
    def table_bytes(self) -> int:
        """The shared memory that holds pairs of centroids."""
        return max(16, 4 << 2 * self.BITS)

    def reach(self, depth: int) -> int:
        return min(depth, self.WINDOW or depth)


@dataclass(frozen=True)
class Spread:
    """See shaders/attention.comp."""

    threads: int
    heads: int
    splits: int
    unroll: int


@dataclass(frozen=True)
class Tiling:
    """See shaders/attention_tiles.comp."""

    keys: int
    span: int
    heads: int = 1
    ahead: bool = False

    def threads(self, device: DeviceInfo) -> int:
        return self.heads * TILE_RUN_TOKENS // device.tile_height * device.subgroup_size

    def fits(self, device: DeviceInfo, attention: Attention) -> bool:
        keys, span, dim, threads = self.keys, self.span, attention.HEAD_DIM, self.threads(device)
        rows = self.heads * TILE_RUN_TOKENS
        scratch = rows * (max(2 * keys, 4 * device.tile) + 16)
        shared_bytes = 2 * keys * (dim + span) + 32 * keys + scratch
        if not device.transposes_tiles:
            shared_bytes += 16 * (span - keys) + rows * (2 * dim + 16)
        staged = keys * dim // 2 // threads + max(32, keys * span // 2 // threads)
        sums = (span + keys) * device.tile_height // device.subgroup_size
        return (
            shared_bytes + attention.table_bytes <= device.max_shared_bytes
            and sums + staged + _OTHER_REGISTERS + self.ahead * _AHEAD_REGISTERS <= device.registers
            and threads <= device.max_threads
            and attention.QUERY_HEADS // attention.KV_HEADS % self.heads == 0
        )


def tilings(device: DeviceInfo, attention: Attention) -> list[Tiling]:
    tile, value_dim = device.tile, attention.VALUE_DIM
    if not tile or attention.HEAD_DIM % tile or value_dim % tile:
        return []
    # Lavapipe's compile time grows faster than the tiles of keys: to minutes.
    choices = (tile,) if device.kind == "software" else (64, 32, 16)

    def fitting(*widths: int) -> Iterator[Tiling]:
        spans = dict.fromkeys(
            max(span for span in range(tile, most + 1, tile) if value_dim % span == 0)
            for most in widths
        )
        for span, (most, heads, ahead) in product(spans, TILE_WAYS):
            ways = (Tiling(keys, span, heads, ahead) for keys in choices if keys <= most)
            yield from islice((way for way in ways if way.fits(device, attention)), 1)

    return [*fitting(*TILE_SPANS)] or [*fitting(64)] or [*fitting(32)]


def teams(device: DeviceInfo, attention: Attention) -> list[tuple[int, int, int]]:
    """The same for attention_float. It is built for GPUs, so a software device gets none."""
    found = []
    for most, queries, octets in TEAMS if device.kind != "software" else ():
        team = min(most, device.subgroup_size)
        octets = min(octets, ceil_div(attention.VALUE_DIM // 8, team))
        quads = TILE_RUN_TOKENS * (max(team, 8) + 1) + 8 * (4 * team + 1)
        if (
            16 * quads + attention.table_bytes <= device.max_shared_bytes
            and TILE_RUN_TOKENS // queries * team <= device.max_threads
            and 4 * 8 * queries * octets <= device.registers
        ):
            found.append((team, queries, octets))
    return list(dict.fromkeys(found))


def can_tile(device: DeviceInfo, nodes: Iterable[Node], buffers: Mapping[str, Buffer]) -> bool:
    """Whether all the attention among `nodes` can take long runs in tiles."""
    attending = (node for node in nodes if node.op in (OpType.FLASH_ATTN, OpType.TQ_ATTENTION))
    found = {Attention.of(node, buffers) for node in attending}
    return all(tilings(device, each) or teams(device, each) for each in found)


def lower_attention(node: Node, target: Target) -> Iterator[Dispatch]:
    attention = Attention.of(node, target.buffers)
    names = zip(("queries", "keys", "values"), node.inputs, strict=False)
    bindings = {binding: target.operand(name) for binding, name in names}
    bindings |= {
        "result": target.operand(node.outputs[0]),
        "pages": target.table("pages", node.inputs[1]),
    }
    if attention.SINKS:
        bindings["sinks"] = target.operand(node.inputs[-1])
    if attention.BITS:
        bindings["queries"] = rotated = Temp(target.elements(node.inputs[0]) * 4)
        yield rotation_of(node, rotated, target)
    if target.shape.tiled:
        bindings["work"] = target.table("tiled", node.inputs[1])
        yield in_runs(attention, dict(bindings), target)
    if target.shape.lone:
        bindings["work"] = target.table("lone", node.inputs[1])
        yield from one_at_a_time(attention, bindings, target)


def in_runs(attention: Attention, bindings: dict[str, Operand], target: Target) -> Dispatch:
    way = _in_tiles if tilings(target.device, attention) else _in_teams
    return way(attention, bindings, target)


def _in_tiles(attention: Attention, bindings: dict[str, Operand], target: Target) -> Dispatch:
    device = target.device
    problem = f"attention_tiles {tuple(attention)}"
    way = target.choose(problem, tilings(device, attention))
    constants = {
        "TILE": device.tile,
        "HEIGHT": device.tile_height,
        **{name.upper(): value for name, value in vars(way).items()},
        "TRANSPOSED": not device.transposes_tiles,
        "LOCKSTEP": device.kind == "software",
    }
    return Dispatch(
        kernel("attention_tiles", way.threads(device), **attention.constants, **constants),
        bindings,
        (attention.QUERY_HEADS // way.heads, target.shape.tiled, attention.VALUE_DIM // way.span),
        problem=problem,
    )


def _in_teams(attention: Attention, bindings: dict[str, Operand], target: Target) -> Dispatch:
    problem = f"attention_float {tuple(attention)}"
    team, queries, octets = target.choose(problem, teams(target.device, attention))
    constants = attention.constants | {"TEAM": team, "QUERIES_EACH": queries, "VALUES_EACH": octets}
    spans = ceil_div(attention.VALUE_DIM // 8, team * octets)
    return Dispatch(
        kernel("attention_float", TILE_RUN_TOKENS // queries * team, **constants),
        bindings,
        (attention.QUERY_HEADS, target.shape.tiled, spans),
        problem=problem,
    )


def one_at_a_time(
    attention: Attention, bindings: dict[str, Operand], target: Target
) -> Iterator[Dispatch]:
    tokens, lanes = target.shape.lone, target.lanes
    depth = min(attention.reach(target.shape.depth), DEEPEST_TUNED)
    problem = f"attention {tuple(attention)} tokens={tokens} depth={depth}"
    spread = target.choose(problem, list(dict.fromkeys(_spreads(attention, target))))
    partials = Temp(tokens * attention.QUERY_HEADS * spread.splits * (attention.VALUE_DIM + 4) * 4)
    yield Dispatch(
        kernel(
            "attention",
            spread.threads,
            **attention.constants,
            HEADS=spread.heads,
            SPLITS=spread.splits,
            TEAM=min(lanes, floor_power_of_two(attention.HEAD_DIM // 8)),
            UNROLL=spread.unroll,
        ),
        bindings | {"result": partials} if spread.splits > 1 else bindings,
        (attention.QUERY_HEADS // spread.heads, tokens, spread.splits),
        problem=problem,
    )
    if spread.splits > 1:
        threads, team = target.threads(128), min(lanes, max(1, spread.splits // 4))
        sizes = {"HEAD_DIM": attention.VALUE_DIM, "QUERY_HEADS": attention.QUERY_HEADS}
        yield Dispatch(
            kernel("attention_merge", threads, **sizes, SPLITS=spread.splits, TEAM=team),
            {"work": bindings["work"], "partials": partials, "result": bindings["result"]},
            (ceil_div(attention.QUERY_HEADS * attention.VALUE_DIM // 4 * team, threads), tokens, 1),
            problem=problem,
        )


def _spreads(attention: Attention, target: Target) -> Iterator[Spread]:
    device, shape = target.device, target.shape
    lanes = target.lanes
    group = attention.QUERY_HEADS // attention.KV_HEADS
    for threads, most_heads, waves, unroll in LEAN_SPREADS if device.has_few_registers else SPREADS:
        together = max(n for n in range(1, most_heads + 1) if group % n == 0)
        bands = (device.max_shared_bytes - attention.table_bytes) // (
            together * (attention.VALUE_DIM * 4 + 16)
        )
        threads = target.threads(min(threads, floor_power_of_two(bands) * lanes))
        wanted = waves * target.compute_units // (shape.lone * attention.QUERY_HEADS // together)
        splits = min(wanted, attention.reach(shape.depth) // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS)
        yield Spread(threads, together, floor_power_of_two(splits), unroll)


ATTENTION_OPS = {
    OpType.FLASH_ATTN: lower_attention,
    OpType.TQ_ATTENTION: lower_attention,
    **CACHE_KERNELS,
}
