"""The sha256 of each tensor, remembered from one launch to the next."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lahar.models.checkpoint import Stack, Tensor, Weight
from lahar.models.files import LocalFile
from lahar.protocol.paths import read_cached, write_cached

_CHUNK_BYTES = 2**20
_MAX_THREADS = 16
_SEAL_BYTES = 64


def recall(tensors: Collection[Weight]) -> dict[Weight, str]:
    """The digests that the cache holds for the versions of the files that are open."""
    known = {file: _read(file) for file in set(map(_file_of, tensors))}
    return {t: known[_file_of(t)][key] for t in tensors if (key := _key(t)) in known[_file_of(t)]}


def remember(digests: Mapping[Weight, str]) -> None:
    if any(file.opened.has_changed for file in _files_of(digests)):
        return
    for file in set(map(_file_of, digests)):
        body = json.dumps({_key(t): digest for t, digest in digests.items() if t.file is file})
        write_cached(_entry_name(file), _seal(file, body.encode()) + body.encode())


def compute(tensors: Collection[Weight]) -> dict[Weight, str]:
    """Raises `ModelError` if a file has been written to since its header was read."""
    # The largest go first, so that no thread is left with one at the end.
    ordered = sorted(tensors, key=lambda tensor: tensor.nbytes, reverse=True)
    with (
        _progress(sum(tensor.nbytes for tensor in ordered)) as advance,
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool,
    ):
        digests = pool.map(lambda tensor: _sha256(tensor, advance), ordered)
        return dict(zip(ordered, digests, strict=True))


def _parts(tensor: Weight) -> Sequence[Tensor]:
    return tensor.parts if isinstance(tensor, Stack) else [tensor]


def _file_of(tensor: Weight) -> LocalFile:
    assert isinstance(tensor.file, LocalFile)
    return tensor.file


def _files_of(tensors: Iterable[Weight]) -> Collection[LocalFile]:
    return dict.fromkeys(_file_of(part) for tensor in tensors for part in _parts(tensor))


def _key(tensor: Weight) -> str:
    """A stack is remembered with its first file, so its key changes when another does."""
    if not isinstance(tensor, Stack):
        return tensor.name
    return f"{tensor.name} {[list(file.opened.stamp) for file in _files_of([tensor])]}"


def _sha256(tensor: Weight, advance: Callable[[int], None]) -> str:
    hasher, buffer = hashlib.sha256(), np.empty(_CHUNK_BYTES, np.uint8)
    for part in _parts(tensor):
        file = _file_of(part)
        for start in range(0, part.nbytes, _CHUNK_BYTES):
            file.opened.read_into(chunk := buffer[: part.nbytes - start], part.offset + start)
            hasher.update(chunk.data)
            advance(len(chunk))
        file.check()
    return hasher.hexdigest()


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    columns = ("Hashing weights", BarColumn(), DownloadColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=total_bytes)
        yield lambda nbytes: progress.advance(task, nbytes)


def _read(file: LocalFile) -> dict[str, str]:
    entry = read_cached(_entry_name(file))
    seal, body = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
    return json.loads(body) if seal == _seal(file, body) else {}


def _entry_name(file: LocalFile) -> str:
    return f"digests/{hashlib.sha256(os.fsencode(file.path.resolve())).hexdigest()}"


def _seal(file: LocalFile, body: bytes) -> bytes:
    """Stops matching when the file changes, and when the cache entry is damaged."""
    return hashlib.sha256(b"%d %d %d %d %b" % (*file.opened.stamp, body)).hexdigest().encode()
