"""Paged, grouped-query attention: long runs in tiles, and other tokens one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    Temp,
    ceil_div,
    floor_power_of_two,
    kernel,
)
from lahar.worker.kernels.tables import TILE_RUN_TOKENS
from lahar.worker.vulkan.info import DeviceInfo

_MIN_KEYS_PER_SPLIT = 64
_MAX_SPLITS = 64

# Threads, the most query heads in a workgroup, workgroups per compute unit to aim for, unroll.
SPREADS = ((256, 4, 2, 4), (1024, 1, 0, 2), (512, 2, 0, 4), (256, 1, 2, 4), (256, 2, 0, 2))
TILE_KEYS = (64, 32, 16)


class Heads(NamedTuple):
    HEAD_DIM: int
    QUERY_HEADS: int
    KV_HEADS: int


@dataclass(frozen=True)
class Spread:
    """See shaders/attention.comp."""

    threads: int
    heads: int
    splits: int
    unroll: int


def tile_keys(device: DeviceInfo, head_dim: int) -> list[int]:
    """How many keys attention_tiles can take at a time. Empty if it cannot run."""
    if not device.tile or head_dim % device.tile:
        return []
    if TILE_RUN_TOKENS // device.tile * device.subgroup_size > device.max_threads:
        return []

    def shared_bytes(keys: int) -> int:
        desk_row_bytes = max(2 * keys, 4 * device.tile) + 16
        return 2 * keys * (2 * head_dim + 16) + TILE_RUN_TOKENS * desk_row_bytes

    # Lavapipe's compile time grows faster than the tiles of keys: to minutes.
    choices = (device.tile,) if device.kind == "software" else TILE_KEYS
    return [keys for keys in choices if shared_bytes(keys) <= device.max_shared_bytes][:2]


def can_tile(device: DeviceInfo, nodes: Iterable[Node], buffers: Mapping[str, Buffer]) -> bool:
    """Whether all the attention among `nodes` can take long runs in tiles."""
    attending = (node for node in nodes if node.op in (OpType.FLASH_ATTN, OpType.TQ_ATTENTION))
    return all(tile_keys(device, _head_dim(node, buffers)) for node in attending)


def _head_dim(node: Node, buffers: Mapping[str, Buffer]) -> int:
    if node.op is OpType.TQ_ATTENTION:
        return buffers[node.inputs[-1]].width
    return int(node.params["head_dim"])


def lower_attention(node: Node, target: Target) -> Iterator[Dispatch]:
    head_dim = int(node.params["head_dim"])
    queries, keys, _ = (target.buffers[name] for name in node.inputs)
    heads = Heads(head_dim, queries.width // head_dim, keys.width // head_dim)
    names = zip(("queries", "keys", "values", "result"), node.inputs + node.outputs, strict=True)
    bindings = {binding: target.operand(name) for binding, name in names}
    bindings["pages"] = target.table("pages")
    if target.shape.tiled:
        yield _in_tiles(heads, bindings | {"work": target.table("tiled")}, target)
    if target.shape.lone:
        yield from _one_at_a_time(heads, bindings | {"work": target.table("lone")}, target)


def _in_tiles(heads: Heads, bindings: dict[str, Operand], target: Target) -> Dispatch:
    device = target.device
    problem = f"attention_tiles {tuple(heads)}"
    keys = target.choose(problem, tile_keys(device, heads.HEAD_DIM))
    threads = TILE_RUN_TOKENS // device.tile * device.subgroup_size
    constants = {"TILE": device.tile, "KEYS": keys, "LOCKSTEP": device.kind == "software"}
    return Dispatch(
        kernel("attention_tiles", threads, **heads._asdict(), **constants),
        bindings,
        (heads.QUERY_HEADS, target.shape.tiled, 1),
        problem=problem,
    )


def _one_at_a_time(
    heads: Heads, bindings: dict[str, Operand], target: Target
) -> Iterator[Dispatch]:
    tokens, lanes = target.shape.lone, min(target.device.subgroup_size, 64)
    problem = f"attention {tuple(heads)} tokens={tokens} depth={target.shape.depth}"
    spread = target.choose(problem, list(dict.fromkeys(_spreads(heads, target))))
    partials = Temp(tokens * heads.QUERY_HEADS * spread.splits * (heads.HEAD_DIM + 4) * 4)
    yield Dispatch(
        kernel(
            "attention",
            spread.threads,
            **heads._asdict(),
            HEADS=spread.heads,
            SPLITS=spread.splits,
            TEAM=min(lanes, floor_power_of_two(heads.HEAD_DIM // 8)),
            UNROLL=spread.unroll,
        ),
        bindings | {"result": partials} if spread.splits > 1 else bindings,
        (heads.QUERY_HEADS // spread.heads, tokens, spread.splits),
        problem=problem,
    )
    if spread.splits > 1:
        threads, team = target.threads(128), min(lanes, max(1, spread.splits // 4))
        sizes = {"HEAD_DIM": heads.HEAD_DIM, "QUERY_HEADS": heads.QUERY_HEADS}
        yield Dispatch(
            kernel("attention_merge", threads, **sizes, SPLITS=spread.splits, TEAM=team),
            {"work": bindings["work"], "partials": partials, "result": bindings["result"]},
            (ceil_div(heads.QUERY_HEADS * heads.HEAD_DIM // 4 * team, threads), tokens, 1),
            problem=problem,
        )


def _spreads(heads: Heads, target: Target) -> Iterator[Spread]:
    device, shape = target.device, target.shape
    lanes = min(device.subgroup_size, 64)
    group = heads.QUERY_HEADS // heads.KV_HEADS
    for threads, most_heads, waves, unroll in SPREADS:
        together = max(n for n in range(1, most_heads + 1) if group % n == 0)
        bands = device.max_shared_bytes // (together * (heads.HEAD_DIM * 4 + 16))
        threads = target.threads(min(threads, floor_power_of_two(bands) * lanes))
        wanted = waves * target.compute_units // (shape.lone * heads.QUERY_HEADS // together)
        splits = min(wanted, shape.depth // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS)
        yield Spread(threads, together, floor_power_of_two(splits), unroll)


ATTENTION_OPS = {OpType.FLASH_ATTN: lower_attention}
