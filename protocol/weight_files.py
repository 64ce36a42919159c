"""Files that hold weights, and that another program may change while they are in use.

A weight is handed around as a view of its file's memory map. Lahar never reads through such a view,
since touching the map of a truncated file kills the process. It reads the file at `place_of` the
view, and then checks that the file has not changed.
"""

import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from lahar.protocol import system
from lahar.protocol.errors import ModelError
from lahar.protocol.values import Array


class Stamp(NamedTuple):
    """One version of one file. A program can set the mtime back, but not the ctime."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        inode = status.st_ino % 2**64  # Windows has longer ones than a message can hold.
        return cls(inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class OpenFile:
    """Stays open for as long as it lives, and so outlasts being renamed over or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._descriptor = os.open(path, system.READ_ONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.stamp = Stamp.of(os.fstat(self._descriptor))

    def view(self) -> memoryview:
        """The whole file. `place_of` knows every slice of it."""
        if not self.stamp.size:
            return memoryview(b"")
        try:
            mapped = _FileMap(self._descriptor, self.stamp.size, access=mmap.ACCESS_READ)
        except ValueError:
            raise changed(self.path) from None
        mapped.file = self
        return memoryview(mapped)

    def read_into(self, target: Array, offset: int) -> None:
        """Fills `target` with what the file holds now. Ask `has_changed` afterwards."""
        done = 0
        try:
            while done < len(target):
                if not (count := system.read_at(self._descriptor, target[done:], offset + done)):
                    raise changed(self.path)
                done += count
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from None

    def current_stamp(self) -> Stamp:
        try:
            return Stamp.of(os.fstat(self._descriptor))
        except OSError:
            raise changed(self.path) from None

    @property
    def has_changed(self) -> bool:
        """Also true after what leaves the bytes alone, such as `chmod`, `mv` or `rm`."""
        return self.current_stamp() != self.stamp

    @property
    def shows_a_write(self) -> bool:
        now = self.current_stamp()
        return (now.size, now.mtime_ns) != (self.stamp.size, self.stamp.mtime_ns)

    @property
    def is_at_path(self) -> bool:
        """Whether another process that opens its path gets this version."""
        with suppress(OSError):
            return OpenFile(self.path).stamp == self.stamp
        return False


class _FileMap(mmap.mmap):
    file: OpenFile


def place_of(view: memoryview) -> tuple[OpenFile, int] | None:
    """The file and offset of a slice of `OpenFile.view`."""
    if not isinstance(whole := view.obj, _FileMap):
        return None
    start, base = (np.frombuffer(each, np.uint8).ctypes.data for each in (view, whole))
    return whole.file, start - base


def changed(path: Path) -> ModelError:
    return ModelError(
        f"{path} has changed since the model was opened; put it back, or start again to use it as "
        "it is now"
    )
