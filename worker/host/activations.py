"""The activation functions, in NumPy."""

from typing import Any

import numpy as np

from lahar.protocol.values import Array


def sigmoid(x: Array) -> Any:
    return (x >= -80) / (1 + np.exp(np.minimum(-x, 80)))


def softmax(x: Array) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def swiglu(gate: Array, x: Array) -> Any:
    return gate * sigmoid(gate) * x


def geglu(gate: Array, x: Array) -> Any:
    return 0.5 * gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * x


def clamped_swiglu(gate: Array, x: Array, alpha: float, limit: float) -> Any:
    gate = np.minimum(gate, limit)
    return gate * sigmoid(alpha * gate) * (x.clip(-limit, limit) + 1)
