"""Users' paths, and the cache folder. The cache can be rebuilt, so its troubles are no errors."""

import contextlib
import os
import secrets
from pathlib import Path

import platformdirs


def expanded(path: str | Path) -> Path:
    """With `~` replaced. Unlike `Path.expanduser`, it leaves an unknown user's alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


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
