"""Activations in 16 bits, for a link that is slower than the devices at its ends."""

import numpy as np

from lahar.protocol.values import Array

# Each row's largest value lands just below 2^15, which f16 holds with room to round up.
_TOP_EXPONENT = 15
# The scale and its inverse must both be normal floats.
_LEAST_EXPONENT = -100


def narrowed(rows: Array) -> tuple[Array, Array]:
    """As f16, and the scale of each row. A power of two adds no rounding of its own."""
    largest = np.maximum(rows.max(-1, keepdims=True), -rows.min(-1, keepdims=True))
    exponents = np.maximum(np.frexp(largest)[1] - _TOP_EXPONENT, _LEAST_EXPONENT)
    scales = np.ldexp(np.float32(1), exponents)
    with np.errstate(over="ignore"):  # Only in a row that was not finite anyway.
        return np.divide(rows, scales, out=np.empty(rows.shape, np.float16)), scales


def widened(rows: Array, scales: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(rows * scales)
