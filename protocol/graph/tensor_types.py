"""How elements are stored."""

from enum import StrEnum
from typing import NamedTuple


class TensorType(StrEnum):
    """How a buffer's elements are stored. The quantised types are GGUF's, byte for byte."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    I32 = "i32"
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"
    Q5_0 = "q5_0"
    Q4_K = "q4_k"
    Q6_K = "q6_k"
    Q4_1 = "q4_1"
    Q5_1 = "q5_1"
    Q2_K = "q2_k"
    Q3_K = "q3_k"
    Q5_K = "q5_k"
    IQ4_NL = "iq4_nl"
    IQ4_XS = "iq4_xs"
    MXFP4 = "mxfp4"
    IQ3_S = "iq3_s"
    IQ3_XXS = "iq3_xxs"
    IQ2_S = "iq2_s"
    IQ2_XS = "iq2_xs"
    IQ2_XXS = "iq2_xxs"
    IQ1_M = "iq1_m"
    IQ1_S = "iq1_s"

    @property
    def block_elements(self) -> int:
        return _BLOCKS[self].elements

    @property
    def block_bytes(self) -> int:
        return _BLOCKS[self].file_bytes

    @property
    def gguf_id(self) -> int:
        return _BLOCKS[self].gguf_id

    @property
    def is_quantised(self) -> bool:
        return self.block_elements > 1


class _Block(NamedTuple):
    gguf_id: int
    elements: int
    file_bytes: int
    device_bytes: int
    """After repacking, where six-bit scales get a byte each, and f16 factors a whole word."""
    row_alignment: int = 16


_BLOCKS = {
    TensorType.F32: _Block(0, 1, 4, 4),
    TensorType.F16: _Block(1, 1, 2, 2),
    TensorType.BF16: _Block(30, 1, 2, 2),
    TensorType.I32: _Block(26, 1, 4, 4),
    TensorType.Q8_0: _Block(8, 32, 34, 34),
    TensorType.Q4_0: _Block(2, 32, 18, 18),
    TensorType.Q5_0: _Block(6, 32, 22, 22),
    TensorType.Q4_K: _Block(12, 256, 144, 148),
    TensorType.Q6_K: _Block(14, 256, 210, 212),
    TensorType.Q4_1: _Block(3, 32, 20, 20),
    TensorType.Q5_1: _Block(7, 32, 24, 24),
    TensorType.Q2_K: _Block(10, 256, 84, 84),
    TensorType.Q3_K: _Block(11, 256, 110, 116),
    TensorType.Q5_K: _Block(13, 256, 176, 180),
    TensorType.IQ4_NL: _Block(20, 32, 18, 18),
    TensorType.IQ4_XS: _Block(23, 256, 136, 140),
    TensorType.MXFP4: _Block(39, 32, 17, 17),
    TensorType.IQ3_S: _Block(21, 256, 110, 116, row_alignment=8),
    TensorType.IQ3_XXS: _Block(18, 256, 98, 104, row_alignment=8),
    TensorType.IQ2_S: _Block(22, 256, 82, 84, row_alignment=4),
    TensorType.IQ2_XS: _Block(17, 256, 74, 84, row_alignment=4),
    TensorType.IQ2_XXS: _Block(16, 256, 66, 72, row_alignment=4),
    TensorType.IQ1_M: _Block(29, 256, 56, 60, row_alignment=4),
    TensorType.IQ1_S: _Block(19, 256, 50, 52, row_alignment=4),
}

GRID_TYPES = frozenset(type for type in TensorType if type.name[:3] in ("IQ1", "IQ2", "IQ3"))
"""Those that look their weights up in a table, several at a time."""

NUMPY_TYPES = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.I32: "int32"}


def device_row_bytes(type: TensorType, width: int) -> int:
    """What a row takes on a Vulkan device, where quantised ones are repacked and aligned."""
    block = _BLOCKS[type]
    size = width // block.elements * block.device_bytes
    return size + -size % block.row_alignment if type.is_quantised else size
