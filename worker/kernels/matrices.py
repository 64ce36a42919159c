"""How weights lie on the device. shaders/include/layout.glsl describes the quantised rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, TensorType
from lahar.protocol.graph.tensor_types import device_row_bytes
from lahar.worker.kernels.grids import grid_among, grid_constants, grid_of
from lahar.worker.vulkan.memory import Region

TYPE_CODES = {type: code for code, type in enumerate(t for t in TensorType if t != "i32")}
"""As shaders/include/layout.glsl numbers them."""

TILE_ROWS = 16

_CODEBOOK_BYTES = 64


def type_constants(types: Sequence[TensorType]) -> dict[str, int]:
    """For a kernel that reads matrices of these types."""
    codes = {f"TYPE{part}": TYPE_CODES[type] for part, type in enumerate(types)}
    return codes | grid_constants(types)


def decoding_bytes(types: Sequence[TensorType]) -> int:
    """The shared memory that its tables take."""
    return _CODEBOOK_BYTES + (grid_of(type).nbytes if (type := grid_among(types)) else 16)


@dataclass(frozen=True)
class Slice:
    """Whole rows of a buffer, few enough for one binding. Of a stack, those of every expert."""

    region: Region
    first_row: int
    rows: int


@dataclass(frozen=True, eq=False)
class ExpertCache:
    """Slots on the device for some of the experts that one set of routes chooses from."""

    experts: int
    slots: int
    table: Region
    """See shaders/expert_lookup.comp."""
    regions: Mapping[str, Sequence[Region]]
    """For each slice of each weight."""

    @property
    def expert_bytes(self) -> int:
        return sum(each.size for own in self.regions.values() for each in own) // self.slots


@dataclass(frozen=True)
class HostWeights:
    """Those whose slices are in the host's memory."""

    names: frozenset[str] = frozenset()
    caches: Mapping[str, ExpertCache] = field(default_factory=dict)
    """By the name of each of their weights."""


def experts_in(buffer: Buffer) -> int:
    """A matrix is a stack of one."""
    return int(buffer.shape[0]) if len(buffer.shape) == 3 else 1


def slice_bytes(buffer: Buffer, rows: int) -> int:
    return experts_in(buffer) * rows * device_row_bytes(buffer.type, buffer.width)


def slice_rows(buffer: Buffer, all_rows: int, max_binding_bytes: int) -> list[range]:
    rows, fit = (
        all_rows // experts_in(buffer),
        max_binding_bytes // 16 * 16 // slice_bytes(buffer, 1),
    )
    if not fit:
        raise LaharError(
            f"one row of {buffer} is past the device's limit of {max_binding_bytes:,} bytes"
        )
    if TILE_ROWS <= fit < rows:
        fit -= fit % TILE_ROWS
    return [range(first, min(first + fit, rows)) for first in range(0, rows, fit)]
