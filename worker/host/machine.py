"""The host as a device."""

import contextlib
import platform
from functools import cache
from pathlib import Path

import psutil

from lahar.protocol.cgroups import memory_rooms
from lahar.protocol.graph import HardwareInfo
from lahar.protocol.messages import DeviceReport
from lahar.protocol.system import usable_cores
from lahar.worker.host.ceiling import host_gbps

_ASSUMED_CACHE_BYTES = 64 * 2**20
_KEPT_FREE_BYTES = 2 * 10**9


def free_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *memory_rooms()])


def spare_host_bytes() -> int:
    """What weights may take, and still leave room for Lahar's processes and for others."""
    free = free_host_bytes()
    return max(0, free - max(_KEPT_FREE_BYTES, free // 10))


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
