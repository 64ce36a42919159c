"""Which texts may share a step, what that step is fed, and what is made of its result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lahar.models.embedding.recipe import Recipe
from lahar.protocol.steps import PAGE_TOKENS, pages_for
from lahar.protocol.values import Array

MAX_TEXTS = 64

# An encoder's steps are padded to a few shapes, since a worker records each shape once.
_LENGTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 768, 1024, 1536, 2048)
_STEP_TOKENS, _STEP_PAIRS = 4096, 2048**2
_MASKED = -1e9


class Text(NamedTuple):
    ids: Array
    segments: Array


class Step(NamedTuple):
    inputs: dict[str, Array]
    lengths: list[int] | None


def step_tokens(recipe: Recipe) -> int:
    """Of a decoder, whose texts each take whole pages of its KV cache."""
    return max(pages_for(recipe.max_tokens) * PAGE_TOKENS, _STEP_TOKENS // 2)


def fit(recipe: Recipe, lengths: Sequence[int]) -> bool:
    """Whether texts of these lengths may share a step. One always does."""
    if recipe.is_decoder:
        is_small = sum(map(pages_for, lengths)) * PAGE_TOKENS <= step_tokens(recipe)
    else:
        batch, length = _padded(lengths)
        is_small = batch * length <= _STEP_TOKENS and batch * length**2 <= _STEP_PAIRS
    return is_small and len(lengths) <= MAX_TEXTS


def step_for(recipe: Recipe, texts: Sequence[Text]) -> Step:
    lengths = [len(text.ids) for text in texts]
    if recipe.is_decoder:
        return Step({"tokens": np.concatenate([text.ids for text in texts])}, lengths)
    ids, segments, positions = np.zeros((3, *(shape := _padded(lengths))), np.int32)
    pooling = np.full(shape, _MASKED if recipe.pooling == "max" else 0, np.float32)
    counts = np.zeros(shape[0], np.int32)
    for row, (text, length) in enumerate(zip(texts, lengths, strict=True)):
        ids[row, :length], counts[row] = text.ids, length
        segments[row, :length] = text.segments.clip(max=recipe.segments - 1)
        positions[row, :length] = _positions(text.ids, recipe.padding_id)
        pooling[row, :length] = _shares(recipe.pooling, length)
    inputs = {"ids": ids, "segments": segments, "positions": positions}
    return Step(inputs | {"lengths": counts, "pooling": pooling}, None)


def finished(recipe: Recipe, rows: Array) -> Array:
    if recipe.has_sigmoid:
        return np.asarray(np.exp(-np.logaddexp(0, -rows)))
    return normalised(rows) if recipe.normalises else rows


def normalised(rows: Array) -> Array:
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-12))


def _padded(lengths: Sequence[int]) -> tuple[int, int]:
    longest = max(lengths)
    return 1 << (len(lengths) - 1).bit_length(), next(n for n in _LENGTHS if n >= longest)


def _positions(ids: Array, padding_id: int | None) -> Array:
    if padding_id is None:
        return np.arange(len(ids))
    is_real = ids != padding_id
    return np.asarray(is_real.cumsum() * is_real + padding_id)


def _shares(pooling: str, length: int) -> Array | float:
    """What each token counts for in the pooled vector. For "max", what is added to it first."""
    ranks = np.arange(1, length + 1)
    shares: dict[str, Array | float] = {
        "cls": ranks == 1,
        "lasttoken": ranks == length,
        "mean": 1 / length,
        "mean_sqrt_len_tokens": length**-0.5,
        "weightedmean": ranks / ranks.sum(),
        "max": 0,
    }
    return shares[pooling]
