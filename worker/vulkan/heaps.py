"""A device's memory heaps as plain data: how much they hold, and which types to allocate from."""

from collections.abc import Sequence
from enum import IntFlag
from typing import NamedTuple

# Without VK_EXT_memory_budget, what the desktop and other programs hold is unknown.
_UNBUDGETED_SHARE = 0.85


class Flag(IntFlag):
    """VkMemoryPropertyFlagBits."""

    LOCAL = 0x1
    VISIBLE = 0x2
    COHERENT = 0x4
    CACHED = 0x8
    LAZY = 0x10
    PROTECTED = 0x20
    AMD_COHERENT = 0x40
    AMD_UNCACHED = 0x80


_MAPPABLE = Flag.VISIBLE | Flag.COHERENT
_NEEDS_A_FEATURE = Flag.LAZY | Flag.PROTECTED | Flag.AMD_COHERENT | Flag.AMD_UNCACHED


class Heap(NamedTuple):
    size: int
    budget: int | None
    """What this process may still take, if the driver tells."""

    @property
    def free(self) -> int:
        return int(self.size * _UNBUDGETED_SHARE) if self.budget is None else self.budget


class MemoryType(NamedTuple):
    flags: Flag
    heap: int


class HeapLayout(NamedTuple):
    heaps: Sequence[Heap]
    types: Sequence[MemoryType]

    def capacity(self, is_unified: bool) -> tuple[int, int]:
        """The size of the memory that weights can take, and how much of it is free."""
        heaps = [self.heaps[i] for i in {self.types[i].heap for i in self.for_device(is_unified)}]
        return sum(heap.size for heap in heaps), sum(heap.free for heap in heaps)

    def for_device(self, is_unified: bool) -> list[int]:
        """The types for weights, best first.

        An integrated GPU's heaps are all the same memory. A discrete one keeps to its largest
        local heap: the others are the host's memory, or the window of a small BAR.
        """
        ranked = self._ranked(Flag.LOCAL)
        return [i for i in ranked if is_unified or self.types[i].heap == self.types[ranked[0]].heap]

    def for_host(self) -> list[int]:
        """The types for staging and results, best first. Reading uncached memory is very slow."""
        return [i for i in self._ranked(Flag.CACHED) if _MAPPABLE in self.types[i].flags]

    def _ranked(self, wanted: Flag) -> list[int]:
        def rank(index: int) -> tuple[int, ...]:
            flags, heap = self.types[index]
            is_bar = Flag.LOCAL | Flag.VISIBLE in flags and wanted is Flag.CACHED
            return wanted not in flags, is_bar, -self.heaps[heap].size, flags

        usable = (i for i, kind in enumerate(self.types) if not kind.flags & _NEEDS_A_FEATURE)
        return sorted(usable, key=rank)
