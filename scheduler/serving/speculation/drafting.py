"""Gives each sequence the draft that its best lookup and the pace make worthwhile."""

from collections.abc import Callable, Sequence

from lahar.protocol.steps import MAX_SHORT_RUN, MAX_STEPS_IN_FLIGHT, Limits
from lahar.scheduler.serving.sequences import Draft, TokenSequence
from lahar.scheduler.serving.speculation.lookup import (
    Acceptance,
    Lookup,
    NgramLookup,
    Prediction,
)
from lahar.scheduler.serving.speculation.pace import Depth, Load
from lahar.scheduler.serving.state.recurrent import SNAPSHOTS_SPARED


class Drafter:
    def __init__(
        self,
        prompt: Sequence[int],
        prediction: Sequence[int],
        depth: Callable[[Acceptance], Depth],
    ) -> None:
        self._depth = depth
        self._length = len(prompt)
        self._prediction = Prediction(prediction) if prediction else None
        self._lookups: list[Lookup] = [*filter(None, [self._prediction]), NgramLookup(prompt)]

    def predicted_tokens(self, tokens: Sequence[int]) -> int:
        """How many of the answer's tokens the prediction had in their places."""
        self._follow(tokens)
        return self._prediction.hits if self._prediction else 0

    def _follow(self, tokens: Sequence[int]) -> None:
        while self._length < len(tokens):
            self._length += 1
            for lookup in self._lookups:
                lookup.follow(tokens, self._length)

    def __call__(self, tokens: Sequence[int]) -> Draft:
        self._follow(tokens)
        best = max(self._lookups, key=lambda lookup: lookup.acceptance)
        depth = self._depth(best.acceptance)
        return Draft(best.guesses(depth.guesses), depth.window) if depth.guesses else Draft()


def load_of(running: Sequence[TokenSequence], limits: Limits) -> Load:
    streams = max(1, sum(sequence.is_decoding for sequence in running))
    drafting = sum(bool(sequence.draft.tokens) for sequence in running)
    most = MAX_SHORT_RUN * MAX_STEPS_IN_FLIGHT
    if limits.recurrent_slots:
        most = max(0, limits.recurrent_slots - len(running) - SNAPSHOTS_SPARED) // streams
    return Load(streams, len(running) >= 2 * max(1, drafting), most)
