"""The NumPy versions of the ops on a KV cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lahar.protocol.graph import OpType
from lahar.protocol.steps import Run
from lahar.protocol.values import Array
from lahar.worker.jobs import slots_of

Runs: TypeAlias = Sequence[Run]

_F16_MAX = 65504
_QUERIES_AT_ONCE = 128


def positions_of(run: Run) -> Array:
    return np.arange(run.position, run.position + run.count)


def softmax(x: Array) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _kv_cache_write(runs: Runs, x: Array, cache: Array) -> Any:
    slots = np.concatenate([slots_of(run, positions_of(run)) for run in runs])
    cache[slots] = x.clip(-_F16_MAX, _F16_MAX)
    return cache


def _flash_attn(runs: Runs, queries: Array, keys: Array, values: Array, head_dim: int) -> Any:
    kv_heads = keys.shape[1] // head_dim
    # Axes: KV head, query head within its group, token, dimension.
    grouped = queries.reshape(len(queries), kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
    results, token = [], 0
    for run in runs:
        seen = np.arange(run.position + run.count)
        k, v = (
            cache[slots_of(run, seen)].astype(np.float32).reshape(-1, kv_heads, 1, head_dim)
            for cache in (keys, values)
        )
        for positions in np.array_split(positions_of(run), -(-run.count // _QUERIES_AT_ONCE)):
            q = grouped[:, :, token : token + len(positions)]
            scores = q @ k.transpose(1, 2, 3, 0) * head_dim**-0.5
            scores[..., seen > positions[:, None]] = -np.inf
            results.append(softmax(scores) @ v.transpose(1, 2, 0, 3))
            token += len(positions)
    return np.concatenate(results, 2).transpose(2, 0, 1, 3).reshape(queries.shape)


CACHE_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.KV_CACHE_WRITE: _kv_cache_write,
    OpType.FLASH_ATTN: _flash_attn,
}
