"""Reads pieces of weights from the files that a worker's own scheduler names."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Self

import numpy as np

from lahar.protocol.errors import ModelError
from lahar.protocol.messages import WeightInFile
from lahar.protocol.system import usable_cores
from lahar.protocol.values import Array
from lahar.protocol.weight_files import OpenFile, changed

_THREADS, _FEWEST_BYTES_A_READ = min(8, usable_cores()), 2**19


class FilePieces:
    """One thread cannot keep up with the bus, and nor can fresh memory for every piece."""

    def __init__(self, staging: Callable[[int], Array] | None) -> None:
        """Pieces go to the memory that `staging` gives for their size, or else to its own."""
        self._staging = staging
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
        try:
            data = self._filled((self._staging or self._own_space)(size), file, place.offset)
        except ModelError:
            if not self._staging:
                raise
            # A file system that pins the pages it reads into cannot take a driver's memory.
            self._staging = None
            return self.read(place, size)
        if file.current_stamp() != place.stamp:
            raise changed(file.path)
        return data

    def _filled(self, data: Array, file: OpenFile, offset: int) -> Array:
        share = max(_FEWEST_BYTES_A_READ, -(-len(data) // _THREADS))
        others = [
            self._threads.submit(file.read_into, data[start:][:share], offset + start)
            for start in range(share, len(data), share)
        ]
        try:
            file.read_into(data[:share], offset)
        finally:
            wait(others)
        for read in others:
            read.result()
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
