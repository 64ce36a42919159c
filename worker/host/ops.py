"""The NumPy version of each op. Each takes the step's runs, its operands and its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lahar.protocol.graph import OpType
from lahar.protocol.values import Array
from lahar.worker.host.activations import geglu, sigmoid, softmax, swiglu
from lahar.worker.host.attention import CACHE_OPS, Runs, positions_of
from lahar.worker.host.experts import EXPERT_OPS
from lahar.worker.host.general import GENERAL_OPS
from lahar.worker.host.recurrent import RECURRENT_OPS
from lahar.worker.host.sampling import draw, top_logprobs
from lahar.worker.steps import sampled_rows


def _head_matmul(_: Runs, x: Array, stack: Array) -> Any:
    heads = x.reshape(len(x), len(stack), -1).swapaxes(0, 1)
    taken, rest = np.split(heads, [stack.shape[2]], -1)
    products = taken @ stack.swapaxes(1, 2)
    return np.concatenate([products, rest], -1).swapaxes(0, 1).reshape(len(x), -1)


def _rms_norm_mul(_: Runs, x: Array, gain: Array, eps: float, head_dim: int) -> Any:
    heads = x.reshape(-1, head_dim or len(gain)).copy()
    part = heads[:, : len(gain)]
    part /= np.sqrt(np.mean(part * part, -1, keepdims=True) + eps)
    part *= gain
    return heads.reshape(x.shape)


def _embed(_: Runs, ids: Array, table: Array, scale: float) -> Any:
    return table.take(ids, axis=0, mode="clip") * np.float32(scale)


def _rope(
    runs: Runs, x: Array, frequencies: Array, style: str, head_dim: int, offset: int, scale: float
) -> Any:
    positions = np.concatenate([positions_of(run) for run in runs])
    angles = positions[:, None, None] * frequencies.astype(np.float64)
    cos, sin = ((scale * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin))
    heads = x.reshape(len(x), -1, head_dim or 2 * len(frequencies)).copy()
    part = heads[..., offset : offset + 2 * len(frequencies)]
    first, second = (
        np.split(part, 2, -1) if style == "halves" else (part[..., ::2], part[..., 1::2])
    )
    first[:], second[:] = first * cos - second * sin, first * sin + second * cos
    return heads.reshape(x.shape)


def _sample(runs: Runs, logits: Array) -> Any:
    return np.array([*map(draw, logits, sampled_rows(runs))], np.int32)


HOST_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.MATMUL: lambda _, x, matrix: x @ matrix.T,
    OpType.DMMV: lambda _, x, matrix: x @ matrix.T,
    OpType.HEAD_MATMUL: _head_matmul,
    OpType.EMBED: _embed,
    OpType.RMS_NORM_MUL: _rms_norm_mul,
    OpType.SWIGLU: lambda _, gate, x: swiglu(gate, x),
    OpType.GEGLU: lambda _, gate, x: geglu(gate, x),
    OpType.SIGMOID_MUL: lambda _, gate, x: sigmoid(gate) * x,
    OpType.ADD: lambda _, a, b: a + b,
    OpType.MUL: lambda _, a, b: a * b,
    OpType.SOFT_CAP: lambda _, x, cap: cap * np.tanh(x / cap),
    OpType.SLICE: lambda _, x, start, count: x[..., start : start + count].copy(),
    OpType.COPY: lambda _, x: x.copy(),
    OpType.SOFTMAX: lambda _, x: softmax(x),
    OpType.ROPE: _rope,
    **EXPERT_OPS,
    **CACHE_OPS,
    **RECURRENT_OPS,
    **GENERAL_OPS,
    OpType.SELECT_ROWS: lambda runs, x: x[[row.token for row in sampled_rows(runs)]],
    OpType.SAMPLE: _sample,
    OpType.TOP_LOGPROBS: lambda _, logits, chosen, count: top_logprobs(logits, chosen, count),
}
