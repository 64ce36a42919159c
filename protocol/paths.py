"""Lahar's cache folder. Everything in it can be rebuilt, so trouble with it is never an error."""

import contextlib
import os
import secrets
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    return Path(os.environ.get("LAHAR_CACHE") or platformdirs.user_cache_dir("lahar"))


def read_cached(name: str) -> bytes:
    """The cached file's contents, or nothing."""
    try:
        return (cache_dir() / name).read_bytes()
    except OSError:
        return b""


def write_cached(name: str, data: bytes) -> None:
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
