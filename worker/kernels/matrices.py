"""How weights lie on the device. shaders/include/layout.glsl describes the quantised rows."""

from dataclasses import dataclass

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, TensorType
from lahar.protocol.graph.tensor_types import device_row_bytes
from lahar.worker.vulkan.memory import Region

TYPE_CODES = {
    TensorType.F32: 0,
    TensorType.F16: 1,
    TensorType.BF16: 2,
    TensorType.Q8_0: 3,
    TensorType.Q4_0: 4,
    TensorType.Q5_0: 5,
    TensorType.Q4_K: 6,
    TensorType.Q6_K: 7,
    TensorType.Q4_1: 8,
    TensorType.Q5_1: 9,
    TensorType.Q2_K: 10,
    TensorType.Q3_K: 11,
    TensorType.Q5_K: 12,
    TensorType.IQ4_NL: 13,
    TensorType.IQ4_XS: 14,
    TensorType.MXFP4: 15,
}

CODEBOOK_BYTES = 128
"""The shared memory that decoding some types takes."""
_TILE_ROWS = 16


@dataclass(frozen=True)
class Slice:
    """Whole rows of a buffer, few enough for one binding. Of a stack, those of every expert."""

    region: Region
    first_row: int
    rows: int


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
    if _TILE_ROWS <= fit < rows:
        fit -= fit % _TILE_ROWS
    return [range(first, min(first + fit, rows)) for first in range(0, rows, fit)]
