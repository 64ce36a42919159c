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
}

NUMPY_TYPES = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.I32: "int32"}
