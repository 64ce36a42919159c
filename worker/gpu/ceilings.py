"""The arithmetic and launch rates that reports hold each dispatch against."""

import contextlib
import time
from functools import cache
from typing import Self

import numpy as np
from pydantic import ValidationError

from lahar.protocol.paths import read_cached, write_cached
from lahar.protocol.values import Count, Frozen
from lahar.shaders import shaders
from lahar.worker.gpu.probes import time_ns
from lahar.worker.kernels.dispatch import kernel
from lahar.worker.vulkan.commands import Launch
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.memory import Home, Pool
from lahar.worker.vulkan.pipelines import Kernel, cache_key
from lahar.worker.vulkan.recording import Recording

# Workgroups, and rounds in each.
_EFFORT, _SOFTWARE_EFFORT = (8192, 256), (16, 64)
_SECONDS_EACH = 0.03
_FEWEST_RUNS = 3
_OPERATIONS_PER_ROUND = 64
_PRODUCTS_PER_ROUND = 8
_OPERAND_BYTES = 2**13
_EMPTY_LAUNCHES = 32


class Ceilings(Frozen):
    """Zero where the device lacks the means."""

    float_gflops: float
    int8_gflops: float
    tiles_gflops: float
    launch_ns: Count

    @classmethod
    def of(cls, device: Device) -> Self:
        """Measured once for each device and driver, while the bandwidth probe has its clocks up."""
        info = device.info
        cache_name = f"ceilings/{cache_key(info)}-{info.tile}-{info.int8_dot:d}"
        with contextlib.suppress(ValidationError):
            return cls.model_validate_json(read_cached(cache_name))
        with Pool(device.memory, Home.HOST) as pool:
            probe = _Probe(device, pool)
            measured = cls(
                float_gflops=probe.scalars("float_probe"),
                int8_gflops=probe.scalars("int8_probe") if info.int8_dot else 0,
                tiles_gflops=probe.tiles() if info.tile else 0,
                launch_ns=probe.launch_ns(),
            )
        write_cached(cache_name, measured.model_dump_json().encode())
        return measured

    def gflops_for(self, dispatch: str) -> float:
        """The rate of the fastest kind of arithmetic that a dispatch's shader has."""
        shader = dispatch.partition(".")[0]
        return max(
            self.float_gflops,
            self.int8_gflops if _uses(shader, b"_integer_dot_product") else 0,
            self.tiles_gflops if _uses(shader, b"_cooperative_matrix") else 0,
        )


@cache
def _uses(shader: str, extension: bytes) -> bool:
    return shader in shaders() and extension in shaders()[shader].code()


class _Probe:
    def __init__(self, device: Device, pool: Pool) -> None:
        self._device = device
        is_software = device.info.kind == "software"
        self._groups, self._rounds = _SOFTWARE_EFFORT if is_software else _EFFORT
        self._threads = min(128, device.info.max_threads)
        source, result = pool.regions([_OPERAND_BYTES, 16])
        source.view()[:] = 0
        self._bindings = {"source": source, "result": result}

    def scalars(self, shader: str) -> float:
        return self._gflops(kernel(shader, self._threads), self._threads * _OPERATIONS_PER_ROUND)

    def tiles(self) -> float:
        info = self._device.info
        products = self._threads // info.subgroup_size * _PRODUCTS_PER_ROUND
        tiles = kernel("tiles_probe", self._threads, TILE=info.tile, HEIGHT=info.tile_height)
        return self._gflops(tiles, products * 2 * info.tile_height * info.tile**2)

    def launch_ns(self) -> int:
        """What a dispatch that does nothing takes in a sampled step."""
        idle = Launch(
            kernel("float_probe", self._threads), self._bindings, {"rounds": 0}, (1, 1, 1)
        )
        with Recording(self._device, [idle] * _EMPTY_LAUNCHES, range(_EMPTY_LAUNCHES)) as run:
            run.run()
            return int(np.median(run.intervals_ns() or [0]))

    def _gflops(self, probe: Kernel, operations_per_round: int) -> float:
        launch = Launch(probe, self._bindings, {"rounds": self._rounds}, (self._groups, 1, 1))
        with Recording(self._device, [launch]) as run:
            times_ns: list[int] = []
            deadline = time.perf_counter() + _SECONDS_EACH
            while len(times_ns) < _FEWEST_RUNS or time.perf_counter() < deadline:
                times_ns.append(time_ns(run))
        return round(self._groups * self._rounds * operations_per_round / min(times_ns), 2)
