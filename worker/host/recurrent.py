"""The NumPy versions of the ops on recurrent state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lahar.protocol.graph import OpType
from lahar.protocol.graph.recurrent_signatures import DeltaHeads
from lahar.protocol.steps import Run
from lahar.protocol.values import Array
from lahar.worker.host.activations import sigmoid


def _starts(runs: Sequence[Run], state: Array) -> Iterator[tuple[Run, slice, Array]]:
    """Each run, its tokens in the step, and a copy of the state that it starts from."""
    first = 0
    for run in runs:
        start = np.zeros_like(state[0]) if run.source is None else state[run.source].copy()
        yield run, slice(first, first + run.count), start
        first += run.count


def _causal_conv(runs: Sequence[Run], x: Array, state: Array, taps: Array, activation: str) -> Any:
    """The state is the inputs before the run, oldest first."""
    result, kept = np.empty_like(x), taps.shape[1] - 1
    for run, tokens, start in _starts(runs, state):
        inputs = np.concatenate([start.reshape(kept, -1), x[tokens]])
        result[tokens] = (sliding_window_view(inputs, kept + 1, axis=0) * taps).sum(-1)
        for length, slot in run.saves:
            state[slot] = inputs[length - run.position :][:kept].reshape(-1)
    return result * sigmoid(result) if activation == "silu" else result


def _gated_delta(
    runs: Sequence[Run],
    qkv: Array,
    gates: Array,
    state: Array,
    rates: Array,
    biases: Array,
    **params: Any,
) -> Array:
    """The state is a matrix for each value head, which maps a key to a value."""
    heads = DeltaHeads.of(params, qkv.shape[1], len(rates))
    each = np.arange(heads.value_heads)
    group = heads.value_heads // heads.key_heads
    key_head = each % heads.key_heads if params["pairing"] == "tiled" else each // group

    def unit_rows(x: Array) -> Any:
        x = x.reshape(len(x), heads.key_heads, 1, heads.key_dim)
        return (x / np.sqrt((x * x).sum(-1, keepdims=True) + params["eps"]))[:, key_head]

    # Axes: token, value head, then a row vector.
    q, k, v = np.split(qkv, [heads.keys_width, 2 * heads.keys_width], axis=1)
    q, k = unit_rows(q) * heads.key_dim**-0.5, unit_rows(k)
    v = v.reshape(len(v), heads.value_heads, 1, heads.value_dim)
    beta, alpha = np.split(gates, 2, axis=1)
    decay = np.exp(rates * np.logaddexp(0, alpha + biases))[..., None, None]
    strength = sigmoid(beta)[..., None, None]
    result = np.empty_like(v)
    for run, tokens, start in _starts(runs, state):
        memory, slots = start.reshape(heads.value_heads, heads.key_dim, -1), dict(run.saves)
        for length, t in enumerate(range(tokens.start, tokens.stop), run.position + 1):
            memory *= decay[t]
            memory += k[t].mT * (strength[t] * (v[t] - k[t] @ memory))
            result[t] = q[t] @ memory
            if length in slots:
                state[slots[length]] = memory.reshape(-1)
    return result.reshape(len(qkv), -1)


RECURRENT_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.CAUSAL_CONV: _causal_conv,
    OpType.GATED_DELTA: _gated_delta,
}
