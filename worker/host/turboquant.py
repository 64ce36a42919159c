"""Compresses rows of heads, and expands them. protocol/graph/turboquant.py gives the layout."""

from typing import Any

import numpy as np

from lahar.protocol.graph.turboquant import codebook, record_words
from lahar.protocol.values import Array


def rotate(x: Array, rotation: Array) -> Any:
    """`rotation` times each head of each row."""
    return (x.reshape(-1, len(rotation)) @ rotation.T).reshape(x.shape)


def compress(x: Array, rotation: Array, bits: int) -> Array:
    head_dim = len(rotation)
    heads = rotate(x, rotation).reshape(-1, head_dim)
    norms = np.linalg.norm(heads, axis=1, keepdims=True)
    centroids = codebook(head_dim, bits)
    indices = np.searchsorted((centroids[1:] + centroids[:-1]) / 2, heads / norms).astype(np.uint8)
    stream = np.unpackbits(indices[..., None], axis=-1, count=bits, bitorder="little")
    records = np.zeros((len(heads), record_words(head_dim, bits)), "<f4")
    records.view(np.uint8)[:, : head_dim * bits // 8] = np.packbits(
        stream.reshape(len(heads), -1), axis=1, bitorder="little"
    )
    records[:, -1:] = norms
    return records.view("<i4").reshape(len(x), -1)


def expand(rows: Array, head_dim: int, bits: int) -> Array:
    """The heads that `rows` stand for, still rotated."""
    records = rows.reshape(-1, record_words(head_dim, bits))
    byte, shift = np.divmod(np.arange(head_dim) * bits, 8)
    data = records.view(np.uint8).astype(np.uint16)
    indices = (data[:, byte] | data[:, byte + 1] << 8) >> shift.astype(np.uint16) & 2**bits - 1
    heads: Array = codebook(head_dim, bits)[indices] * records[:, -1:].view("<f4")
    return heads.reshape(len(rows), -1)
