"""The signatures of the ops on a KV cache."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

from lahar.protocol.graph.buffers import Buffer, Extents, Shape
from lahar.protocol.graph.nodes import Node, OpType
from lahar.protocol.graph.rules import (
    F32,
    I32,
    Params,
    Signature,
    flops,
    is_per_token,
    is_vector,
    require,
)
from lahar.protocol.graph.tensor_types import TensorType
from lahar.protocol.graph.turboquant import BITS, record_words

MAX_HEAD_DIM = 576

_F16 = frozenset({TensorType.F16})
_MAX_SCALE = 1e30


def compressed_width(width: int, head_dim: int, bits: int) -> int:
    """The words that a row of `width` elements takes in a compressed cache."""
    is_head(head_dim)
    require(bits in BITS, f"bits must be one of {', '.join(map(str, BITS))}")
    require(width % head_dim == 0, f"a row of {width} must hold whole heads of {head_dim}")
    return width // head_dim * record_words(head_dim, bits)


def score_scale(scale: float, head_dim: int) -> float:
    return scale or 1 / math.sqrt(head_dim)


def window_of(node: Node) -> int:
    """How many tokens a well-formed node looks back, or 0 for all."""
    return int(cast(int, node.params.get("window", 0)))


def extents_read(node: Node, operands: Sequence[Buffer], extents: Extents) -> Extents:
    """`extents`, with "slots" cut to the rows of its caches that a well-formed node reads."""
    if node.op is OpType.KV_CACHE_READ:
        return {**extents, "slots": math.prod(operands[0].sized(extents))}
    if node.op in CACHE_SIGNATURES and (window := window_of(node)):
        return {**extents, "slots": min(extents["slots"], window + extents["tokens"] - 1)}
    return extents


def is_head(head_dim: int) -> None:
    require(
        0 < head_dim <= MAX_HEAD_DIM and head_dim % 8 == 0,
        f"head_dim must be a multiple of 8, at most {MAX_HEAD_DIM}",
    )


def has_scale(params: Params) -> None:
    scale = params["scale"]
    fits = not isinstance(scale, str) and 0 <= scale <= _MAX_SCALE
    require(fits, "scale cannot be negative, or too large for f32")


def _is_cache(cache: Buffer) -> None:
    require(cache.axis == "slots", f"{cache} must be state")
    if cache.type is TensorType.F16:
        require(cache.width % 8 == 0, f"rows of {cache} must be multiples of 8 long")


def _cache_write(_: Params, x: Buffer, cache: Buffer) -> Shape:
    is_per_token(x)
    _is_cache(cache)
    require(x.width == cache.width, f"rows of {x} and {cache} must be equally long")
    return cache.shape


def _cache_read(_: Params, positions: Buffer, cache: Buffer) -> Shape:
    require(positions.axis == "tokens", f"{positions} must have 'tokens' as its first dimension")
    _is_cache(cache)
    require(
        not cache.window,
        f"it reads any position, but {cache} keeps only the last {cache.window} tokens; "
        "use a cache without a window",
    )
    return (*positions.shape, cache.width)


def _can_attend(params: Params, queries: Buffer, keys: Buffer, values: Buffer) -> None:
    is_per_token(queries)
    _is_cache(keys)
    _is_cache(values)
    require(keys.shape == values.shape, f"{keys} and {values} must have one shape")
    require(0 <= int(params["window"]) < 2**31, "window is a number of keys, or 0 for all")
    has_scale(params)


def _count_heads(queries: Buffer, head_dim: int, sinks: Buffer | None) -> int:
    heads = queries.width // head_dim
    if sinks:
        is_vector(sinks, heads, f"head of {queries}")
    return heads


def _attention(
    params: Params, queries: Buffer, keys: Buffer, values: Buffer, sinks: Buffer | None = None
) -> Shape:
    _can_attend(params, queries, keys, values)
    is_head(head_dim := int(params["head_dim"]))
    require(keys.width % head_dim == 0, f"rows of {keys} must hold whole heads of {head_dim}")
    require(queries.width % keys.width == 0, f"{queries} must have whole groups of query heads")
    value_dim = int(params["value_dim"]) or head_dim
    fits = 0 < value_dim <= head_dim and value_dim % 8 == 0
    require(fits, "value_dim must be a multiple of 8, at most head_dim")
    return ("tokens", _count_heads(queries, head_dim, sinks) * value_dim)


def _rotated(_: Params, x: Buffer, rotation: Buffer) -> Shape:
    is_per_token(x)
    head_dim = rotation.width
    require(rotation.shape == (head_dim, head_dim), f"{rotation} must be head_dim x head_dim")
    is_head(head_dim)
    require(x.width % head_dim == 0, f"rows of {x} must hold whole heads of {head_dim}")
    return x.shape


def _compress(params: Params, x: Buffer, cache: Buffer, rotation: Buffer) -> Shape:
    _rotated(params, x, rotation)
    _is_cache(cache)
    require(
        cache.width == compressed_width(x.width, rotation.width, int(params["bits"])),
        f"{cache} must come from compressed_state(name, {x.width}, {rotation.width}, "
        f"bits={params['bits']})",
    )
    return cache.shape


def _compressed_attention(
    params: Params,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    rotation: Buffer,
    sinks: Buffer | None = None,
) -> Shape:
    _can_attend(params, queries, keys, values)
    _rotated(params, queries, rotation)
    head_dim, bits = rotation.width, int(params["bits"])
    kv_heads, rest = divmod(keys.width, compressed_width(head_dim, head_dim, bits))
    require(not rest, f"rows of {keys} must hold whole heads of {head_dim} at {bits} bits")
    fits = _count_heads(queries, head_dim, sinks) % kv_heads == 0
    require(fits, f"{queries} must have whole groups of query heads")
    return queries.shape


_ATTENDING: Params = {"window": 0, "scale": 0.0}
_COMPRESS = Signature(
    {"x": F32, "cache": I32, "rotation": F32},
    _compress,
    lambda _, x, cache, rotation: 2 * rotation.width,
    {"bits": 4},
    result_type=TensorType.I32,
    updates=1,
)

CACHE_SIGNATURES: Mapping[OpType, Signature] = {
    OpType.KV_CACHE_WRITE: Signature(
        {"x": F32, "cache": _F16}, _cache_write, flops(0), result_type=TensorType.F16, updates=1
    ),
    OpType.KV_CACHE_READ: Signature({"positions": I32, "cache": _F16}, _cache_read, flops(0)),
    OpType.FLASH_ATTN: Signature(
        {"queries": F32, "keys": _F16, "values": _F16, "sinks": F32},
        _attention,
        lambda depth, *_: 4 * depth,
        {"head_dim": 0, "value_dim": 0, **_ATTENDING},
        optional=1,
    ),
    OpType.TQ_COMPRESS_KEYS: _COMPRESS,
    OpType.TQ_COMPRESS_VALUES: _COMPRESS,
    OpType.TQ_ATTENTION: Signature(
        {"queries": F32, "keys": I32, "values": I32, "rotation": F32, "sinks": F32},
        _compressed_attention,
        lambda depth, *operands: 4 * depth + 2 * operands[3].width,
        {"bits": 4, **_ATTENDING},
        optional=1,
    ),
    OpType.TQ_DECOMPRESS_VALUES: Signature(
        {"sums": F32, "rotation": F32}, _rotated, lambda _, sums, rotation: 2 * rotation.width
    ),
}
