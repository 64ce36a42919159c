"""How far a kernel's results may be from a reference's."""

import numpy as np

from lahar.protocol.values import Array

# Rounding activations to int8 takes up to a third of it.
TOLERANCE = 0.06


def error_of(actual: Array, expected: Array) -> float:
    """As a share of the largest expected value. Places where that is not finite do not count."""
    known = np.isfinite(expected)
    with np.errstate(all="ignore"):
        error = np.abs(actual - expected).max(initial=0, where=known)
        share = float(error and error / np.abs(expected).max(initial=0, where=known))
    return np.inf if np.isnan(share) else share


def is_close(actual: Array, expected: Array) -> bool:
    return error_of(actual, expected) <= TOLERANCE
