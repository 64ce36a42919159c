"""The limits that Linux sets on a container or a service, which are below the machine's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By version.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def memory_rooms(own: Path = _OWN, root: Path = _ROOT) -> Iterator[int]:
    """What each cgroup may still take. Cached files give way."""
    for folder, version in _cgroups("memory", own, root):
        with suppress(OSError, ValueError, KeyError):
            yield _room_in(folder, *_MEMORY_FILES[version])


def cpu_quotas(own: Path = _OWN, root: Path = _ROOT) -> Iterator[float]:
    """How many cores' time each cgroup may use. One without a quota says `max` or -1."""
    for folder, version in _cgroups("cpu", own, root):
        with suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in _CPU_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period


def _cgroups(controller: str, own: Path, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder and version of this process's cgroup, and of each one above it."""
    with suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 has one hierarchy, without a name.
            if not controllers or controller in controllers.split(","):
                for each in (inner := Path(path.lstrip("/")), *inner.parents):
                    yield root / controllers / each, 1 if controllers else 2


def _room_in(folder: Path, limit: str, usage: str, prefix: str) -> int:
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(stats[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
    return max(0, int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached)
