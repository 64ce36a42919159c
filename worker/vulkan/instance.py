"""Finds the Vulkan devices and reads their limits."""

from itertools import pairwise
from typing import Any, Self

from lahar.protocol.errors import LaharError
from lahar.protocol.system import GET_VULKAN_DRIVER
from lahar.worker.vulkan.api import ffi, translated, vk
from lahar.worker.vulkan.heaps import Flag, Heap, HeapLayout, MemoryType
from lahar.worker.vulkan.info import MAX_BINDINGS, DeviceInfo
from lahar.worker.vulkan.vendors import MatrixShape, QueueFamily, Reported

COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"

_VERSION = vk.VK_MAKE_VERSION(1, 3, 0)
_PORTABILITY = "VK_KHR_portability_enumeration"
_F16 = vk.VK_COMPONENT_TYPE_FLOAT16_KHR
_BITS = {_F16: 16, vk.VK_COMPONENT_TYPE_FLOAT32_KHR: 32}
_KINDS: Any = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_NO_DRIVER = f"the Vulkan loader found no driver. {GET_VULKAN_DRIVER}. Or use --device cpu"


class Instance:
    def __init__(self) -> None:
        offered = {found.extensionName for found in vk.vkEnumerateInstanceExtensionProperties(None)}
        portable = _PORTABILITY in offered
        create = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=vk.VkApplicationInfo(pApplicationName="lahar", apiVersion=_VERSION),
            ppEnabledExtensionNames=[_PORTABILITY] if portable else [],
        )
        with translated("starting Vulkan"):
            try:
                self._handle = vk.vkCreateInstance(create, None)
                self.physical = list(vk.vkEnumeratePhysicalDevices(self._handle))
            except (vk.VkErrorIncompatibleDriver, vk.VkErrorInitializationFailed):
                raise LaharError(_NO_DRIVER) from None
        if not self.physical:
            raise LaharError(_NO_DRIVER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vk.vkDestroyInstance(self._handle, None)

    def devices(self) -> list[DeviceInfo]:
        return [self._describe(index, physical) for index, physical in enumerate(self.physical)]

    def _describe(self, index: int, physical: Any) -> DeviceInfo:
        basic = vk.vkGetPhysicalDeviceProperties(physical)
        limits = basic.limits
        listed = vk.vkEnumerateDeviceExtensionProperties(physical, None)
        extensions = frozenset(extension.extensionName for extension in listed)
        v11 = vk.VkPhysicalDeviceVulkan11Properties()
        v12 = vk.VkPhysicalDeviceVulkan12Properties()
        v13 = vk.VkPhysicalDeviceVulkan13Properties()
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        problem: str | None = "it lacks Vulkan 1.3; update its driver"
        if basic.apiVersion >= _VERSION:
            _fill_properties(physical, v11, v12, v13)
            problem = _missing_feature(physical, v11, limits)
        kind = _KINDS.get(basic.deviceType, "other")
        has_matrices = COOPERATIVE_MATRIX in extensions and not problem
        reported = Reported(
            vendor=basic.vendorID,
            driver=v12.driverID,
            is_software=kind == "software",
            usual_subgroup=v11.subgroupSize,
            subgroups=(v13.minSubgroupSize or 1, v13.maxSubgroupSize),
            pins_subgroups=bool(v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT),
            has_mixed_int8_dot=bool(v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            queue_families=[QueueFamily(f.queueFlags, f.timestampValidBits) for f in families],
            matrix_shapes=frozenset(self._matrix_shapes(physical) if has_matrices else ()),
        )
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        if reported.pins_subgroups:
            threads = min(threads, v13.maxComputeWorkgroupSubgroups * reported.subgroup_size)
        layout = memory_layout(physical, "VK_EXT_memory_budget" in extensions)
        memory_bytes, free_bytes = layout.capacity(is_unified=kind == "integrated")
        return DeviceInfo(
            index=index,
            name=basic.deviceName,
            kind=kind,
            uuid=bytes(v11.deviceUUID).hex(),
            driver=f"{_text(v12.driverName)} {_text(v12.driverInfo)}".strip(),
            problem=problem,
            memory_bytes=memory_bytes,
            free_bytes=free_bytes,
            compute_units=_compute_units(physical, extensions),
            subgroup_size=reported.subgroup_size,
            pins_subgroups=reported.pins_subgroups,
            registers=reported.registers,
            transposes_tiles=reported.transposes_tiles,
            sinks_loads=reported.sinks_loads,
            max_threads=min(reported.most_threads, 1 << threads.bit_length() - 1),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            # Kernels index bytes with 32 bits, and some drivers treat the index as signed.
            max_binding_bytes=min(limits.maxStorageBufferRange, v11.maxMemoryAllocationSize, 2**31),
            max_allocation_bytes=min(v11.maxMemoryAllocationSize, v13.maxBufferSize),
            alignment=max(256, limits.minStorageBufferOffsetAlignment),
            queue_family=reported.queue_family,
            timestamp_bits=families[reported.queue_family].timestampValidBits,
            timestamp_period_ns=limits.timestampPeriod,
            int8_dot=bool(v13.integerDotProduct4x8BitPackedSignedAccelerated),
            tile=reported.tile[1],
            tile_height=reported.tile[0],
            fragments=reported.has_fragments,
            extensions=extensions,
        )

    def _matrix_shapes(self, physical: Any) -> set[MatrixShape]:
        matrices = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
        v12 = vk.VkPhysicalDeviceVulkan12Features()
        _fill_features(physical, matrices, v12)
        if not (matrices.cooperativeMatrix and v12.shaderFloat16 and v12.vulkanMemoryModel):
            return set()
        # The wrapper's version of this call leaves sType unset.
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self._handle, name.encode()))
        count = ffi.new("uint32_t*")
        query(physical, count, ffi.NULL)
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        shapes = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
        query(physical, count, shapes)
        return {
            MatrixShape(shape.MSize, shape.NSize, shape.KSize, _BITS[shape.CType])
            for shape in shapes
            if shape.AType == shape.BType == _F16 and shape.CType == shape.ResultType
            if shape.scope == vk.VK_SCOPE_SUBGROUP_KHR and shape.CType in _BITS
        }


