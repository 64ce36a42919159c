"""Attention for long runs of tokens, in tiles."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.worker.kernels.attention_constants import Attention
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    ceil_div,
    kernel,
)
from lahar.worker.kernels.tables import TILE_RUN_TOKENS
from lahar.worker.vulkan.info import DeviceInfo

# The most keys at a time, the query heads in a workgroup, and whether keys are fetched ahead.
TILE_WAYS = ((32, 1, True), (32, 2, True), (64, 1, False))
TILE_SPANS = (128, 256)
# The keys at a time, and the elements of a value, best first.
FRAGMENT_WAYS = ((64, 128), (32, 128), (64, 64))
# Up to here, a workgroup's start weighs as much as its pace, so another variant may win.
_SHALLOW_KEYS = 2048
_OTHER_REGISTERS, _AHEAD_REGISTERS, _NVIDIA_REGISTERS = 52, 24, 255
# Without cooperative matrices: a team's threads, its queries, and a thread's most octets of values.
TEAMS = ((16, 4, 1), (16, 4, 2), (8, 2, 2), (8, 4, 1))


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


@dataclass(frozen=True)
class FragmentTiling:
    """See shaders/attention_fragments.comp."""

    keys: int
    span: int
    heads: int = 2

    @property
    def threads(self) -> int:
        return 2 * TILE_RUN_TOKENS * self.heads

    def fits(self, device: DeviceInfo, attention: Attention) -> bool:
        keys, span, dim = self.keys, self.span, attention.HEAD_DIM
        shared_bytes = 2 * keys * (dim + 32 + span)
        held = dim // 4 + (span + keys) // 2 + keys * (dim + span) // 2 // self.threads
        return (
            shared_bytes + attention.table_bytes <= device.max_shared_bytes
            and held + _OTHER_REGISTERS <= _NVIDIA_REGISTERS
            and attention.CAUSAL
            and dim % 32 == attention.VALUE_DIM % span == 0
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


def tile_variants(device: DeviceInfo, attention: Attention) -> list[Tiling | FragmentTiling]:
    ways = (FragmentTiling(keys, span) for keys, span in FRAGMENT_WAYS if device.fragments)
    fitting = (way for way in ways if way.fits(device, attention))
    return [*islice(fitting, 1), *tilings(device, attention)]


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


def in_runs(attention: Attention, bindings: dict[str, Operand], target: Target) -> Dispatch:
    way = _in_tiles if tilings(target.device, attention) else _in_teams
    return way(attention, bindings, target)


def _in_tiles(attention: Attention, bindings: dict[str, Operand], target: Target) -> Dispatch:
    device = target.device
    is_deep = attention.reach(target.shape.depth) > _SHALLOW_KEYS
    problem = f"attention_tiles {tuple(attention)} deep={is_deep}"
    way = target.choose(problem, tile_variants(device, attention))
    constants = attention.constants | {name.upper(): value for name, value in vars(way).items()}
    if isinstance(way, FragmentTiling):
        shader = kernel("attention_fragments", way.threads, **constants)
    else:
        shader = kernel(
            "attention_tiles",
            way.threads(device),
            **constants,
            TILE=device.tile,
            HEIGHT=device.tile_height,
            TRANSPOSED=not device.transposes_tiles,
            LOCKSTEP=device.kind == "software",
        )
    return Dispatch(
        shader,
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
