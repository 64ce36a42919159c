"""The NumPy version of each op. Each takes the step's runs, its operands and its parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lahar.protocol.graph import OpType
from lahar.protocol.steps import Run
from lahar.protocol.values import Array
from lahar.worker.host.sampling import draw, top_logprobs
from lahar.worker.jobs import sampled_rows, slots_of

Runs: TypeAlias = Sequence[Run]

_F16_MAX = 65504
_QUERIES_AT_ONCE = 128


def _positions(run: Run) -> Array:
    return np.arange(run.position, run.position + run.count)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(np.minimum(-x, 80)))


def _softmax(x: Array) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _geglu(_: Runs, gate: Array, x: Array) -> Any:
    return 0.5 * gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * x


def _rms_norm_mul(_: Runs, x: Array, gain: Array, eps: float) -> Any:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * gain


def _rope(runs: Runs, x: Array, frequencies: Array, style: str) -> Any:
    positions = np.concatenate([_positions(run) for run in runs])
    angles = positions[:, None, None] * frequencies.astype(np.float64)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    axis = -2 if style == "halves" else -1
    pairs = (2, len(frequencies)) if style == "halves" else (len(frequencies), 2)
    first, second = np.moveaxis(x.reshape(len(x), -1, *pairs), axis, 0)
    return np.stack([first * cos - second * sin, first * sin + second * cos], axis).reshape(x.shape)


def _kv_cache_write(runs: Runs, x: Array, cache: Array) -> Any:
    slots = np.concatenate([slots_of(run, _positions(run)) for run in runs])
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
        for positions in np.array_split(_positions(run), -(-run.count // _QUERIES_AT_ONCE)):
            q = grouped[:, :, token : token + len(positions)]
            scores = q @ k.transpose(1, 2, 3, 0) * head_dim**-0.5
            scores[..., seen > positions[:, None]] = -np.inf
            results.append(_softmax(scores) @ v.transpose(1, 2, 0, 3))
            token += len(positions)
    return np.concatenate(results, 2).transpose(2, 0, 1, 3).reshape(queries.shape)


def _sample(runs: Runs, logits: Array) -> Any:
    return np.array([*map(draw, logits, sampled_rows(runs))], np.int32)


HOST_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.MATMUL: lambda _, x, matrix: x @ matrix.T,
    OpType.DMMV: lambda _, x, matrix: x @ matrix.T,
    OpType.EMBED: lambda _, ids, table: table.take(ids, axis=0, mode="clip"),
    OpType.RMS_NORM_MUL: _rms_norm_mul,
    OpType.SWIGLU: lambda _, gate, x: gate * _sigmoid(gate) * x,
    OpType.GEGLU: _geglu,
    OpType.SIGMOID_MUL: lambda _, gate, x: _sigmoid(gate) * x,
    OpType.ADD: lambda _, a, b: a + b,
    OpType.COPY: lambda _, x: x.copy(),
    OpType.SOFTMAX: lambda _, x: _softmax(x),
    OpType.ROPE: _rope,
    OpType.KV_CACHE_WRITE: _kv_cache_write,
    OpType.FLASH_ATTN: _flash_attn,
    OpType.SELECT_ROWS: lambda runs, x: x[[row.token for row in sampled_rows(runs)]],
    OpType.SAMPLE: _sample,
    OpType.TOP_LOGPROBS: lambda _, logits, chosen, count: top_logprobs(logits, chosen, count),
}
