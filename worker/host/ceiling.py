"""The rates that reports hold NumPy ops against."""

import platform
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
from threadpoolctl import threadpool_info

from lahar.protocol.paths import cache_dir, locked, read_cached, write_cached

_SIDE = 384
# Beyond most processors' caches.
_ROWS, _COLUMNS = 8192, 4096
_RUNS = 5


@cache
def host_gflops() -> float:
    def measure() -> float:
        matrix = np.ones((_SIDE, _SIDE), np.float32)
        return 2 * _SIDE**3 / _least_ns(lambda: matrix @ matrix)

    return _remembered("gflops", measure)


@cache
def host_gbps() -> float:
    def measure() -> float:
        matrix = np.ones((_ROWS, _COLUMNS), np.float32)
        return matrix.nbytes / _least_ns(lambda: matrix @ matrix[0])

    return _remembered("gbps", measure)


def _least_ns(work: Callable[[], object]) -> float:
    return 1e9 * min(timeit.repeat(work, number=1, repeat=_RUNS))


def _remembered(unit: str, measure: Callable[[], float]) -> float:
    """Workers that start together would slow one another, so one measures for all."""
    threads = max((pool["num_threads"] for pool in threadpool_info()), default=1)
    name = f"host/{platform.node()}-{threads}-{unit}"
    with locked(cache_dir() / "host"):
        with suppress(ValueError):
            if 0 < (rate := float(read_cached(name))) < 1e9:
                return rate
        write_cached(name, str(rate := max(0.01, round(measure(), 2))).encode())
    return rate