def chained(*structs: Any) -> Any:
    """Links structs through pNext and returns the first. The caller keeps them all alive."""
    for struct, following in pairwise(structs):
        struct.pNext = ffi.addressof(following)
    return structs[0]


def _text(chars: Any) -> str:
    return str(ffi.string(chars).decode(errors="replace"))


def _fill_properties(physical: Any, *structs: Any) -> None:
    root = chained(vk.VkPhysicalDeviceProperties2(), *structs)
    vk.lib.vkGetPhysicalDeviceProperties2(physical, ffi.addressof(root))


def _fill_features(physical: Any, *structs: Any) -> None:
    root = chained(vk.VkPhysicalDeviceFeatures2(), *structs)
    vk.lib.vkGetPhysicalDeviceFeatures2(physical, ffi.addressof(root))


def _missing_feature(physical: Any, v11: Any, limits: Any) -> str | None:
    features = vk.VkPhysicalDeviceVulkan11Features()
    _fill_features(physical, features)
    if not features.storageBuffer16BitAccess:
        return "it lacks 16-bit storage buffers"
    if not v11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT:
        return "it lacks subgroup shuffles"
    if not v11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT:
        return "it lacks subgroup arithmetic"
    if limits.maxPerStageDescriptorStorageBuffers < MAX_BINDINGS:
        return f"it binds fewer than {MAX_BINDINGS} storage buffers"
    return None


def _compute_units(physical: Any, extensions: frozenset[str]) -> int:
    if "VK_NV_shader_sm_builtins" in extensions:
        _fill_properties(physical, nvidia := vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV())
        return int(nvidia.shaderSMCount)
    if "VK_AMD_shader_core_properties2" in extensions:
        _fill_properties(physical, amd := vk.VkPhysicalDeviceShaderCoreProperties2AMD())
        return int(amd.activeComputeUnitCount)
    return 0


def memory_layout(physical: Any, has_budget: bool) -> HeapLayout:
    budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    root = chained(vk.VkPhysicalDeviceMemoryProperties2(), *([budget] if has_budget else []))
    vk.lib.vkGetPhysicalDeviceMemoryProperties2(physical, ffi.addressof(root))
    found = root.memoryProperties
    heaps = [
        Heap(heap.size, max(0, budget.heapBudget[i] - budget.heapUsage[i]) if has_budget else None)
        for i, heap in enumerate(found.memoryHeaps[0 : found.memoryHeapCount])
    ]
    types = [
        MemoryType(Flag(kind.propertyFlags & 0xFF), kind.heapIndex)
        for kind in found.memoryTypes[0 : found.memoryTypeCount]
    ]
    return HeapLayout(heaps, types)
