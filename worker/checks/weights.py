"""Random weights of any type, as they are stored."""

import math

import gguf
import numpy as np

from lahar.protocol.graph import TensorType
from lahar.protocol.graph.tensor_types import GRID_TYPES
from lahar.protocol.values import Array

# Where a block has its f16 scales, and their sizes relative to the first.
_SCALES: dict[TensorType, dict[int, float]] = {
    TensorType.Q8_0: {0: 1},
    TensorType.Q4_0: {0: 1},
    TensorType.Q5_0: {0: 1},
    TensorType.Q4_K: {0: 1, 2: 7.5},
    TensorType.Q6_K: {208: 1},
    TensorType.Q4_1: {0: 1, 2: -7.5},
    TensorType.Q5_1: {0: 1, 2: -15.5},
    TensorType.Q2_K: {80: 1, 82: 1.5},
    TensorType.Q3_K: {108: 1},
    TensorType.Q5_K: {0: 1, 2: 15.5},
    TensorType.IQ4_NL: {0: 1},
    TensorType.IQ4_XS: {0: 1},
    **{type: {0: 1} for type in GRID_TYPES},
}


def random_weights(
    rng: np.random.Generator, type: TensorType, shape: tuple[int, ...], spread: float
) -> Array:
    """Their standard deviation is about `spread`."""
    ggml = gguf.GGMLQuantizationType[type.name]
    if not type.is_quantised:
        rows = math.prod(shape[:-1]), shape[-1]
        return np.asarray(gguf.quantize(rng.standard_normal(rows, np.float32) * spread, ggml))
    count = math.prod(shape) // type.block_elements
    blocks = rng.integers(0, 256, (count, type.block_bytes), np.uint8)
    sizes = rng.uniform(0.5, 1.5, (count, 1)) * rng.choice([-1, 1], (count, 1))
    _set_scales(type, blocks, sizes)
    _set_scales(type, blocks, sizes * (spread / float(gguf.dequantize(blocks[:64], ggml).std())))
    return blocks


def _set_scales(type: TensorType, blocks: Array, scales: Array) -> None:
    if type is TensorType.MXFP4:
        blocks[:, :1] = np.log2(np.abs(scales)).round() + 127
    elif type is TensorType.IQ1_M:
        bits, words = scales.astype("<f2").view("<u2"), blocks[:, 48:].view("<u2")
        words[:] = words & 0xFFF | (bits >> np.arange(0, 16, 4) & 15) << 12
    else:
        for at, ratio in _SCALES[type].items():
            blocks[:, at : at + 2] = (scales * ratio).astype("<f2").view(np.uint8)
