"""Compiles kernels once, and keeps the driver's pipeline cache on disk."""

import hashlib
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lahar.protocol.paths import read_cached, write_cached
from lahar.shaders import Shader, shaders
from lahar.worker.vulkan.api import ffi, lib, translated, vk
from lahar.worker.vulkan.info import DeviceInfo

PUSH_BYTES = 32
ROBUSTNESS = "VK_EXT_pipeline_robustness"

_MAX_CACHE_BYTES = 256 * 2**20
_DIGEST_BYTES = 32
_ROBUSTNESS_DISABLED = 1
# A VkPipelineShaderStageCreateFlagBits value that the wrapper lacks.
_REQUIRE_FULL_SUBGROUPS = 2


@dataclass(frozen=True)
class Kernel:
    """A shader and the values of its specialization constants."""

    name: str
    threads: int
    constants: tuple[tuple[str, int], ...]

    @property
    def shader(self) -> Shader:
        return shaders()[self.name]


@dataclass(frozen=True)
class Layout:
    module: Any
    descriptors: Any
    pipeline: Any


def cache_key(info: DeviceInfo) -> str:
    """Names what is cached about one device, driver and build of the shaders."""
    identity = [info.name, info.driver, *(shader.digest for shader in shaders().values())]
    return hashlib.sha256("\n".join(identity).encode()).hexdigest()[:16]


class Pipelines:
    def __init__(self, device: Any, info: DeviceInfo) -> None:
        self._device = device
        self._info = info
        self._lock = threading.Lock()
        self._layouts: dict[str, Layout] = {}
        self._pipelines: dict[Kernel, Any] = {}
        self._cache_name = f"pipelines/{cache_key(info)}"
        # Drivers trust the cache's body, so a damaged one must not reach them.
        stored = read_cached(self._cache_name)
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(data).digest() != digest or len(data) > _MAX_CACHE_BYTES:
            data = b""
        self._saved_bytes = len(data)
        create = vk.VkPipelineCacheCreateInfo(
            initialDataSize=len(data), pInitialData=ffi.from_buffer(data) if data else None
        )
        self._cache = vk.vkCreatePipelineCache(device, create, None)

    def close(self) -> None:
        for pipeline in self._pipelines.values():
            vk.vkDestroyPipeline(self._device, pipeline, None)
        for layout in self._layouts.values():
            vk.vkDestroyPipelineLayout(self._device, layout.pipeline, None)
            vk.vkDestroyDescriptorSetLayout(self._device, layout.descriptors, None)
            vk.vkDestroyShaderModule(self._device, layout.module, None)
        vk.vkDestroyPipelineCache(self._device, self._cache, None)

    def __getitem__(self, kernel: Kernel) -> tuple[Any, Layout]:
        return self._pipelines[kernel], self._layouts[kernel.name]

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Makes `kernels` available, in parallel. Safe to call from any thread."""
        with self._lock, translated("compiling kernels"):
            missing = {kernel for kernel in kernels if kernel not in self._pipelines}
            if not missing:
                return
            for name in {kernel.name for kernel in missing} - self._layouts.keys():
                self._layouts[name] = self._create_layout(shaders()[name])
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(self._create_pipeline, missing))
            self._save()

    def _create_layout(self, shader: Shader) -> Layout:
        code = shader.code()
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [
            vk.VkDescriptorSetLayoutBinding(slot, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, stage)
            for slot in range(len(shader.slots))
        ]
        descriptors = vk.vkCreateDescriptorSetLayout(
            self._device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings), None
        )
        pipeline = vk.VkPipelineLayoutCreateInfo(
            pSetLayouts=[descriptors],
            pPushConstantRanges=[vk.VkPushConstantRange(stage, 0, PUSH_BYTES)],
        )
        module = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        return Layout(
            vk.vkCreateShaderModule(self._device, module, None),
            descriptors,
            vk.vkCreatePipelineLayout(self._device, pipeline, None),
        )

    def _create_pipeline(self, kernel: Kernel) -> None:
        lanes, layout = self._info.subgroup_size, self._layouts[kernel.name]
        named = {"THREADS": kernel.threads, "LANES": min(lanes, 64), **dict(kernel.constants)}
        by_id = {0: kernel.threads} | {kernel.shader.constants[k]: v for k, v in named.items()}
        values = ffi.new("uint32_t[]", list(by_id.values()))
        specialization = vk.VkSpecializationInfo(
            pMapEntries=[vk.VkSpecializationMapEntry(id_, 4 * i, 4) for i, id_ in enumerate(by_id)],
            dataSize=ffi.sizeof(values),
            pData=values,
        )
        pinned = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=lanes)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=pinned if self._info.pins_subgroups else None,
            flags=_REQUIRE_FULL_SUBGROUPS if self._info.pins_subgroups else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=layout.module,
            pName="main",
            pSpecializationInfo=specialization,
        )
        # Some drivers check the bounds of every load unless they are told not to.
        unchecked = vk.VkPipelineRobustnessCreateInfoEXT(storageBuffers=_ROBUSTNESS_DISABLED)
        create = vk.VkComputePipelineCreateInfo(
            pNext=unchecked if ROBUSTNESS in self._info.extensions else None,
            stage=stage,
            layout=layout.pipeline,
        )
        made = vk.vkCreateComputePipelines(self._device, self._cache, 1, [create], None)
        self._pipelines[kernel] = made[0]

    def _save(self) -> None:
        size = ffi.new("size_t*")
        lib.vkGetPipelineCacheData(self._device, self._cache, size, ffi.NULL)
        if size[0] <= self._saved_bytes:
            return
        space = ffi.new("char[]", size[0])
        if lib.vkGetPipelineCacheData(self._device, self._cache, size, space) == vk.VK_SUCCESS:
            data = ffi.buffer(space, size[0])[:]
            write_cached(self._cache_name, hashlib.sha256(data).digest() + data)
            self._saved_bytes = len(data)
