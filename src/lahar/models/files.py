"""Opening a checkpoint's files, with errors that say what is wrong with them."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lahar.protocol.errors import ModelError
from lahar.protocol.weight_files import OpenFile, Stamp, changed

_LFS_POINTER = b"version https://git-lfs"
_PIECE_SUFFIX = re.compile(r"\.part\d+of\d+")
_MAX_TEXT_BYTES = 2**28
# The coarsest steps of a file's times: the kernel's tick, and FAT's two seconds.
_TICK_NS, _FAT_TICK_NS = 10**7, 2 * 10**9


class CheckpointFile(ABC):
    """A GGUF or safetensors file."""

    path: Path
    size: int
    has_tensors: bool
    """False if only its header may be read. That is enough to check a model, and to plan it."""

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the file's end."""

    def read_unchecked(self, offset: int, size: int) -> bytes:
        """What the file holds now. It is for callers that compare the result with its hash."""
        return self.read(offset, size)

    def view(self, offset: int, size: int) -> memoryview:
        """A weight to hand on, which is empty without `has_tensors`. To look at it, use `read`."""
        return memoryview(b"")

    def cut_short(self, part: str) -> ModelError:
        is_piece = _PIECE_SUFFIX.fullmatch(self.path.suffix)
        fix = "join it and the other pieces with `cat`" if is_piece else "download it again"
        return ModelError(
            f"{self.path} is truncated or damaged: it ends in its {part}, "
            f"after {self.size:,} bytes; {fix}"
        )

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {problem}")


class LocalFile(CheckpointFile):
    """A file on this machine. Reading it gives the version that was opened, or `ModelError`."""

    def __init__(self, path: Path, *, has_tensors: bool = True) -> None:
        with _reading(path):
            self.opened = OpenFile(path)
            self._view = self.opened.view()
        self.path, self.size, self.has_tensors = path, self.opened.stamp.size, has_tensors
        _outwait_tick(self.opened.stamp)
        _refuse_pointer(path, self.read(0, len(_LFS_POINTER)))

    def read(self, offset: int, size: int) -> bytes:
        data = self.read_unchecked(offset, size)
        self.check()
        return data

    def read_unchecked(self, offset: int, size: int) -> bytes:
        data = np.empty(max(min(size, self.size - offset), 0), np.uint8)
        self.opened.read_into(data, offset)
        return data.tobytes()

    def view(self, offset: int, size: int) -> memoryview:
        return self._view[offset : offset + size] if self.has_tensors else memoryview(b"")

    def check(self) -> None:
        """Raises `ModelError` if it has been written to since it was opened."""
        if self.opened.shows_a_write:
            raise changed(self.path)


def read_bytes(path: Path, limit: int) -> bytes:
    """The whole of a small file."""
    with _reading(path), path.open("rb") as file:
        if (size := path.stat().st_size) > limit:
            raise ModelError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
        data = file.read(size)
    _refuse_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path, _MAX_TEXT_BYTES)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text") from None


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ModelError(f"{origin} must hold a JSON object")
    return parsed


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is not a regular file")
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _outwait_tick(stamp: Stamp) -> None:
    """A write in the same tick as the last would leave the stamp as it is."""
    tick_ns = _TICK_NS if stamp.ctime_ns % 10**7 else _FAT_TICK_NS
    if 0 <= (age_ns := time.time_ns() - stamp.ctime_ns) < 2 * tick_ns:
        time.sleep((2 * tick_ns - age_ns) / 1e9)
