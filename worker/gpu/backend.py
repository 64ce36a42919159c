"""An open Vulkan device, measured and ready to run sections."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from lahar.protocol.graph import Buffer, HardwareInfo
from lahar.protocol.messages import DeviceReport
from lahar.protocol.offload import Offload
from lahar.protocol.steps import Limits
from lahar.worker.gpu.ceilings import Ceilings
from lahar.worker.gpu.probes import bandwidth_gbps, bus_gbps, fragments_work
from lahar.worker.gpu.recorder import Recorder
from lahar.worker.gpu.segment import GpuSegment
from lahar.worker.gpu.store import GpuStore, Uploader
from lahar.worker.host.machine import free_host_bytes, machine_id, spare_host_bytes
from lahar.worker.kernels.tuning import Tuner
from lahar.worker.steps import Section
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.instance import Instance


class Gpu:
    def __init__(self, device: Device) -> None:
        if device.info.tile and device.info.fragments:
            device.info = replace(device.info, fragments=fragments_work(device))
        self.device = device
        self.tuner = Tuner(device.info)
        self.bandwidth_gbps = bandwidth_gbps(device)
        self.bus_gbps = bus_gbps(device)
        self.ceilings = Ceilings.of(device)
        self.last_step_s = 0.0

    def untuned(self) -> "Gpu":
        """The same device, for work that is not worth measuring."""
        other = copy.copy(self)
        other.tuner = Tuner(self.device.info)
        other.tuner.measures = False
        return other

    def report(self) -> DeviceReport:
        info = self.device.info
        # A software device has no memory of its own to outgrow, unless `max_memory` gives it one.
        offloads = info.kind != "software" or self.device.memory.max_bytes is not None
        host_bytes = min(spare_host_bytes(), self.device.memory.free_host_bytes())
        # Lavapipe's heap size is arbitrary: it allocates from the host.
        limits = {"software": (free := free_host_bytes()), "integrated": min(free, info.free_bytes)}
        return DeviceReport(
            name=info.name,
            uuid=info.uuid,
            is_host=False,
            uses_host_memory=info.kind in ("software", "integrated"),
            free_bytes=limits.get(info.kind, info.free_bytes),
            max_buffer_bytes=info.max_binding_bytes,
            hardware=HardwareInfo(
                bandwidth_gbps=self.bandwidth_gbps,
                compute_units=info.compute_units,
                wave_size=info.subgroup_size,
                preferred_workgroup_size=min(256, info.max_threads),
            ),
            bus_gbps=self.bus_gbps if offloads else 0,
            free_host_bytes=spare_host_bytes() if info.kind == "software" else host_bytes,
            machine=machine_id(),
        )

    def prepare(
        self,
        sections: Sequence[Section],
        buffers: Mapping[str, Buffer],
        limits: Limits,
        offload: Offload,
        stack: ExitStack,
    ) -> tuple[list[GpuSegment], Uploader]:
        """A segment for each section, which `stack` owns, and the way to their weights."""
        store = stack.enter_context(GpuStore(self.device, sections, buffers, limits, offload))
        recorders = (Recorder(self, section, buffers, store, limits) for section in sections)
        segments = [GpuSegment(stack.enter_context(each)) for each in recorders]
        return segments, Uploader(self.device, store)


@contextlib.contextmanager
def open_gpu(
    choose: Callable[[list[DeviceInfo]], DeviceInfo], max_memory: int | None = None
) -> Iterator[Gpu]:
    with Instance() as instance, Device(instance, choose(instance.devices())) as device:
        gpu = Gpu(device)
        device.memory.max_bytes = max_memory
        yield gpu
