"""RoPE frequencies, in radians per position."""

import numpy as np

from lahar.protocol.errors import ModelError
from lahar.protocol.graph.cache_signatures import MAX_HEAD_DIM
from lahar.protocol.values import Array


def base_frequencies(theta: float, head_dim: int) -> Array:
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        raise ModelError(
            f"attention heads of {head_dim} are not supported; "
            f"their size must be a multiple of 8, at most {MAX_HEAD_DIM}"
        )
    return np.power(theta, -np.arange(0, head_dim, 2) / head_dim)


def llama3_scaled(
    frequencies: Array, *, factor: float, trained_length: int, low_turns: float, high_turns: float
) -> Array:
    """Slows by `factor` the pairs that turn fewer than `low_turns` times in `trained_length`
    positions, keeps those that turn more than `high_turns` times, and blends the rest."""
    turns = frequencies * trained_length / (2 * np.pi)
    kept = np.interp(turns, [low_turns, high_turns], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / factor))
