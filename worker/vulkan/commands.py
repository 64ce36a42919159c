"""GPU work as plain values, and the barriers that follow from what it reads and writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

from lahar.worker.vulkan.memory import Region
from lahar.worker.vulkan.pipelines import Kernel, UserKernel

Groups: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    bindings: Mapping[str, Region]
    """Those that the kernel's constants leave unused can be omitted."""
    push: Mapping[str, float]
    groups: Groups
    waits: bool = False
    """Whether it must follow all earlier commands, whatever they touch."""
    pieces: tuple[tuple[Groups, Groups], ...] = ()
    """If it is too long for one submission: the first workgroup, and the workgroups, of each."""

    @property
    def reads(self) -> list[Region]:
        writes = self.kernel.shader.writes
        return [region for name, region in self.bindings.items() if name not in writes]

    @property
    def writes(self) -> list[Region]:
        return [self.bindings[name] for name in self.kernel.shader.writes if name in self.bindings]


@dataclass(frozen=True, eq=False)
class Copy:
    source: Region
    target: Region
    waits: bool = False

    @property
    def reads(self) -> list[Region]:
        return [self.source]

    @property
    def writes(self) -> list[Region]:
        return [self.target]


Command: TypeAlias = Launch | Copy

# Bounds the search, which is quadratic in the commands between two barriers.
_MAX_REGIONS_TRACKED = 256


def in_pieces(command: Command, count: int) -> Command:
    """A piece sees its own size in gl_NumWorkGroups, so a user's kernel must stay whole."""
    if count < 2 or isinstance(command, Copy) or isinstance(command.kernel, UserKernel):
        return command
    x, y, z = groups = command.groups
    # So must the axis that long_x() or long_y() continues along z.
    axis = max((0, 1) if z == 1 else (0, 2) if y > 1 else (2,), key=groups.__getitem__)
    count = min(count, groups[axis])

    def along(own: int, x: int, y: int, z: int) -> Groups:
        return own if axis == 0 else x, own if axis == 1 else y, own if axis == 2 else z

    ends = pairwise(groups[axis] * index // count for index in range(count + 1))
    pieces = tuple((along(first, 0, 0, 0), along(end - first, x, y, z)) for first, end in ends)
    return replace(command, kernel=replace(command.kernel, has_base=True), pieces=pieces)


def barriers_before(commands: Sequence[Command]) -> list[bool]:
    """For each command, whether it must wait for those since the last barrier."""
    read: list[Region] = []
    written: list[Region] = []
    needed = []
    for command in commands:
        reads, writes = command.reads, command.writes
        needed.append(
            command.waits
            or len(read) + len(written) > _MAX_REGIONS_TRACKED
            or _any_overlap(written, reads + writes)
            or _any_overlap(read, writes)
        )
        if needed[-1]:
            read, written = [], []
        read += reads
        written += writes
    return needed


def _any_overlap(first: list[Region], second: list[Region]) -> bool:
    return any(a.overlaps(b) for a in first for b in second)
