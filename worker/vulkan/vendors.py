"""How to use a device, from what its driver reports. The vendors' peculiarities are all here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lahar.worker.vulkan.info import FEW_REGISTERS

AMD, APPLE, INTEL, NVIDIA = 0x1002, 0x106B, 0x8086, 0x10DE

_UNLIMITED = 2**16
# VkDriverId values.
_AMD_OWN_DRIVERS, _NVIDIA_OWN_DRIVER = (1, 2), 4
# VkQueueFlagBits values.
_GRAPHICS, _COMPUTE = 1, 2
# M, and N, which is K too. Intel's Xe2 has only the second.
_TILES = ((16, 16), (8, 16), (8, 8))


class QueueFamily(NamedTuple):
    flags: int
    timestamp_bits: int


class MatrixShape(NamedTuple):
    """A cooperative product of f16 matrices."""

    m: int
    n: int
    k: int
    sum_bits: int


@dataclass(frozen=True)
class Reported:
    vendor: int
    driver: int
    is_software: bool
    usual_subgroup: int
    subgroups: tuple[int, int]
    """The least and the most."""
    pins_subgroups: bool
    has_mixed_int8_dot: bool
    queue_families: Sequence[QueueFamily]
    matrix_shapes: frozenset[MatrixShape]

    @property
    def subgroup_size(self) -> int:
        least, most = self.subgroups
        if self.vendor == APPLE:
            # MoltenVK reports a least size of 4, which no Apple GPU uses for compute.
            return self.usual_subgroup
        if self.vendor == INTEL or not self.pins_subgroups:
            # Intel's lanes share one set of registers, so wider subgroups spill.
            return least
        return max(least, min(32, most))

    @property
    def registers(self) -> int:
        """For each thread. NVIDIA's variants were chosen by timing them, so none is ruled out."""
        if self.is_software:
            return _UNLIMITED
        return {APPLE: FEW_REGISTERS, INTEL: FEW_REGISTERS, NVIDIA: _UNLIMITED}.get(
            self.vendor, 256
        )

    @property
    def most_threads(self) -> int:
        """In a larger workgroup, RDNA2 gives each thread half its registers."""
        return 512 if self.vendor == AMD else 1024

    @property
    def transposes_tiles(self) -> bool:
        return self.vendor == NVIDIA or self.is_software

    @property
    def sinks_loads(self) -> bool:
        return self.driver == _NVIDIA_OWN_DRIVER

    @property
    def queue_family(self) -> int:
        """On AMD, long work on the graphics queue would hold up the desktop."""
        families = self.queue_families
        usable = [index for index, family in enumerate(families) if family.flags & _COMPUTE]
        apart = [
            index
            for index in usable
            if not families[index].flags & _GRAPHICS and families[index].timestamp_bits
        ]
        return ((self.vendor == AMD and apart) or usable or [0])[0]

    @property
    def tile(self) -> tuple[int, int]:
        """The M and the N of the cooperative matrices to use, or zeros."""
        is_size_known = self.pins_subgroups or self.subgroups[0] == self.subgroups[1]
        # AMD's own drivers offer them before RDNA3 too, which has no matrix units. That
        # generation also brought the dot product of mixed signs.
        are_emulated = self.driver in _AMD_OWN_DRIVERS and not self.has_mixed_int8_dot
        for m, n in _TILES if is_size_known and not are_emulated else ():
            # Lavapipe offers tiles of 8 to wider subgroups too, and crashes compiling them.
            is_safe = not self.is_software or n == self.subgroup_size
            if is_safe and {MatrixShape(m, n, n, bits) for bits in (16, 32)} <= self.matrix_shapes:
                return m, n
        return 0, 0

    @property
    def has_fragments(self) -> bool:
        return self.subgroup_size == 32 and MatrixShape(16, 8, 16, 32) in self.matrix_shapes
