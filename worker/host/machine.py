"""The host as a device."""

import contextlib
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from lahar.protocol.graph import HardwareInfo
from lahar.protocol.messages import DeviceReport
from lahar.protocol.system import usable_cores
from lahar.worker.host.ceiling import host_gbps

_ASSUMED_CACHE_BYTES = 64 * 2**20
_KEPT_FREE_BYTES = 2 * 10**9
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller. Version 2 has one hierarchy, without a name.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *_cgroup_rooms()])


def spare_host_bytes() -> int:
    """What weights may take, and still leave room for Lahar's processes and for others."""
    free = free_host_bytes()
    return max(0, free - max(_KEPT_FREE_BYTES, free // 10))


def _cgroup_rooms(own: Path = _OWN_CGROUPS, root: Path = _CGROUPS) -> Iterator[int]:
    """What this process's cgroup, and each one above it, may still take. Cached files give way."""
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if names := _CGROUP_FILES.get(controllers):
                for each in (inner := Path(path.lstrip("/")), *inner.parents):
                    with contextlib.suppress(OSError, ValueError, KeyError):
                        yield _room_in(root / controllers / each, *names)


def _room_in(folder: Path, limit: str, usage: str, prefix: str) -> int:
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(stats[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
    return max(0, int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached)


def blas_threads(sharers: int = 1) -> int:
    """Idle BLAS threads spin, so on every core they would delay one another and the sockets."""
    cores = usable_cores()
    return max(1, (cores - cores // 8) // sharers)


def last_cache_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    return _ASSUMED_CACHE_BYTES


def cluster_uuid(device_uuid: str) -> str:
    """Mesa derives a UUID from the slot, so cards in two machines can have the same."""
    return f"{device_uuid} on {machine_id()}"


@cache
def machine_id() -> str:
    """The same in every container of a machine, unlike its name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


def host_report() -> DeviceReport:
    return DeviceReport(
        name="cpu",
        uuid="cpu",
        is_host=True,
        uses_host_memory=True,
        free_bytes=(free_bytes := free_host_bytes()),
        max_buffer_bytes=free_bytes,
        hardware=HardwareInfo(bandwidth_gbps=host_gbps()),
    )
