"""Checks the arrays that callers pass as weights or inputs."""

import numpy as np
from numpy.typing import ArrayLike

from lahar.protocol.errors import GraphError
from lahar.protocol.values import Array


def real_array(values: ArrayLike, subject: str) -> Array:
    """`subject` names the values in an error."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise GraphError(f"the rows of {subject} must be equally long") from None
    if array.dtype.kind not in "fiub":
        raise GraphError(f"{subject} must hold real numbers, not {array.dtype}")
    return array
