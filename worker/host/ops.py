"""The NumPy version of each op. Each takes the step's runs, its operands and its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lahar.protocol.graph import OpType
from lahar.protocol.values import Array
from lahar.worker.host.attention import CACHE_OPS, Runs, positions_of, softmax
from lahar.worker.host.experts import routed_products, softmax_topk
from lahar.worker.host.sampling import draw, top_logprobs
from lahar.worker.jobs import sampled_rows


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(np.minimum(-x, 80)))


def _swiglu(_: Runs, gate: Array, x: Array) -> Any:
    return gate * _sigmoid(gate) * x


def _geglu(_: Runs, gate: Array, x: Array) -> Any:
    return 0.5 * gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * x


def _rms_norm_mul(_: Runs, x: Array, gain: Array, eps: float) -> Any:
    heads = x.reshape(-1, len(gain))
    normed = heads / np.sqrt(np.mean(heads * heads, -1, keepdims=True) + eps)
    return (normed * gain).reshape(x.shape)


def _embed(_: Runs, ids: Array, table: Array, scale: float) -> Any:
    return table.take(ids, axis=0, mode="clip") * np.float32(scale)


def _moe_gate(runs: Runs, x: Array, routes: Array, gate: Array, up: Array) -> Any:
    return _swiglu(runs, *(routed_products(x[..., None, :], routes, w) for w in (gate, up)))


def _moe_gather(_: Runs, x: Array, routes: Array, down: Array) -> Any:
    return (routed_products(x, routes, down) * routes[..., 1:]).sum(-2)


def _rope(runs: Runs, x: Array, frequencies: Array, style: str) -> Any:
    positions = np.concatenate([positions_of(run) for run in runs])
    angles = positions[:, None, None] * frequencies.astype(np.float64)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    axis = -2 if style == "halves" else -1
    pairs = (2, len(frequencies)) if style == "halves" else (len(frequencies), 2)
    first, second = np.moveaxis(x.reshape(len(x), -1, *pairs), axis, 0)
    return np.stack([first * cos - second * sin, first * sin + second * cos], axis).reshape(x.shape)


def _sample(runs: Runs, logits: Array) -> Any:
    return np.array([*map(draw, logits, sampled_rows(runs))], np.int32)


HOST_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.MATMUL: lambda _, x, matrix: x @ matrix.T,
    OpType.DMMV: lambda _, x, matrix: x @ matrix.T,
    OpType.EMBED: _embed,
    OpType.RMS_NORM_MUL: _rms_norm_mul,
    OpType.SWIGLU: _swiglu,
    OpType.GEGLU: _geglu,
    OpType.SIGMOID_MUL: lambda _, gate, x: _sigmoid(gate) * x,
    OpType.ADD: lambda _, a, b: a + b,
    OpType.COPY: lambda _, x: x.copy(),
    OpType.SOFTMAX: lambda _, x: softmax(x),
    OpType.ROPE: _rope,
    OpType.SOFTMAX_TOPK: lambda _, logits, count, over: softmax_topk(logits, count, over),
    OpType.MOE_GATE: _moe_gate,
    OpType.MOE_GATHER: _moe_gather,
    **CACHE_OPS,
    OpType.SELECT_ROWS: lambda runs, x: x[[row.token for row in sampled_rows(runs)]],
    OpType.SAMPLE: _sample,
    OpType.TOP_LOGPROBS: lambda _, logits, chosen, count: top_logprobs(logits, chosen, count),
}
