"""Draws a token: the allowed one with the highest score after Gumbel noise.

That is an exact sample of the filtered distribution. The noise is a hash of the token id, so a GPU
draws the same token from the same logits, rounding aside.
"""

import numpy as np

from lahar.protocol.steps import NO_TOKEN, Steering
from lahar.protocol.values import Array
from lahar.worker.steps import SampledRow

MIN_TEMPERATURE = 1e-6
"""Below this, sampling is greedy."""


def draw(logits: Array, row: SampledRow) -> int:
    sampling = row.sampling
    if not logits.max() < np.inf:
        return NO_TOKEN
    logits = logits.astype(np.float64)
    if row.steering:
        if (forced := row.forced(row.steering)) is not None:
            return forced
        _steer(logits, row, row.steering)
    if logits.max() == -np.inf:
        return NO_TOKEN
    if sampling.temperature < MIN_TEMPERATURE:
        return int(logits.argmax())
    scores = (logits - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(scores):
        scores[scores < np.partition(scores, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        descending = np.sort(scores)[::-1]
        mass = np.exp(descending).cumsum()
        last = min(int(np.searchsorted(mass, sampling.top_p * mass[-1])), len(scores) - 1)
        scores[scores < descending[last]] = -np.inf
    if sampling.min_p > 0:
        scores[scores < np.log(sampling.min_p)] = -np.inf
    return int((scores + _gumbel(len(scores), *row.noise_keys())).argmax())


def top_logprobs(logits: Array, chosen: Array, count: int) -> Array:
    """For each row, ids and their log-probabilities: the chosen one, then the likeliest."""
    logits = np.where(np.isnan(logits), -np.inf, logits)
    shifted = logits - logits.max(-1, keepdims=True)
    logprobs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    likeliest = np.argsort(-logits, axis=-1, kind="stable")[:, :count]
    ids = np.column_stack([chosen.clip(0, logits.shape[1] - 1), likeliest])
    return np.stack([ids, np.take_along_axis(logprobs, ids, -1)], -1, dtype=np.float32)


def _steer(logits: Array, row: SampledRow, steering: Steering) -> None:
    how = row.sampling
    logits[steering.ids] += steering.changes
    repeated = steering.repeated[row.repeated(steering)]
    logits[repeated] *= how.repetition_penalty ** -np.sign(logits[repeated])
    tokens, counts = steering.generated[row.generated(steering)].reshape(-1, 2).T
    logits[tokens] -= how.presence_penalty
    np.subtract.at(logits, tokens, counts * how.frequency_penalty)
    if steering.allowed is not None:
        bits = np.unpackbits(steering.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf


def _gumbel(count: int, first_key: int, second_key: int) -> Array:
    ids = np.arange(count, dtype=np.uint32)
    bits = _scramble(_scramble(ids ^ np.uint32(first_key)) + np.uint32(second_key))
    return np.asarray(-np.log(-np.log1p(-((bits >> 1) + 0.5) / 2**31)))


def _scramble(bits: Array) -> Array:
    bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
    bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
    return np.asarray(bits ^ bits >> 16)
