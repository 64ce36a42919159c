"""Weights on disk, by sha256, within a cap. Its troubles cost only another download.

Workers on one machine share the folder. A load reserves its room first, as sparse drafts.
"""

import os
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from lahar.protocol import system
from lahar.protocol.paths import locked
from lahar.protocol.values import Array

_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{8})?")
_BLOCK_BYTES = 4096
_SPARE_DISK_BYTES = 2**30


class WeightCache:
    """The cache as one load sees it."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.held: set[str] = set()
        """The wanted weights that have a file. Its bytes have yet to be checked."""
        self._folder = folder
        self._max_bytes = max_bytes
        self._drafts: dict[str, Path] = {}
        self._suffix = secrets.token_hex(4)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for digest in list(self._drafts):
            self._abandon(digest)

    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Makes room for these weights, or as many as fit, by evicting the least recently used."""
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self._folder):
                self._reserve(sizes)

    def read(self, digest: str, offset: int, size: int) -> Array | None:
        with suppress(OSError, ValueError):
            data = np.fromfile(self._folder / digest, np.uint8, size, offset=offset)
            return data if len(data) == size else None
        return None

    def distrust(self, digest: str) -> None:
        """Its file becomes the draft of a new copy."""
        self.held.discard(digest)
        with suppress(OSError):
            self._drafts[digest] = (self._folder / digest).rename(self._draft_of(digest))

    def write(self, digest: str, offset: int, data: Array) -> None:
        try:
            if digest in self._drafts:
                with self._drafts[digest].open("r+b") as file:
                    file.seek(offset)
                    file.write(data.data)
        except OSError:
            self._abandon(digest)

    def commit(self, digest: str) -> None:
        """Call it once all the bytes are written and match the digest."""
        with suppress(OSError, KeyError):
            self._drafts[digest].replace(self._folder / digest)
            del self._drafts[digest]

    def _reserve(self, sizes: Mapping[str, int]) -> None:
        files = self._files()
        on_disk = sum(map(system.disk_bytes, files.values()))
        disk_room = shutil.disk_usage(self._folder).free + on_disk - _SPARE_DISK_BYTES
        room = min(self._max_bytes, disk_room)
        present = {d for d, size in sizes.items() if d in files and files[d].st_size == size}
        kept = set()
        # Those that are here go first, so a model larger than the cap does not evict itself.
        for digest in sorted(sizes, key=lambda digest: digest not in present):
            if _blocks(sizes[digest]) <= room:
                room -= _blocks(sizes[digest])
                kept.add(digest)
        self.held = kept & present
        for name in sorted(files.keys() - self.held, key=lambda name: -files[name].st_mtime_ns):
            room -= _blocks(files[name].st_size)
            if room < 0:
                with suppress(OSError):  # Windows keeps a file that some process has open.
                    (self._folder / name).unlink()
        for digest in self.held:
            with suppress(OSError):
                os.utime(self._folder / digest)
        for digest in kept - present:
            self._drafts[digest] = self._draft_of(digest)
            with self._drafts[digest].open("w+b") as draft:
                system.extend(draft, sizes[digest])

    def _files(self) -> dict[str, os.stat_result]:
        files: dict[str, os.stat_result] = {}
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                files |= {path.name: path.stat()} if _OURS.fullmatch(path.name) else {}
        return files

    def _draft_of(self, digest: str) -> Path:
        return self._folder / f"{digest}.{self._suffix}"

    def _abandon(self, digest: str) -> None:
        with suppress(OSError):
            self._drafts.pop(digest).unlink()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
