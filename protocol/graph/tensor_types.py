"""How elements are stored."""

from enum import StrEnum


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

    @property
    def block_elements(self) -> int:
        return _BLOCKS[self][0]

    @property
    def block_bytes(self) -> int:
        return _BLOCKS[self][1]

    @property
    def is_quantised(self) -> bool:
        return self.block_elements > 1


_BLOCKS = {
    TensorType.F32: (1, 4),
    TensorType.F16: (1, 2),
    TensorType.BF16: (1, 2),
    TensorType.I32: (1, 4),
    TensorType.Q8_0: (32, 34),
    TensorType.Q4_0: (32, 18),
    TensorType.Q5_0: (32, 22),
    TensorType.Q4_K: (256, 144),
    TensorType.Q6_K: (256, 210),
    TensorType.Q4_1: (32, 20),
    TensorType.Q5_1: (32, 24),
    TensorType.Q2_K: (256, 84),
    TensorType.Q3_K: (256, 110),
    TensorType.Q5_K: (256, 176),
    TensorType.IQ4_NL: (32, 18),
    TensorType.IQ4_XS: (256, 136),
    TensorType.MXFP4: (32, 17),
}

# On a device, six-bit scales get a byte each, and a block's f16 factors a whole word.
_REPACKED_BLOCK_BYTES = {
    TensorType.Q3_K: 116,
    TensorType.Q4_K: 148,
    TensorType.Q5_K: 180,
    TensorType.Q6_K: 212,
    TensorType.IQ4_XS: 140,
}

NUMPY_TYPES = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.I32: "int32"}


def device_row_bytes(type: TensorType, width: int) -> int:
    """What a row takes on a Vulkan device, where quantised ones are repacked and aligned."""
    size = width // type.block_elements * _REPACKED_BLOCK_BYTES.get(type, type.block_bytes)
    return -(-size // 16) * 16 if type.is_quantised else size
