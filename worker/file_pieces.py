"""Reads pieces of weights from the files that a worker's own scheduler names."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from lahar.protocol.messages import WeightInFile
from lahar.protocol.system import usable_cores
from lahar.protocol.values import Array
from lahar.protocol.weight_files import OpenFile, changed

_THREADS, _FEWEST_BYTES_A_READ = min(8, usable_cores()), 2**19


class FilePieces:
    """One thread cannot keep up with the bus, and nor can fresh memory for every piece."""

    def __init__(self, space: Callable[[int], Array] | None) -> None:
        """Pieces go to the memory that `space` gives for their size, or else to its own."""
        self._space = space or self._own_space
        self._files: dict[Path, OpenFile] = {}
        self._threads = ThreadPoolExecutor(_THREADS)
        self._spaces = [np.empty(0, np.uint8)] * 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()

    def read(self, place: WeightInFile, size: int) -> Array:
        """The next call but one may overwrite the result."""
        file = self._opened(Path(os.fsdecode(place.path)))
        data, share = self._space(size), max(_FEWEST_BYTES_A_READ, -(-size // _THREADS))

        def read_from(start: int) -> None:
            file.read_into(data[start:][:share], place.offset + start)

        starts = range(0, size, share)
        list((self._threads.map if len(starts) > 1 else map)(read_from, starts))
        if file.current_stamp() != place.stamp:
            raise changed(file.path)
        return data

    def _own_space(self, size: int) -> Array:
        self._spaces.reverse()
        if len(self._spaces[0]) < size:
            self._spaces[0] = np.empty(size, np.uint8)
        return self._spaces[0][:size]

    def _opened(self, path: Path) -> OpenFile:
        if path not in self._files:
            try:
                self._files[path] = OpenFile(path)
            except OSError:
                raise changed(path) from None
        return self._files[path]
