"""Opening a checkpoint's files, with errors that say what is wrong with them."""

import json
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lahar.protocol.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"
_PIECE_SUFFIX = re.compile(r"\.part\d+of\d+")


@dataclass(frozen=True, eq=False)
class MappedFile:
    """A file's bytes, mapped for as long as any view of them lives."""

    path: Path
    data: memoryview
    mtime_ns: int

    def cut_short(self, part: str) -> ModelError:
        is_piece = _PIECE_SUFFIX.fullmatch(self.path.suffix)
        fix = "join it and the other pieces with `cat`" if is_piece else "download it again"
        return ModelError(
            f"{self.path} is truncated or damaged: it ends in its {part}, "
            f"after {len(self.data):,} bytes; {fix}"
        )

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {problem}")


def map_file(path: Path) -> MappedFile:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is not a regular file")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # An empty file cannot be mapped.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return MappedFile(path, memoryview(data), status.st_mtime_ns)


def read_text(path: Path) -> str:
    try:
        return str(map_file(path).data, "utf-8-sig")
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
