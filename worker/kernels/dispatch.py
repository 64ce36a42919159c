"""What lowering works with and what it produces."""

import math
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias, TypeVar

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, ExecDomain, Node, TensorType
from lahar.protocol.timing import DispatchInfo
from lahar.worker.kernels.grids import grid_among
from lahar.worker.kernels.matrices import ExpertCache, HostWeights, Slice
from lahar.worker.kernels.tables import StepShape, Table
from lahar.worker.vulkan.commands import Command, Copy, Groups, Launch
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS, DeviceInfo
from lahar.worker.vulkan.memory import Region, round_up
from lahar.worker.vulkan.pipelines import Kernel

Variant = TypeVar("Variant")

_ASSUMED_COMPUTE_UNITS = 32


@dataclass(frozen=True, eq=False)
class Temp:
    """Memory that lasts for part of a step. The arena gives it a place."""

    size: int


Operand: TypeAlias = Region | Temp


class SampledOnly(Node):
    """A node of the graph, run on the rows of the sampled tokens alone. See hoisting.py."""


class Chooser(Protocol):
    def __call__(self, problem: str, variants: Sequence[Variant]) -> Variant:
        """Picks one way to solve `problem`. The first is the default."""


@dataclass(eq=False)
class Dispatch:
    kernel: Kernel | None
    """None is a copy from the binding `source` to the binding `result`."""
    bindings: Mapping[str, Operand]
    groups: Groups = (1, 1, 1)
    push: Mapping[str, float] = field(default_factory=dict)
    label: str | None = None
    problem: str | None = None
    """The choice of variant that its time counts toward."""
    nodes: Sequence[Node] = ()
    waits: bool = False
    bus_bytes: int | None = None
    """If it serves to fetch weights from the host's memory, the most that it brings."""

    def command(self, place: Callable[[Operand], Region]) -> Command:
        regions = {name: place(operand) for name, operand in self.bindings.items()}
        if self.kernel is None:
            return Copy(regions["source"], regions["result"], self.waits)
        return Launch(self.kernel, regions, self.push, self.groups, self.waits)

    def info(self) -> DispatchInfo:
        name = self.kernel.name if self.kernel else "copy"
        computes = self.kernel and self.bus_bytes is None
        return DispatchInfo(
            kernel=f"{name}.{self.label}" if self.label else name,
            domain=ExecDomain.GPU_COMPUTE if computes else ExecDomain.GPU_TRANSFER,
            nodes=tuple(node.id for node in self.nodes),
            workgroups=self.groups,
            threads_per_workgroup=self.kernel.threads if self.kernel else 1,
            sampled_only=any(isinstance(node, SampledOnly) for node in self.nodes),
        )


@dataclass
class Target:
    """A device and a step shape to lower nodes for, and where their buffers are."""

    device: DeviceInfo
    shape: StepShape
    buffers: Mapping[str, Buffer]
    resident: Mapping[str, Sequence[Slice]]
    feed: Region
    grids: Mapping[TensorType, Region]
    choose: Chooser
    host: HostWeights
    lookups: dict[ExpertCache, Dispatch] = field(default_factory=dict)
    stand_ins: Mapping[str, Sequence[tuple[Operand, int, int]]] = field(default_factory=dict)
    """Slices that kernels read in place of those buffers' own."""
    temps: dict[str, Temp] = field(default_factory=dict)
    tables: dict[Table, Temp] = field(default_factory=dict)
    masks: Temp | None = None
    """Kernels read it in the host's memory, where it can be written after the step has begun."""
    roundings: dict[Hashable, Dispatch] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        """The shaders' LANES."""
        return min(self.device.subgroup_size, 64)

    @property
    def compute_units(self) -> int:
        return self.device.compute_units or _ASSUMED_COMPUTE_UNITS

    def rows(self, name: str) -> int:
        return self.buffers[name].rows(self.shape.extents)

    def sized(self, name: str) -> tuple[int, ...]:
        return self.buffers[name].sized(self.shape.extents)

    def elements(self, name: str) -> int:
        return self.rows(name) * self.buffers[name].width

    def operand(self, name: str) -> Operand:
        if name in self.stand_ins:
            return self.stand_ins[name][0][0]
        if name in self.resident:
            if len(self.resident[name]) > 1:
                raise self._too_large(name, self.buffers[name].nbytes(self.shape.extents))
            return self.resident[name][0].region
        if name not in self.temps:
            size = self.buffers[name].nbytes(self.shape.extents)
            if size > self.device.max_binding_bytes:
                raise self._too_large(name, size)
            self.temps[name] = Temp(size)
        return self.temps[name]

    def operands(self, names: Mapping[str, str | None]) -> dict[str, Operand]:
        """By binding, without those that have no buffer."""
        return {binding: self.operand(name) for binding, name in names.items() if name}

    def grid(self, types: Sequence[TensorType]) -> dict[str, Operand]:
        return {"grid": self.grids[found]} if (found := grid_among(types)) else {}

    def shared(self, rounding: Dispatch) -> tuple[Dispatch, bool]:
        """Matrices of one x share its rounding. Returns the dispatch, and whether it is new."""
        assert rounding.kernel
        writes = rounding.kernel.shader.writes
        reads = tuple(each for name, each in rounding.bindings.items() if name not in writes)
        sizes = tuple(each.size for each in rounding.bindings.values())
        key = rounding.kernel, reads, sizes, rounding.push["eps"]
        return (first := self.roundings.setdefault(key, rounding)), first is rounding

    def slices(self, name: str) -> list[tuple[Operand, int, int]]:
        """Each part of a matrix, with its first row and its number of rows."""
        if name in self.stand_ins:
            return list(self.stand_ins[name])
        if name not in self.resident:
            return [(self.operand(name), 0, self.rows(name))]
        return [(part.region, part.first_row, part.rows) for part in self.resident[name]]

    def table(self, name: str, cache: str | None = None) -> Temp:
        """The slots in "tokens", and the "pages", are those of `cache`."""
        table = Table(name, self.buffers[cache].window if cache else None)
        return self.tables.setdefault(table, Temp(self.shape.table_bytes()[name]))

    def threads(self, wanted: int) -> int:
        """The nearest workgroup size that the device runs well."""
        most = 64 if self.device.kind == "software" else self.device.max_threads
        return round_up(min(wanted, most), self.device.subgroup_size)

    def _too_large(self, name: str, size: int) -> LaharError:
        return LaharError(
            f"buffer {name!r} takes {size:,} bytes, but {self.device.name} binds at most "
            f"{self.device.max_binding_bytes:,}"
        )


def kernel(name: str, threads: int, **constants: int) -> Kernel:
    return Kernel(name, threads, tuple(constants.items()))


def f32_bits(value: float) -> int:
    """For a constant that is a float."""
    return int.from_bytes(struct.pack("<f", value), "little")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def floor_power_of_two(value: int) -> int:
    return 1 << max(value, 1).bit_length() - 1


def long_x(groups: int) -> Groups:
    """Workgroups for a kernel that numbers them with long_x()."""
    folds = math.ceil(groups / MAX_GROUPS_PER_AXIS)
    return ceil_div(groups, folds), 1, folds


def long_y(x: int, groups: int) -> Groups:
    y, _, folds = long_x(groups)
    return x, y, folds
