"""A logical device with one compute queue."""

import threading
from typing import Any, NamedTuple, Self

from lahar.worker.vulkan.api import check, ffi, lib, translated, vk
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.instance import COOPERATIVE_MATRIX, Instance, chained
from lahar.worker.vulkan.memory import Allocator
from lahar.worker.vulkan.pipelines import ROBUSTNESS, STATISTICS, Pipelines

_PORTABILITY_SUBSET = "VK_KHR_portability_subset"


class ShaderLimits(NamedTuple):
    """For a user's kernel, whose subgroup size is left to the driver."""

    workgroup: tuple[int, ...]
    threads: int
    subgroup_operations: int
    """VkSubgroupFeatureFlags."""


class Device:
    """Uses only what `info` lists, so a caller can narrow it to mimic a lesser device."""

    def __init__(
        self, instance: Instance, info: DeviceInfo, keeps_statistics: bool = False
    ) -> None:
        self.info = info
        physical = instance.physical[info.index]
        with translated(f"opening {info.name}"):
            self.handle = _create_device(physical, info, keeps_statistics)
        self._queue = vk.vkGetDeviceQueue(self.handle, info.queue_family, 0)
        self._queue_lock = threading.Lock()
        self.shader_limits = _shader_limits(physical)
        self.memory = Allocator(self.handle, physical, info)
        self.pipelines = Pipelines(self.handle, info, keeps_statistics)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        lib.vkDeviceWaitIdle(self.handle)
        self.pipelines.close()
        vk.vkDestroyDevice(self.handle, None)

    def submit(self, submission: Any, fence: Any = ffi.NULL) -> None:
        # Loading and tuning submit from threads.
        with self._queue_lock:
            check(lib.vkQueueSubmit(self._queue, 1, submission, fence), "submitting work")


def _shader_limits(physical: Any) -> ShaderLimits:
    v11 = vk.VkPhysicalDeviceVulkan11Properties()
    root = chained(vk.VkPhysicalDeviceProperties2(), v11)
    lib.vkGetPhysicalDeviceProperties2(physical, ffi.addressof(root))
    limits = root.properties.limits
    return ShaderLimits(
        tuple(limits.maxComputeWorkGroupSize),
        limits.maxComputeWorkGroupInvocations,
        v11.subgroupSupportedOperations,
    )


def _create_device(physical: Any, info: DeviceInfo, keeps_statistics: bool) -> Any:
    tiles = bool(info.tile)
    features = [
        vk.VkPhysicalDeviceVulkan11Features(storageBuffer16BitAccess=True),
        vk.VkPhysicalDeviceVulkan12Features(
            shaderFloat16=tiles, vulkanMemoryModel=tiles, vulkanMemoryModelDeviceScope=tiles
        ),
        vk.VkPhysicalDeviceVulkan13Features(
            shaderIntegerDotProduct=True,
            subgroupSizeControl=True,
            computeFullSubgroups=True,
            maintenance4=True,
        ),
    ]
    extensions = list(info.extensions & {_PORTABILITY_SUBSET})
    if tiles:
        features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True))
        extensions.append(COOPERATIVE_MATRIX)
    if ROBUSTNESS in info.extensions:
        features.append(vk.VkPhysicalDevicePipelineRobustnessFeaturesEXT(pipelineRobustness=True))
        extensions.append(ROBUSTNESS)
    if keeps_statistics:
        features.append(
            vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(pipelineExecutableInfo=True)
        )
        extensions.append(STATISTICS)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=info.queue_family, pQueuePriorities=[1.0])
    create = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
    return vk.vkCreateDevice(physical, chained(create, *features), None)
