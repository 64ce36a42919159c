"""Buffers, and regions of them."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import numpy as np

from lahar.protocol.errors import LaharError
from lahar.protocol.values import Array
from lahar.worker.vulkan.api import translated, vk
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.instance import memory_layout

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
# Drivers advertise far larger allocations than they reliably grant.
_BLOCK_BYTES = 2**30


class Home(Enum):
    DEVICE = auto()
    HOST = auto()


@dataclass(frozen=True, eq=False)
class Allocation:
    buffer: Any
    memory: Any
    size: int
    home: Home
    mapped: Array | None


@dataclass(frozen=True, slots=True)
class Region:
    allocation: Allocation
    offset: int
    size: int

    def part(self, offset: int, size: int) -> "Region":
        assert offset + size <= self.size
        return Region(self.allocation, self.offset + offset, size)

    def overlaps(self, other: "Region") -> bool:
        return (
            self.allocation is other.allocation
            and self.offset < other.offset + other.size
            and other.offset < self.offset + self.size
        )

    def view(self) -> Array:
        """The bytes of a region in host memory. Invalid once its pool is closed."""
        assert self.allocation.mapped is not None
        return self.allocation.mapped[self.offset : self.offset + self.size]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Allocator:
    """Allocates for pools, and holds their device memory to `max_bytes`."""

    def __init__(self, device: Any, physical: Any, info: DeviceInfo) -> None:
        self.info = info
        self.used_bytes = 0
        self._device, self._physical = device, physical
        self.max_bytes: int | None = None
        self._lock = threading.Lock()
        self._layout = memory_layout(physical, has_budget=False)

    def allocate(self, size: int, home: Home) -> Allocation:
        if size > self.info.max_allocation_bytes:
            raise LaharError(
                f"a buffer of {size:,} bytes is past {self.info.name}'s limit of "
                f"{self.info.max_allocation_bytes:,}"
            )
        self._account(size, home)
        with translated(f"allocating {size:,} bytes on {self.info.name}"):
            create = vk.VkBufferCreateInfo(size=size, usage=_USAGE)
            buffer = vk.vkCreateBuffer(self._device, create, None)
            needs = vk.vkGetBufferMemoryRequirements(self._device, buffer)
            try:
                memory = self._first_granted(needs, home)
            except vk.VkError:
                vk.vkDestroyBuffer(self._device, buffer, None)
                self._account(-size, home)
                raise
            vk.vkBindBufferMemory(self._device, buffer, memory, 0)
            mapped = None
            if home is Home.HOST:
                mapped = np.frombuffer(vk.vkMapMemory(self._device, memory, 0, size, 0), np.uint8)
        return Allocation(buffer, memory, size, home, mapped)

    def free_host_bytes(self) -> int:
        """How much of the host's memory the driver offers."""
        layout = memory_layout(self._physical, "VK_EXT_memory_budget" in self.info.extensions)
        return layout.heaps[layout.types[layout.for_host()[0]].heap].free

    def free(self, allocation: Allocation) -> None:
        vk.vkDestroyBuffer(self._device, allocation.buffer, None)
        vk.vkFreeMemory(self._device, allocation.memory, None)
        self._account(-allocation.size, allocation.home)

    def _account(self, change: int, home: Home) -> None:
        if home is Home.HOST:
            return
        with self._lock:
            if self.max_bytes is not None and self.used_bytes + change > self.max_bytes:
                raise LaharError(
                    f"{self.used_bytes + change:,} bytes of device memory are needed, but "
                    f"max_memory is {self.max_bytes:,}"
                )
            self.used_bytes += change

    def _first_granted(self, needs: Any, home: Home) -> Any:
        is_unified, layout = self.info.kind == "integrated", self._layout
        ranked = layout.for_host() if home is Home.HOST else layout.for_device(is_unified)
        *better, last = (index for index in ranked if needs.memoryTypeBits >> index & 1)

        def allocate(index: int) -> Any:
            request = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            return vk.vkAllocateMemory(self._device, request, None)

        for index in better:
            with suppress(vk.VkErrorOutOfDeviceMemory):
                return allocate(index)
        return allocate(last)


class Pool:
    """Allocations that are freed together."""

    def __init__(self, allocator: Allocator, home: Home) -> None:
        self._allocator = allocator
        self._home = home
        self._allocations: list[Allocation] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        while self._allocations:
            self._allocator.free(self._allocations.pop())

    def region(self, size: int) -> Region:
        self._allocations.append(self._allocator.allocate(size, self._home))
        return Region(self._allocations[-1], 0, size)

    def at_least(self, size: int) -> Region:
        """The newest allocation, or a new one if that is too small. Older ones stay valid."""
        newest = self._allocations[-1] if self._allocations else None
        if newest and newest.size >= size:
            return Region(newest, 0, newest.size)
        return self.region(round_up(max(size, 1), 2**16))

    def regions(self, sizes: Sequence[int]) -> list[Region]:
        """A region of each size, packed into few allocations."""
        info = self._allocator.info
        blocks: list[list[tuple[int, int]]] = []
        end = 0
        for size in sizes:
            if not blocks or end + size > min(_BLOCK_BYTES, info.max_allocation_bytes):
                blocks.append([])
                end = 0
            blocks[-1].append((end, size))
            end = round_up(end + size, info.alignment)
        wholes = [self.region(sum(block[-1])) for block in blocks]
        return [
            whole.part(*place)
            for whole, block in zip(wholes, blocks, strict=True)
            for place in block
        ]
