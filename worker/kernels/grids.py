"""The tables that the IQ1, IQ2 and IQ3 types look their weights up in, as kernels read them."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from lahar.protocol.graph import TensorType
from lahar.protocol.graph.tensor_types import GRID_TYPES
from lahar.protocol.values import Array

_QUAD_ORDER = [0, 2, 1, 3]


@cache
def grid_of(type: TensorType) -> Array:
    """A row of bytes for each entry. See shaders/include/grids.glsl."""
    from gguf import quants  # Slow to import, and most models never need it.

    codec = getattr(quants, type.name)
    codec.init_grid()
    quads = codec.grid.reshape(codec.grid_shape[0], -1, 4)[..., _QUAD_ORDER]
    if quads.min() < 0:
        quads = (quads[:, 0] + 1) + 16 * (quads[:, 1] + 1)
    return np.ascontiguousarray(quads.reshape(len(quads), -1), np.uint8)


def grid_among(types: Iterable[TensorType]) -> TensorType | None:
    return next((type for type in types if type in GRID_TYPES), None)


def grid_constants(types: Iterable[TensorType]) -> dict[str, int]:
    if not (type := grid_among(types)):
        return {}
    entries, size = grid_of(type).shape
    return {"NARROW_ENTRIES" if size == 4 else "WIDE_ENTRIES": entries}
