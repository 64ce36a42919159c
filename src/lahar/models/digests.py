"""The sha256 of each tensor, remembered from one launch to the next."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lahar.models.checkpoint import Converted, RawTensor, Stack, Tensor, Weight
from lahar.models.files import LocalFile
from lahar.protocol.paths import read_cached, write_cached
from lahar.protocol.system import usable_cores

_CHUNK_BYTES = 2**20
_MAX_THREADS = 16
_SEAL_BYTES = 64


def digests_of(tensors: Collection[Weight], check: Callable[[], object]) -> dict[Weight, str]:
    """`check` may refuse a checkpoint before gigabytes of it are read."""
    known = recall(tensors)
    if missing := [tensor for tensor in tensors if tensor not in known]:
        check()
        known |= compute(missing)
        remember(known)
    return known


def recall(tensors: Collection[Weight]) -> dict[Weight, str]:
    """The digests that the cache holds for the versions of the files that are open."""
    known = {file: _read(file) for file in set(map(_file_of, tensors))}
    return {t: known[_file_of(t)][key] for t in tensors if (key := _key(t)) in known[_file_of(t)]}


def remember(digests: Mapping[Weight, str]) -> None:
    if any(_file_of(s).opened.has_changed for tensor in digests for s in _sources(tensor)):
        return
    for file in set(map(_file_of, digests)):
        body = json.dumps({_key(t): digest for t, digest in digests.items() if t.file is file})
        write_cached(_entry_name(file), _seal(body.encode()) + body.encode())


def compute(tensors: Collection[Weight]) -> dict[Weight, str]:
    """Raises `ModelError` if a file has been written to since its header was read."""
    # The largest go first, so that no thread is left with one at the end.
    ordered = sorted(tensors, key=lambda tensor: tensor.nbytes, reverse=True)
    with (
        _progress(sum(tensor.nbytes for tensor in ordered)) as advance,
        ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool,
    ):
        digests = pool.map(lambda tensor: _sha256(tensor, advance), ordered)
        return dict(zip(ordered, digests, strict=True))


def _parts(tensor: Weight) -> Sequence[Tensor | Converted]:
    return tensor.parts if isinstance(tensor, Stack) else [tensor]


def _file_of(tensor: Weight | RawTensor) -> LocalFile:
    assert isinstance(tensor.file, LocalFile)
    return tensor.file


def _sources(tensor: Weight) -> Iterator[Tensor | RawTensor]:
    for part in _parts(tensor):
        yield from part.sources if isinstance(part, Converted) else [part]


def _key(tensor: Weight) -> str:
    """Where its bytes come from. A stack's may be in other files, and depend on the settings."""
    places = [(_file_of(each).opened.stamp, each.offset, each.nbytes) for each in _sources(tensor)]
    return hashlib.sha256(json.dumps([tensor.name, tensor.shape, places]).encode()).hexdigest()


def _sha256(tensor: Weight, advance: Callable[[int], None]) -> str:
    hasher, buffer = hashlib.sha256(), np.empty(_CHUNK_BYTES, np.uint8)
    for part in _parts(tensor):
        if isinstance(part, Converted):
            hasher.update(part.make())
            advance(part.nbytes)
            for source in part.sources:
                _file_of(source).check()
            continue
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
    return json.loads(body) if seal == _seal(body) else {}


def _entry_name(file: LocalFile) -> str:
    return f"digests/{hashlib.sha256(os.fsencode(file.path.resolve())).hexdigest()}"


def _seal(body: bytes) -> bytes:
    """Stops matching when the cache entry is damaged."""
    return hashlib.sha256(body).hexdigest().encode()
