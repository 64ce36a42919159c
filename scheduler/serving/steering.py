"""Keeps what a sequence's biases and penalties need, at a fixed cost for each token."""

from array import array
from collections.abc import Collection, Sequence

import numpy as np

from lahar.protocol.steps import Sampling
from lahar.protocol.values import Array

# Finite, so that a row whose mask allows only banned tokens still draws one.
_BANNED = -1e30


class Steerer:
    """Its methods give fields of a `Steering`."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], stops: Collection[int]) -> None:
        self._biases = _as_fields(sampling.logit_bias)
        self._bias, self._stops = sampling.logit_bias, stops
        self._window = sampling.repetition_window
        self._repeats = sampling.repetition_penalty != 1
        self._counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._seen = set(prompt) if self._repeats and not self._window else set()
        self._distinct = array("i", self._seen)
        self._generated = array("i")
        """Each token, and then its count."""
        self._count_at: dict[int, int] = {}

    def add(self, token: int) -> None:
        if self._repeats and token not in self._seen:
            self._seen.add(token)
            self._distinct.append(token)
        if self._counts:
            if token not in self._count_at:
                self._generated.extend((token, 0))
                self._count_at[token] = len(self._generated) - 1
            self._generated[self._count_at[token]] += 1

    def biases(self, *, may_stop: bool) -> dict[str, Array]:
        if may_stop:
            return self._biases
        return _as_fields(self._bias | dict.fromkeys(self._stops, _BANNED))

    def penalties(self, tokens: Sequence[int], ahead: Sequence[int]) -> dict[str, Array]:
        """`ahead` follows the committed `tokens`. The worker finds those that it only names."""
        fields = {}
        if self._repeats:
            known = array("i", tokens[-self._window :]) if self._window else self._distinct
            fields["repeated"] = np.frombuffer(known + array("i", ahead), np.int32)
        if self._counts:
            later = array("i", (word for token in ahead for word in (token, 1)))
            fields["generated"] = np.frombuffer(self._generated + later, np.int32).reshape(-1, 2)
        return fields


def _as_fields(bias: dict[int, float]) -> dict[str, Array]:
    ids, changes = np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)
    return {"ids": ids, "changes": changes} if bias else {}
