"""The arithmetic rate that reports hold NumPy ops against."""

import timeit
from functools import cache

import numpy as np

_SIDE = 384


@cache
def host_gflops() -> float:
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))
    return round(2 * _SIDE**3 / seconds / 1e9, 2)
