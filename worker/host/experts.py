"""The NumPy versions of the ops that make a mixture of experts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lahar.protocol.graph import OpType
from lahar.protocol.values import Array
from lahar.worker.host.activations import clamped_swiglu, geglu, sigmoid, softmax, swiglu
from lahar.worker.host.attention import Runs


def _highest(scores: Array, count: int) -> Array:
    """Of equal scores, the one with the lower index comes first."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def _routes(ids: Array, weights: Array, scales: Array | None) -> Array:
    scaled = weights if scales is None else weights * scales[ids]
    return np.stack([ids, scaled], -1, dtype=np.float32)


def _softmax_topk(
    _: Runs, logits: Array, scales: Array | None = None, *, count: int, over: str
) -> Array:
    ids = _highest(logits, count)
    if over == "all":
        return _routes(ids, np.take_along_axis(softmax(logits), ids, -1), scales)
    return _routes(ids, softmax(np.take_along_axis(logits, ids, -1)), scales)


def _sigmoid_topk(
    _: Runs,
    logits: Array,
    biases: Array,
    scales: Array | None = None,
    *,
    count: int,
    renormalise: int,
    groups: int,
    active_groups: int,
) -> Array:
    shares = sigmoid(logits)
    scores = (shares + biases).reshape(*logits.shape[:-1], groups, -1)
    best_two = np.sort(scores)[..., -2:].sum(-1)
    is_active = np.argsort(_highest(best_two, groups)) < active_groups
    ids = _highest(np.where(is_active[..., None], scores, -np.inf).reshape(logits.shape), count)
    weights = np.take_along_axis(shares, ids, -1)
    if renormalise:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return _routes(ids, weights, scales)


def _products(x: Array, routes: Array, stack: Array, bias: Array | None) -> Array:
    """Each route's row of x, which may be shared by a token's routes, times its expert's matrix."""
    ids = np.nan_to_num(routes[..., 0]).clip(0, len(stack) - 1).astype(np.int32)
    rows = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    products = np.empty((*ids.shape, stack.shape[1]), np.float32)
    for expert in np.unique(ids):
        products[ids == expert] = rows[ids == expert] @ stack[expert].T
    return products if bias is None else products + bias[ids]


def _moe_gate(
    _: Runs,
    x: Array,
    routes: Array,
    gate: Array,
    up: Array,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    *,
    activation: str,
    alpha: float,
    limit: float,
) -> Any:
    gates = _products(x[..., None, :], routes, gate, gate_bias)
    ups = _products(x[..., None, :], routes, up, up_bias)
    if activation == "clamped_swiglu":
        return clamped_swiglu(gates, ups, alpha, limit)
    return geglu(gates, ups) if activation == "geglu" else swiglu(gates, ups)


def _moe_gather(_: Runs, x: Array, routes: Array, down: Array, bias: Array | None = None) -> Any:
    return (_products(x, routes, down, bias) * routes[..., 1:]).sum(-2)


EXPERT_OPS: Mapping[OpType, Callable[..., Array]] = {
    OpType.SOFTMAX_TOPK: _softmax_topk,
    OpType.SIGMOID_TOPK: _sigmoid_topk,
    OpType.MOE_GATE: _moe_gate,
    OpType.MOE_GATHER: _moe_gather,
}
