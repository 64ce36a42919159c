"""An open Vulkan device, measured and ready to run sections."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from lahar.protocol.graph import Buffer, HardwareInfo
from lahar.protocol.messages import DeviceReport
from lahar.protocol.paths import read_cached, write_cached
from lahar.protocol.steps import Limits
from lahar.worker.gpu.segment import GpuSegment
from lahar.worker.gpu.store import GpuStore, Uploader
from lahar.worker.host.machine import free_host_bytes
from lahar.worker.jobs import Section
from lahar.worker.kernels.tuning import Tuner
from lahar.worker.vulkan.commands import Copy
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.instance import Instance
from lahar.worker.vulkan.memory import Home, Pool
from lahar.worker.vulkan.pipelines import cache_key
from lahar.worker.vulkan.recording import Recording

_PROBE_BYTES = 256 * 2**20
_PROBE_COPIES, _PROBE_RUNS = 4, 3


class Gpu:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.tuner = Tuner(device.info)
        self.bandwidth_gbps = _bandwidth_gbps(device)

    def untuned(self) -> "Gpu":
        """The same device, for work that is not worth measuring."""
        other = copy.copy(self)
        other.tuner = Tuner(self.device.info)
        other.tuner.measures = False
        return other

    def report(self) -> DeviceReport:
        info = self.device.info
        return DeviceReport(
            name=info.name,
            uuid=info.uuid,
            is_host=False,
            # Lavapipe's heap size is arbitrary: it allocates from the host.
            free_bytes=free_host_bytes() if info.kind == "software" else info.free_bytes,
            max_buffer_bytes=info.max_binding_bytes,
            hardware=HardwareInfo(
                bandwidth_gbps=self.bandwidth_gbps,
                compute_units=info.compute_units,
                wave_size=info.subgroup_size,
                preferred_workgroup_size=min(256, info.max_threads),
            ),
        )

    def prepare(
        self,
        sections: Sequence[Section],
        buffers: Mapping[str, Buffer],
        limits: Limits,
        stack: ExitStack,
    ) -> tuple[list[GpuSegment], Uploader]:
        """A segment for each section, which `stack` owns, and the way to their weights."""
        used = dict.fromkeys(
            name for part in sections for node in part.nodes for name in node.inputs
        )
        store = stack.enter_context(GpuStore(self.device, (buffers[name] for name in used), limits))
        segments = [
            stack.enter_context(GpuSegment(self, section, buffers, store, limits))
            for section in sections
        ]
        return segments, Uploader(self.device, store)


@contextlib.contextmanager
def open_gpu(
    choose: Callable[[list[DeviceInfo]], DeviceInfo], max_memory: int | None = None
) -> Iterator[Gpu]:
    with Instance() as instance, Device(instance, choose(instance.devices())) as device:
        gpu = Gpu(device)
        device.memory.max_bytes = max_memory
        yield gpu


def _bandwidth_gbps(device: Device) -> float:
    """Bytes read plus bytes written by large copies, measured once for each device and driver."""
    cache_name = f"bandwidth/{cache_key(device.info)}"
    with contextlib.suppress(ValueError):
        if 0 < (remembered := float(read_cached(cache_name))) < 1e9:
            return remembered
    size = max(2**20, min(_PROBE_BYTES, device.info.free_bytes // 32) // 4 * 4)
    with Pool(device.memory, Home.DEVICE) as pool:
        there = Copy(pool.region(size), pool.region(size))
        there_and_back = [there, Copy(there.target, there.source)]
        with Recording(device, there_and_back * (_PROBE_COPIES // 2)) as recording:
            best_ns = min(_time_ns(recording) for _ in range(_PROBE_RUNS))
    measured = round(2 * _PROBE_COPIES * size / best_ns, 2)
    write_cached(cache_name, str(measured).encode())
    return measured


def _time_ns(recording: Recording) -> int:
    started_ns = time.monotonic_ns()
    recording.run()
    return sum(recording.intervals_ns()) or time.monotonic_ns() - started_ns
