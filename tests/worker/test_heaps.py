"""Heap layouts of the kinds that drivers report."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from lahar.worker.vulkan.api import vk
from lahar.worker.vulkan.heaps import Flag, Heap, HeapLayout, MemoryType
from lahar.worker.vulkan.memory import Home, Pool

GIB = 2**30
HOST = Flag.VISIBLE | Flag.COHERENT


def layout(heaps, *types):
    return HeapLayout(
        [Heap(int(size * GIB), int(free * GIB)) for size, free in heaps],
        [MemoryType(*kind) for kind in types],
    )


SMALL_BAR = layout(
    [(0.25, 0.25), (32, 30), (8, 7)],
    (Flag.LOCAL | HOST, 0),
    (HOST, 1),
    (Flag.LOCAL, 2),
    (HOST | Flag.CACHED, 1),
    (Flag.LOCAL | Flag.AMD_COHERENT | Flag.AMD_UNCACHED, 2),
)
RESIZED_BAR = layout(
    [(24, 23), (16, 15)], (Flag(0), 1), (Flag.LOCAL | HOST, 0), (Flag.LOCAL, 0), (HOST, 1)
)
SPLIT_INTEGRATED = layout(
    [(20, 18), (0.5, 0.25)],
    (Flag.LOCAL, 1),
    (HOST, 0),
    (Flag.LOCAL | HOST, 1),
    (HOST | Flag.CACHED, 0),
)


def test_without_a_resizable_bar_nothing_goes_through_the_window():
    assert SMALL_BAR.capacity(is_unified=False) == (8 * GIB, 7 * GIB)
    assert SMALL_BAR.for_device(is_unified=False) == [2]
    assert SMALL_BAR.for_host()[:2] == [3, 1]


def test_with_one_results_are_still_read_from_the_hosts_memory():
    assert RESIZED_BAR.capacity(is_unified=False) == (24 * GIB, 23 * GIB)
    assert RESIZED_BAR.for_device(is_unified=False) == [2, 1]
    assert RESIZED_BAR.for_host()[0] == 3


def test_an_integrated_gpu_has_all_its_heaps():
    assert SPLIT_INTEGRATED.capacity(is_unified=True) == (20.5 * GIB, 18.25 * GIB)
    assert SPLIT_INTEGRATED.for_device(is_unified=True) == [0, 2, 1, 3]


def test_without_a_budget_some_of_the_heap_is_left_alone():
    size, free = HeapLayout([Heap(8 * GIB, None)], [MemoryType(Flag.LOCAL, 0)]).capacity(False)
    assert free == pytest.approx(0.85 * size)


def test_an_allocation_that_one_type_refuses_comes_from_the_next(gpu, monkeypatch):
    allocator, allocate, asked = gpu.device.memory, vk.vkAllocateMemory, []

    def refuse_the_first(device, request, callbacks):
        asked.append(request.allocationSize)
        if len(asked) == 1:
            raise vk.VkErrorOutOfDeviceMemory
        return allocate(device, request, callbacks)

    ranked = HeapLayout.for_device
    monkeypatch.setattr(HeapLayout, "for_device", lambda *arguments: 2 * ranked(*arguments))
    monkeypatch.setattr(vk, "vkAllocateMemory", refuse_the_first)
    with Pool(allocator, Home.DEVICE) as pool:
        assert pool.region(2**20).size == 2**20
    assert len(asked) == 2


def test_blocks_stay_far_below_an_advertised_limit(gpu):
    """Drivers that offer 4 GiB in one allocation have refused 2."""
    sizes = []
    allocator = SimpleNamespace(
        info=replace(gpu.device.info, max_allocation_bytes=4 * GIB),
        allocate=lambda size, _: sizes.append(size),
    )
    assert len(Pool(allocator, Home.DEVICE).regions(40 * [GIB // 8])) == 40
    assert sizes == 5 * [GIB]
