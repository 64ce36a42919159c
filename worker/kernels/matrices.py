"""How weights lie on the device. shaders/include/layout.glsl describes the quantised rows."""

from dataclasses import dataclass

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, TensorType
from lahar.worker.vulkan.memory import Region, round_up

TYPE_CODES = {
    TensorType.F32: 0,
    TensorType.F16: 1,
    TensorType.BF16: 2,
    TensorType.Q8_0: 3,
    TensorType.Q4_0: 4,
    TensorType.Q5_0: 5,
    TensorType.Q4_K: 6,
    TensorType.Q6_K: 7,
}

# Q4_K's six-bit scales get a byte each, and Q6_K's factor a whole word.
_REPACKED_BLOCK_BYTES = {TensorType.Q4_K: 148, TensorType.Q6_K: 212}
_TILE_ROWS = 16


@dataclass(frozen=True)
class Slice:
    """Whole rows of a buffer, few enough for one binding."""

    region: Region
    first_row: int
    rows: int


def device_row_bytes(buffer: Buffer) -> int:
    type = buffer.type
    if not type.is_quantised:
        return buffer.row_bytes
    block_bytes = _REPACKED_BLOCK_BYTES.get(type, type.block_bytes)
    return round_up(buffer.width // type.block_elements * block_bytes, 16)


def slice_rows(buffer: Buffer, rows: int, max_binding_bytes: int) -> list[range]:
    fit = max_binding_bytes // 16 * 16 // device_row_bytes(buffer)
    if not fit:
        raise LaharError(
            f"one row of {buffer} is past the device's limit of {max_binding_bytes:,} bytes"
        )
    if _TILE_ROWS <= fit < rows:
        fit -= fit % _TILE_ROWS
    return [range(first, min(first + fit, rows)) for first in range(0, rows, fit)]
