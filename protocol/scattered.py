"""A weight whose bytes lie in several places."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lahar.protocol.values import Array


class Scattered:
    """Byte views, read as if joined. Joining a model's experts would copy most of it into RAM."""

    def __init__(self, parts: Sequence[memoryview]) -> None:
        self._parts = parts
        self.nbytes = sum(part.nbytes for part in parts)

    def __len__(self) -> int:
        return self.nbytes

    def __bytes__(self) -> bytes:
        return b"".join(self._parts)

    def read(self, offset: int, size: int) -> bytes:
        found = []
        for part in self._parts:
            found.append(part[max(offset, 0) : max(offset + size, 0)])
            offset -= part.nbytes
        return b"".join(found)


WeightBytes: TypeAlias = bytes | memoryview | Scattered


def piece_of(weight: WeightBytes, offset: int, size: int) -> Array:
    """Up to `size` bytes, which are copied only if the weight is scattered."""
    if isinstance(weight, Scattered):
        return np.frombuffer(weight.read(offset, size), np.uint8)
    return np.frombuffer(weight, np.uint8)[offset:][:size]
