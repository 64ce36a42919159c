"""What Lahar makes of each kind of device, given as the properties that its driver reports."""

from dataclasses import replace

import pytest

from lahar.worker.vulkan.vendors import MatrixShape, QueueFamily, Reported

ALL_WORK, COMPUTE_ONLY, TRANSFER_ONLY = QueueFamily(7, 64), QueueFamily(6, 64), QueueFamily(4, 64)


def device(vendor, driver, subgroups, pins, *shapes, usual=32, has_mixed_int8_dot=True):
    matrices = frozenset(MatrixShape(*shape, bits) for shape in shapes for bits in (16, 32))
    queues = [ALL_WORK, TRANSFER_ONLY, COMPUTE_ONLY]
    return Reported(
        vendor, driver, False, usual, subgroups, pins, has_mixed_int8_dot, queues, matrices
    )


SQUARE, NVIDIAS = (16, 16, 16), [(16, 16, 16), (16, 8, 16), (16, 8, 8)]
RDNA3 = device(0x1002, 3, (32, 64), True, SQUARE, usual=64)
# Subgroup size, tile and queue family.
EXPECTED = {
    "NVIDIA": (device(0x10DE, 4, (32, 32), True, *NVIDIAS), 32, (16, 16), 0),
    "NVK": (device(0x10DE, 24, (32, 32), False, *NVIDIAS), 32, (16, 16), 0),
    "Vega": (device(0x1002, 3, (64, 64), False, usual=64), 64, (0, 0), 2),
    "RDNA3 on RADV": (RDNA3, 32, (16, 16), 2),
    "RDNA3 on Windows": (replace(RDNA3, driver=1), 32, (16, 16), 2),
    "RDNA2 on Windows": (replace(RDNA3, driver=1, has_mixed_int8_dot=False), 32, (0, 0), 2),
    "RDNA2 on AMDVLK": (replace(RDNA3, driver=2, has_mixed_int8_dot=False), 32, (0, 0), 2),
    "A770": (device(0x8086, 6, (8, 32), True, (8, 8, 16)), 8, (0, 0), 0),
    "B580": (device(0x8086, 6, (16, 32), True, (8, 16, 16)), 16, (8, 16), 0),
    "MoltenVK": (device(0x106B, 14, (4, 32), False), 32, (0, 0), 0),
    "Any size, unpinned": (device(0x13B5, 9, (8, 32), False, SQUARE), 8, (0, 0), 0),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_subgroups_tiles_and_queue(name):
    reported, *expected = EXPECTED[name]
    assert [reported.subgroup_size, reported.tile, reported.queue_family] == expected


def test_only_nvidias_own_driver_gets_coherent_loads():
    assert [name for name, (reported, *_) in EXPECTED.items() if reported.sinks_loads] == ["NVIDIA"]


def test_a_compute_queue_without_a_clock_is_passed_over():
    assert replace(RDNA3, queue_families=[ALL_WORK, QueueFamily(6, 0)]).queue_family == 0
