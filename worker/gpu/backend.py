"""An open Vulkan device, measured and ready to run sections."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from lahar.protocol.graph import Buffer, HardwareInfo
from lahar.protocol.messages import DeviceReport
from lahar.protocol.steps import Limits
from lahar.worker.gpu.ceilings import Ceilings
from lahar.worker.gpu.probes import bandwidth_gbps, fragments_work
from lahar.worker.gpu.segment import GpuSegment
from lahar.worker.gpu.store import GpuStore, Uploader
from lahar.worker.host.machine import free_host_bytes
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
        self.ceilings = Ceilings.of(device)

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
            uses_host_memory=info.kind in ("software", "integrated"),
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
