"""Compiles kernels once, and keeps the driver's pipeline cache on disk."""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lahar.protocol.paths import read_cached, write_cached
from lahar.protocol.system import return_freed_memory, usable_cores
from lahar.shaders import Shader, shaders
from lahar.worker.vulkan.api import ffi, lib, translated, vk
from lahar.worker.vulkan.info import DeviceInfo

ROBUSTNESS = "VK_EXT_pipeline_robustness"
STATISTICS = "VK_KHR_pipeline_executable_properties"

_MAX_CACHE_BYTES = 256 * 2**20
_DIGEST_BYTES = 32
_ROBUSTNESS_DISABLED, _ROBUST_BUFFER_ACCESS = 1, 2
# A VkPipelineShaderStageCreateFlagBits value that the wrapper lacks.
_REQUIRE_FULL_SUBGROUPS = 2
# VkPipelineCreateFlagBits values.
_DISPATCH_BASE, _CAPTURE_STATISTICS = 0x10, 0x40


@dataclass(frozen=True)
class Kernel:
    """A shader and the values of its specialization constants."""

    name: str
    threads: int
    constants: tuple[tuple[str, int], ...]
    has_base: bool = field(default=False, kw_only=True)
    """Whether a dispatch may start at any workgroup."""

    @property
    def shader(self) -> Shader:
        return shaders()[self.name]


