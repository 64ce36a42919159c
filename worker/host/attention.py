"""The NumPy versions of attention, and of the other ops on a KV cache."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lahar.protocol.graph import OpType
from lahar.protocol.graph.cache_signatures import score_scale
from lahar.protocol.steps import Run
from lahar.protocol.values import Array
from lahar.worker.host.activations import softmax
from lahar.worker.host.turboquant import compress, expand, rotate
from lahar.worker.steps import slots_of

Runs: TypeAlias = Sequence[Run]

_F16_MAX = 65504
_QUERIES_AT_ONCE = 128


def positions_of(run: Run) -> Array:
    return np.arange(run.position, run.position + run.count)


def _slots_written(runs: Runs) -> Array:
    return np.concatenate([slots_of(run, positions_of(run)) for run in runs])


def _kv_cache_write(runs: Runs, x: Array, cache: Array) -> Array:
    cache[_slots_written(runs)] = x.clip(-_F16_MAX, _F16_MAX)
    return cache


def _kv_cache_read(runs: Runs, positions: Array, cache: Array) -> Array:
    starts = np.cumsum([run.count for run in runs])[:-1]
    rows = []
    for run, wanted in zip(
        runs, np.split(positions.reshape(len(positions), -1), starts), strict=True
    ):
        exists = (wanted >= 0) & (wanted <= positions_of(run)[:, None])
        rows.append(np.where(exists[..., None], cache[slots_of(run, wanted * exists)], 0))
    return np.concatenate(rows).astype(np.float32).reshape(*positions.shape, -1)


def _shares(scores: Array, sinks: Array | None) -> Any:
    """A sink is the score of one more key, whose value is zero."""
    if sinks is None:
        return softmax(scores)
    column = np.broadcast_to(sinks.reshape(*scores.shape[:2], 1, 1), (*scores.shape[:3], 1))
    return softmax(np.concatenate([scores, column], -1))[..., :-1]


def _attend(
    runs: Runs,
    queries: Array,
    read: Callable[[Array], Iterable[Array]],
    sinks: Array | None,
    head_dim: int,
    window: int,
    scale: float,
    value_dim: int = 0,
) -> Array:
    """`read` gives the keys and the values in some slots, as f32."""
    results, token = [], 0
    for run in runs:
        reach = window or run.position + run.count
        first = max(0, run.position + 1 - reach)
        held = np.arange(first, run.position + run.count)
        k, v = (x.reshape(len(held), -1, 1, head_dim) for x in read(slots_of(run, held)))
        for positions in np.array_split(positions_of(run), -(-run.count // _QUERIES_AT_ONCE)):
            seen = slice(max(0, positions[0] + 1 - reach - first), positions[-1] + 1 - first)
            q = queries[token : token + len(positions)].reshape(
                len(positions), k.shape[1], -1, head_dim
            )
            # Axes: KV head, query head within its group, token, dimension or key.
            scores = q.transpose(1, 2, 0, 3) @ k[seen].transpose(1, 2, 3, 0)
            scores *= score_scale(scale, head_dim)
            age = positions[:, None] - held[seen]
            scores[..., (age < 0) | (age >= reach)] = -np.inf
            results.append(
                _shares(scores, sinks) @ v[seen, ..., : value_dim or None].transpose(1, 2, 0, 3)
            )
            token += len(positions)
    return np.concatenate(results, 2).transpose(2, 0, 1, 3).reshape(len(queries), -1)


def _flash_attn(
    runs: Runs,
    queries: Array,
    keys: Array,
    values: Array,
    sinks: Array | None = None,
    **params: Any,
) -> Array:
    def read(slots: Array) -> Iterable[Array]:
        return (cache[slots].astype(np.float32) for cache in (keys, values))

    return _attend(runs, queries, read, sinks, **params)


def _tq_compress(runs: Runs, x: Array, cache: Array, rotation: Array, bits: int) -> Array:
    cache[_slots_written(runs)] = compress(x, rotation, bits)
    return cache


def _tq_attention(
    runs: Runs,
    queries: Array,
    keys: Array,
    values: Array,
    rotation: Array,
    sinks: Array | None = None,
    *,
    bits: int,
    **params: Any,
) -> Array:
    def read(slots: Array) -> Iterable[Array]:
        return (expand(cache[slots], len(rotation), bits) for cache in (keys, values))

    return _attend(runs, rotate(queries, rotation), read, sinks, len(rotation), **params)


def self_attention(
    _: object, queries: Array, keys: Array, values: Array, lengths: Array, scale: float
) -> Array:
    queries = queries.swapaxes(1, 2) * np.float32(score_scale(scale, queries.shape[-1]))
    keys, values = (
        x.clip(-_F16_MAX, _F16_MAX).astype(np.float16).astype(np.float32).swapaxes(1, 2)
        for x in (keys, values)
    )
    texts = zip(queries, keys, values, lengths.clip(1), strict=True)
    mixed = [softmax(q @ k[:, :length].mT) @ v[:, :length] for q, k, v, length in texts]
    return np.stack(mixed).swapaxes(1, 2)


CACHE_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.KV_CACHE_WRITE: _kv_cache_write,
    OpType.KV_CACHE_READ: _kv_cache_read,
    OpType.FLASH_ATTN: _flash_attn,
    OpType.TQ_COMPRESS_KEYS: _tq_compress,
    OpType.TQ_COMPRESS_VALUES: _tq_compress,
    OpType.TQ_ATTENTION: _tq_attention,
    OpType.TQ_DECOMPRESS_VALUES: lambda _, sums, rotation: rotate(sums, rotation.T),
}
