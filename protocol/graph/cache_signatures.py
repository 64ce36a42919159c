"""The signatures of the ops on a KV cache."""

from collections.abc import Mapping

from lahar.protocol.graph.buffers import Buffer, BufferKind, Shape
from lahar.protocol.graph.nodes import OpType
from lahar.protocol.graph.rules import F32, Params, Signature, flops, is_per_token, require
from lahar.protocol.graph.tensor_types import TensorType

MAX_HEAD_DIM = 256

_CACHE = frozenset({TensorType.F16})


def _is_cache(cache: Buffer) -> None:
    require(cache.kind is BufferKind.STATE, f"{cache} must be state")
    require(cache.width % 8 == 0, f"rows of {cache} must be multiples of 8 long")


def _cache_write(_: Params, x: Buffer, cache: Buffer) -> Shape:
    is_per_token(x)
    _is_cache(cache)
    require(x.width == cache.width, f"rows of {x} and {cache} must be equally long")
    return cache.shape


def _attention(params: Params, queries: Buffer, keys: Buffer, values: Buffer) -> Shape:
    is_per_token(queries)
    _is_cache(keys)
    _is_cache(values)
    head_dim = int(params["head_dim"])
    require(
        0 < head_dim <= MAX_HEAD_DIM and head_dim % 8 == 0,
        f"head_dim must be a multiple of 8, at most {MAX_HEAD_DIM}",
    )
    require(keys.shape == values.shape, f"{keys} and {values} must have one shape")
    require(keys.width % head_dim == 0, f"rows of {keys} must hold whole heads of {head_dim}")
    require(queries.width % keys.width == 0, f"{queries} must have whole groups of query heads")
    return queries.shape


CACHE_SIGNATURES: Mapping[OpType, Signature] = {
    OpType.KV_CACHE_WRITE: Signature(
        {"x": F32, "cache": _CACHE}, _cache_write, flops(0), result_type=TensorType.F16, updates=1
    ),
    OpType.FLASH_ATTN: Signature(
        {"queries": F32, "keys": _CACHE, "values": _CACHE},
        _attention,
        lambda depth, *_: 4 * depth,
        {"head_dim": 0},
    ),
}
