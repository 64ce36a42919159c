"""The host as a device."""

import contextlib
import os
import platform
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from lahar.protocol.graph import HardwareInfo
from lahar.protocol.messages import DeviceReport

_PROBE_BYTES = 32 * 2**20
_ASSUMED_CACHE_BYTES = 64 * 2**20


def free_host_bytes() -> int:
    return psutil.virtual_memory().available


def blas_threads(sharers: int = 1) -> int:
    """Idle BLAS threads spin, so on every core they would delay one another and the sockets."""
    cores = os.cpu_count() or 1
    return max(1, (cores - cores // 8) // sharers)


def last_cache_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    return _ASSUMED_CACHE_BYTES


def cluster_uuid(device_uuid: str) -> str:
    """Mesa derives a UUID from the slot, so cards in two machines can have the same."""
    return f"{device_uuid} on {_machine_id()}"


@cache
def _machine_id() -> str:
    """The same in every container of a machine, unlike its name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


def host_report() -> DeviceReport:
    source, target = np.ones((2, _PROBE_BYTES), np.uint8)
    started_ns = time.perf_counter_ns()
    target[:] = source
    bandwidth_gbps = round(2 * _PROBE_BYTES / (time.perf_counter_ns() - started_ns), 2)
    return DeviceReport(
        name="cpu",
        uuid="cpu",
        is_host=True,
        uses_host_memory=True,
        free_bytes=(free_bytes := free_host_bytes()),
        max_buffer_bytes=free_bytes,
        hardware=HardwareInfo(bandwidth_gbps=bandwidth_gbps),
    )
