"""Users' paths, and the cache folder. The cache can be rebuilt, so its troubles are no errors."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import AfterValidator

from lahar.protocol import system

_LOCK_SECONDS = 120


def expanded(path: str | Path) -> Path:
    """With `~` replaced. Unlike `Path.expanduser`, it leaves an unknown user's alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


UserPath = Annotated[Path, AfterValidator(expanded)]


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    """For ipc addresses. A Unix socket's path has a limit of about 100 bytes."""
    is_long = system.HAS_UNIX_SOCKETS and len(os.fsencode(tempfile.gettempdir())) > 64
    parent = "/tmp" if is_long else None
    return tempfile.TemporaryDirectory(prefix="lahar-", dir=parent, ignore_cleanup_errors=True)


def cache_dir() -> Path:
    return Path(os.environ.get("LAHAR_CACHE") or platformdirs.user_cache_dir("lahar", False))


def read_cached(name: str) -> bytes:
    """The cached file's contents, or nothing."""
    try:
        return (cache_dir() / name).read_bytes()
    except OSError:
        return b""


def write_cached(name: str, data: bytes | memoryview) -> None:
    """Replaces the file in one step, since several processes share the folder."""
    path = cache_dir() / name
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Takes turns with other processes on a folder of the cache, unless that is impossible."""
    from filelock import FileLock  # Slow to import, and only services need it.

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{folder}.lock", timeout=_LOCK_SECONDS))
        yield
