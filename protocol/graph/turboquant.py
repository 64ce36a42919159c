"""How a compressed KV cache is laid out, and the constants of its code.

A row holds one record for each head: the head's indices into the codebook, packed from the lowest
bit of the first word on, and then a word with the bits of its norm as an f32.
"""

from collections.abc import Mapping

import numpy as np

from lahar.protocol.values import Array

# The positive half of the Lloyd-Max quantiser of N(0, 1), by bits.
_LEVELS: Mapping[int, tuple[float, ...]] = {
    2: (0.452780, 1.510418),
    3: (0.245094, 0.756005, 1.343909, 2.151946),
    4: (0.128395, 0.388048, 0.656759, 0.942340, 1.256231, 1.618046, 2.069017, 2.732590),
}
BITS = tuple(_LEVELS)


def record_words(head_dim: int, bits: int) -> int:
    return -(-head_dim * bits // 32) + 1


def levels(bits: int) -> Array:
    """The positive centroids for N(0, 1), ascending. Kernels hold them as f16, and so does this."""
    return np.array(_LEVELS[bits], "<f2")


def codebook(head_dim: int, bits: int) -> Array:
    """The centroids for one element of a random unit vector, ascending."""
    positive = levels(bits).astype(np.float32) / np.float32(head_dim**0.5)
    return np.concatenate([-positive[::-1], positive])


def random_rotation(head_dim: int) -> Array:
    """An orthogonal matrix, drawn uniformly with a fixed seed."""
    # Only NumPy's legacy generator promises the same stream in every release.
    q, r = np.linalg.qr(np.random.RandomState(0).standard_normal((head_dim, head_dim)))
    return np.asarray(q * np.sign(np.diag(r)), np.float32)
