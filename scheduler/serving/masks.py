"""Lets a sequence under a grammar run ahead: its step begins, and its mask follows.

A step that waits for a mask holds up every sequence. So only a client whose last mask came quickly
gets that favour, and one that then keeps a step waiting loses it for good. It reads no clock.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from lahar.protocol.values import Array
from lahar.scheduler.serving.batching import StepPlan
from lahar.scheduler.serving.sequences import Awaited, TokenSequence

PATIENCE_S = 0.05
"""A step waits this long for a mask, or for three steps' time if that is longer."""

_QUICK_S = 0.005


class _Need(NamedTuple):
    run: int
    sequence: TokenSequence
    draw: Awaited

    @property
    def is_next(self) -> bool:
        """Whether the tokens before it are known, so that the client can make the mask."""
        return bool(self.sequence.awaited) and self.sequence.awaited[0] == self.draw

    @property
    def is_met(self) -> bool:
        if self.is_next:
            return self.sequence.allowed is not None
        return self.draw not in self.sequence.awaited


class LateMasks:
    def __init__(self) -> None:
        self._steps: deque[tuple[int, list[_Need]]] = deque()
        self._asked_s: WeakKeyDictionary[TokenSequence, float] = WeakKeyDictionary()
        self._distrusted: WeakSet[TokenSequence] = WeakSet()
        self._quickest_step_s = math.inf

    def __bool__(self) -> bool:
        return bool(self._steps)

    def issued(self, plan: StepPlan) -> None:
        needs, row = [], 0
        for index, run in enumerate(plan.runs):
            if run.steering and run.steering.awaits_mask:
                needs.append(_Need(index, plan.rows[row].sequence, Awaited(plan.number, row)))
            row += run.sampled
        if needs:
            self._steps.append((plan.number, needs))

    def asked(self, sequence: TokenSequence, now_s: float, step_s: float) -> None:
        """Its client is being sent a token, from a step that took that long."""
        self._asked_s[sequence] = now_s
        self._quickest_step_s = min(self._quickest_step_s, step_s)

    def answered(self, sequence: TokenSequence, now_s: float) -> None:
        is_quick = self._waited_s(sequence, now_s) <= max(_QUICK_S, self._quickest_step_s)
        sequence.waits_for_masks = not is_quick or sequence in self._distrusted

    def ready(self) -> Iterator[tuple[int, dict[int, Array]]]:
        """Each step that can now go on, with its masks by run."""
        while self._steps and all(need.is_met for need in self._steps[0][1]):
            step, needs = self._steps.popleft()
            masks = {need.run: need.sequence.allowed for need in needs if need.is_next}
            yield step, {run: mask for run, mask in masks.items() if mask is not None}

    def overdue(self, now_s: float) -> list[TokenSequence]:
        """Those that have kept a step waiting too long. The caller must preempt them."""
        patience_s = max(PATIENCE_S, 3 * self._quickest_step_s)
        late = [
            need.sequence
            for need in (self._steps[0][1] if self._steps else ())
            if need.is_next and not need.is_met
            if self._waited_s(need.sequence, now_s) > patience_s
        ]
        for sequence in late:
            sequence.waits_for_masks = True
            self._distrusted.add(sequence)
        return late

    def _waited_s(self, sequence: TokenSequence, now_s: float) -> float:
        return now_s - self._asked_s.get(sequence, -math.inf)