@dataclass(frozen=True)
class UserKernel(Kernel):
    """A module that came with a graph. Its constants are named by their ids."""

    code: bytes = field(repr=False)
    entry_point: str
    slots: tuple[int, ...]
    """The binding of each buffer. Only the last is written."""
    push_words: int

    @cached_property
    def shader(self) -> Shader:
        return Shader(
            self.name,
            digest=hashlib.sha256(self.code).hexdigest(),
            bindings={str(slot): slot for slot in self.slots},
            writes=[str(self.slots[-1])],
            constants={name: int(name) for name, _ in self.constants},
            push={str(index): "I" for index in range(self.push_words)},
        )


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
    def __init__(self, device: Any, info: DeviceInfo, keeps_statistics: bool) -> None:
        self._device = device
        self._keeps_statistics = keeps_statistics
        self._info = info
        self._lock = threading.Lock()
        self._layouts: dict[str, Layout] = {}
        self._pipelines: dict[Kernel, tuple[Any, Layout]] = {}
        self._holders: Counter[UserKernel] = Counter()
        self._cache_name = f"pipelines/{cache_key(info)}"
        # Drivers trust the cache's body, so a damaged one must not reach them.
        stored = memoryview(read_cached(self._cache_name))
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(data).digest() != digest or len(data) > _MAX_CACHE_BYTES:
            data = data[:0]
        self._saved_bytes = len(data)
        create = vk.VkPipelineCacheCreateInfo(
            initialDataSize=len(data), pInitialData=ffi.from_buffer(data) if data else None
        )
        self._cache = vk.vkCreatePipelineCache(device, create, None)

    def close(self) -> None:
        for pipeline, _ in self._pipelines.values():
            vk.vkDestroyPipeline(self._device, pipeline, None)
        for layout in self._layouts.values():
            self._destroy_layout(layout)
        vk.vkDestroyPipelineCache(self._device, self._cache, None)

    def __getitem__(self, kernel: Kernel) -> tuple[Any, Layout]:
        return self._pipelines[kernel]

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Makes `kernels` available, in parallel. Safe to call from any thread."""
        # A caller that needs nothing new must not wait for another's compile.
        if not (missing := {kernel for kernel in kernels if kernel not in self._pipelines}):
            return
        with self._lock, translated("compiling kernels"):
            missing -= self._pipelines.keys()
            for name in {kernel.name for kernel in missing} - self._layouts.keys():
                self._layouts[name] = self._create_layout(shaders()[name], shaders()[name].code())
            with ThreadPoolExecutor(usable_cores()) as threads:
                list(threads.map(self._create_pipeline, missing))
            self._save()
        return_freed_memory()

    def statistics(self, kernel: Kernel) -> dict[str, int]:
        """The driver's counts for a compiled kernel, such as of registers and spills."""
        name = "vkGetPipelineExecutableStatisticsKHR"
        query = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(self._device, name.encode()))
        subject = vk.VkPipelineExecutableInfoKHR(pipeline=self[kernel][0])
        query(self._device, ffi.addressof(subject), count := ffi.new("uint32_t*"), ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
        found = ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * count[0])
        query(self._device, ffi.addressof(subject), count, found)
        is_count = vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR
        return {ffi.string(s.name).decode(): s.value.u64 for s in found if s.format == is_count}

    @contextmanager
    def holding(self, kernel: UserKernel, doing: str) -> Iterator[None]:
        """Makes `kernel` available within the block. It stays out of the cache on disk."""
        with self._lock, translated(doing):
            if not self._holders[kernel]:
                self._pipelines[kernel] = self._create_user_pipeline(kernel)
            self._holders[kernel] += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= Counter([kernel])
                if not self._holders[kernel]:
                    pipeline, layout = self._pipelines.pop(kernel)
                    vk.vkDestroyPipeline(self._device, pipeline, None)
                    self._destroy_layout(layout)

    def _destroy_layout(self, layout: Layout) -> None:
        vk.vkDestroyPipelineLayout(self._device, layout.pipeline, None)
        vk.vkDestroyDescriptorSetLayout(self._device, layout.descriptors, None)
        vk.vkDestroyShaderModule(self._device, layout.module, None)

    def _create_layout(self, shader: Shader, code: bytes) -> Layout:
        push_bytes = 4 * max(1, len(shader.push))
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
            pPushConstantRanges=[vk.VkPushConstantRange(stage, 0, push_bytes)],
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
        pinned = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=lanes)
        stage: dict[str, Any] = {"pName": "main"}
        if self._info.pins_subgroups:
            stage["pNext"] = pinned
        if self._info.pins_subgroups or self._info.tile:
            stage["flags"] = _REQUIRE_FULL_SUBGROUPS
        flags = _DISPATCH_BASE * kernel.has_base | _CAPTURE_STATISTICS * self._keeps_statistics
        # Some drivers check the bounds of every load unless they are told not to.
        pipeline = self._link(layout, by_id, stage, _ROBUSTNESS_DISABLED, self._cache, flags)
        self._pipelines[kernel] = pipeline, layout

    def _create_user_pipeline(self, kernel: UserKernel) -> tuple[Any, Layout]:
        layout = self._create_layout(kernel.shader, kernel.code)
        by_id = {kernel.shader.constants[name]: word for name, word in kernel.constants}
        stage = {"pName": ffi.new("char[]", kernel.entry_point.encode())}
        try:
            return self._link(layout, by_id, stage, _ROBUST_BUFFER_ACCESS, ffi.NULL), layout
        except BaseException:
            self._destroy_layout(layout)
            raise

    def _link(
        self,
        layout: Layout,
        constants: Mapping[int, int],
        stage_fields: Mapping[str, Any],
        robustness: int,
        cache: Any,
        flags: int = 0,
    ) -> Any:
        values = ffi.new("uint32_t[]", list(constants.values()))
        entries = [vk.VkSpecializationMapEntry(id_, 4 * i, 4) for i, id_ in enumerate(constants)]
        specialization = vk.VkSpecializationInfo(
            pMapEntries=entries, dataSize=ffi.sizeof(values), pData=values
        )
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=layout.module,
            pSpecializationInfo=specialization if constants else None,
            **stage_fields,
        )
        bounds = vk.VkPipelineRobustnessCreateInfoEXT(storageBuffers=robustness)
        create = vk.VkComputePipelineCreateInfo(
            pNext=bounds if ROBUSTNESS in self._info.extensions else None,
            flags=flags,
            stage=stage,
            layout=layout.pipeline,
        )
        return vk.vkCreateComputePipelines(self._device, cache, 1, [create], None)[0]

    def _save(self) -> None:
        size = ffi.new("size_t*")
        lib.vkGetPipelineCacheData(self._device, self._cache, size, ffi.NULL)
        if size[0] <= self._saved_bytes:
            return
        # It can be hundreds of megabytes, and a copy would keep steps waiting for the interpreter.
        stored = np.empty(_DIGEST_BYTES + size[0], np.uint8).data
        space = ffi.from_buffer(stored[_DIGEST_BYTES:])
        if lib.vkGetPipelineCacheData(self._device, self._cache, size, space) == vk.VK_SUCCESS:
            stored = stored[: _DIGEST_BYTES + size[0]]
            stored[:_DIGEST_BYTES] = hashlib.sha256(stored[_DIGEST_BYTES:]).digest()
            write_cached(self._cache_name, stored)
            self._saved_bytes = size[0]
