"""The bytes of a weight, which may lie in several places, in memory or in files."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lahar.protocol.values import Array
from lahar.protocol.weight_files import OpenFile, Stamp, changed, place_of

_HASHED_AT_ONCE = 2**24


@dataclass(frozen=True)
class Deferred:
    """Bytes that `make` derives from `sources` each time that they are read."""

    nbytes: int
    make: Callable[[], bytes]
    sources: Sequence[memoryview]


class Scattered:
    """Byte views, read as if joined. Joining a model's experts would copy most of it into RAM."""

    def __init__(self, parts: Sequence[memoryview | Deferred]) -> None:
        self.parts = parts
        self.nbytes = sum(part.nbytes for part in parts)

    def __len__(self) -> int:
        return self.nbytes

    def __bytes__(self) -> bytes:
        return self.read(0, self.nbytes)

    def read(self, offset: int, size: int) -> bytes:
        found = []
        for part in self.parts:
            if -size < offset < part.nbytes:
                data = part.make() if isinstance(part, Deferred) else part
                found.append(piece_of(data, max(offset, 0), size + min(offset, 0)).data)
            offset -= part.nbytes
        return b"".join(found)


WeightBytes: TypeAlias = bytes | memoryview | Scattered


def piece_of(weight: WeightBytes, offset: int, size: int) -> Array:
    """Up to `size` bytes. Raises `ModelError` if their file has become too short."""
    if isinstance(weight, Scattered):
        return np.frombuffer(weight.read(offset, size), np.uint8)
    piece = np.frombuffer(weight, np.uint8)[offset:][:size]
    if len(piece) and (place := place_of(memoryview(weight))):
        file, start = place
        file.read_into(piece := np.empty_like(piece), start + offset)
    return piece


class WeightReader:
    """Gives the bytes that were hashed, or a `ModelError` that names the file that changed.

    `chmod` or `mv` changes a file's stamp and not its bytes, so a new stamp calls for a new hash.
    """

    def __init__(self, weights: Mapping[str, WeightBytes] | None = None) -> None:
        self.weights = dict(weights or {})
        """By sha256."""
        self._verified: dict[str, dict[OpenFile, Stamp]] = {}

    def read(self, digest: str, offset: int, size: int) -> Array:
        weight = self.weights[digest]
        if digest not in self._verified:
            self._verified[digest] = {file: file.stamp for file in _files_of(weight)}
        known = self._verified[digest]
        stamps = {file: file.current_stamp() for file in known}
        if stamps != known and _sha256(weight) != digest:
            raise changed(next(file.path for file in known if stamps[file] != known[file]))
        self._verified[digest] = stamps
        piece = piece_of(weight, offset, size)
        for file, stamp in stamps.items():
            if file.current_stamp() != stamp:
                raise changed(file.path)
        return piece


def _sha256(weight: WeightBytes) -> str:
    hasher, size = hashlib.sha256(), len(weight) if isinstance(weight, bytes) else weight.nbytes
    for offset in range(0, size, _HASHED_AT_ONCE):
        hasher.update(piece_of(weight, offset, _HASHED_AT_ONCE).data)
    return hasher.hexdigest()


def _files_of(weight: WeightBytes) -> set[OpenFile]:
    parts = weight.parts if isinstance(weight, Scattered) else [memoryview(weight)]
    views = (v for p in parts for v in (p.sources if isinstance(p, Deferred) else [p]))
    return {place[0] for view in views if (place := place_of(view))}
