"""The sha256 of each tensor, remembered from one launch to the next."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from lahar.models.checkpoint import Stack, Weight
from lahar.models.files import MappedFile
from lahar.protocol.paths import read_cached, write_cached

_CHUNK_BYTES = 2**25
_MAX_THREADS = 16
_SEAL_BYTES = 64


def recall(tensors: Collection[Weight]) -> dict[Weight, str]:
    """The digests that the cache holds for files that have not changed since."""
    known = {file: _read(file) for file in {tensor.file for tensor in tensors}}
    return {t: known[t.file][key] for t in tensors if (key := _key(t)) in known[t.file]}


def remember(digests: Mapping[Weight, str]) -> None:
    for file in {tensor.file for tensor in digests}:
        body = json.dumps({_key(t): digest for t, digest in digests.items() if t.file is file})
        write_cached(_entry_name(file), _seal(file, body.encode()) + body.encode())


def compute(tensors: Collection[Weight]) -> dict[Weight, str]:
    # The largest go first, so that no thread is left with one at the end.
    ordered = sorted(tensors, key=lambda tensor: tensor.nbytes, reverse=True)
    with (
        _progress(sum(tensor.nbytes for tensor in ordered)) as advance,
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool,
    ):
        digests = pool.map(lambda tensor: _sha256(tensor, advance), ordered)
        return dict(zip(ordered, digests, strict=True))


def _key(tensor: Weight) -> str:
    """A stack is remembered with its first file, so its key changes when another does."""
    if not isinstance(tensor, Stack):
        return tensor.name
    files = dict.fromkeys(part.file for part in tensor.parts)
    return " ".join([tensor.name, *(f"{f.path.name}:{len(f.data)}:{f.mtime_ns}" for f in files)])


def _sha256(tensor: Weight, advance: Callable[[int], None]) -> str:
    hasher = hashlib.sha256()
    for part in tensor.parts if isinstance(tensor, Stack) else [tensor]:
        for start in range(0, part.nbytes, _CHUNK_BYTES):
            chunk = part.data[start : start + _CHUNK_BYTES]
            hasher.update(chunk)
            advance(len(chunk))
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


def _read(file: MappedFile) -> dict[str, str]:
    entry = read_cached(_entry_name(file))
    seal, body = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
    return json.loads(body) if seal == _seal(file, body) else {}


def _entry_name(file: MappedFile) -> str:
    return f"digests/{hashlib.sha256(os.fsencode(file.path.resolve())).hexdigest()}"


def _seal(file: MappedFile, body: bytes) -> bytes:
    """Stops matching when the file changes, and when the cache entry is damaged."""
    return hashlib.sha256(b"%d %d %b" % (len(file.data), file.mtime_ns, body)).hexdigest().encode()
