"""What only running something tells about a device."""

import contextlib
import time

import numpy as np

from lahar.protocol.errors import LaharError
from lahar.protocol.paths import read_cached, write_cached
from lahar.worker.kernels.dispatch import ceil_div, kernel, long_x
from lahar.worker.vulkan.commands import Launch
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.memory import Home, Pool
from lahar.worker.vulkan.pipelines import cache_key
from lahar.worker.vulkan.recording import Recording

# Bytes, passes over them in a run, and seconds. An idle GPU is slow to raise its clocks.
_EFFORT, _SOFTWARE_EFFORT = (2**30, 16, 1.0), (2**25, 1, 0.0)
_BUS_EFFORT = (2**28, 1, 0.3)
_FEWEST_RUNS = 2


def bandwidth_gbps(device: Device) -> float:
    """How fast a kernel reads a large buffer, measured once for each device and driver."""
    return _read_gbps(device, "bandwidth", Home.DEVICE, _EFFORT)


def bus_gbps(device: Device) -> float:
    """The same for a buffer in the host's memory. 0 if the device has no other, or is refused."""
    if device.info.kind == "software":
        return bandwidth_gbps(device)
    with contextlib.suppress(LaharError):
        if device.info.kind != "integrated":
            return _read_gbps(device, "bus", Home.HOST, _BUS_EFFORT)
    return 0


def _read_gbps(device: Device, kind: str, home: Home, effort: tuple[int, int, float]) -> float:
    cache_name = f"{kind}/{cache_key(device.info)}"
    with contextlib.suppress(ValueError):
        if 0 < (remembered := float(read_cached(cache_name))) < 1e9:
            return remembered
    info = device.info
    most_bytes, passes, seconds = _SOFTWARE_EFFORT if info.kind == "software" else effort
    size = max(2**20, min(most_bytes, info.free_bytes // 32, info.max_binding_bytes) // 16 * 16)
    threads = min(256, info.max_threads)
    times_ns: list[int] = []
    with Pool(device.memory, home) as pool:
        source, result = pool.regions([size, 16])
        read = Launch(
            kernel("read_probe", threads),
            {"source": source, "result": result},
            {"count": size // 16},
            long_x(ceil_div(size, 64 * threads)),
        )
        with Recording(device, [read] * passes) as reads:
            deadline = time.perf_counter() + seconds
            while len(times_ns) < _FEWEST_RUNS or time.perf_counter() < deadline:
                times_ns.append(time_ns(reads))
    measured = round(passes * size / min(times_ns), 2)
    write_cached(cache_name, str(measured).encode())
    return measured


def fragments_work(device: Device) -> bool:
    """Whether threads hold the elements that shaders/include/fragments.glsl assumes."""
    # The upper eight rows, the lower eight, and eight tokens.
    values = np.random.default_rng(0).integers(-8, 9, (3, 8, 16)).astype(np.float16)
    expected = np.einsum("hrk,tk->rth", values[:2], values[2], dtype=np.float32)
    with Pool(device.memory, Home.HOST) as pool:
        operands, result = pool.regions([values.nbytes, expected.nbytes])
        operands.view()[:] = values.reshape(-1).view(np.uint8)
        bindings = {"operands": operands, "result": result}
        with Recording(
            device, [Launch(kernel("fragment_probe", 32), bindings, {}, (1, 1, 1))]
        ) as run:
            run.run()
        return np.array_equal(result.view().view(np.float32), expected.reshape(-1))


def time_ns(recording: Recording) -> int:
    started_ns = time.perf_counter_ns()
    recording.run()
    return sum(recording.intervals_ns()) or time.perf_counter_ns() - started_ns
