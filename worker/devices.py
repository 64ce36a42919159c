"""Opens the device that a worker's settings ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lahar.protocol.system import GET_VULKAN_DRIVER
from lahar.worker.config import WorkerConfig
from lahar.worker.vulkan.info import DeviceInfo, choose_device

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

SOFTWARE_ONLY = (
    f"Vulkan offers only a software device, which runs slowly on the CPU, and no driver for a GPU. "
    f"{GET_VULKAN_DRIVER}"
)

# The imports below wait until they are needed, so that `--device cpu` works without Vulkan.


def list_devices() -> list[DeviceInfo]:
    from lahar.worker.vulkan.instance import Instance

    with Instance() as instance:
        return instance.devices()


@contextmanager
def open_device(config: WorkerConfig, turn: int = 0) -> Iterator["Gpu | None"]:
    """None stands for the host."""
    if config.device == "cpu":
        yield None
        return
    from lahar.worker.gpu.backend import open_gpu

    def choose(devices: list[DeviceInfo]) -> DeviceInfo:
        info = choose_device(devices, config.device, turn)
        return replace(
            info,
            int8_dot=info.int8_dot and "int8_dot" not in config.disable,
            tile=0 if "cooperative_matrix" in config.disable else info.tile,
        )

    with open_gpu(choose, config.max_memory) as gpu:
        yield gpu
