"""Gives each sequence the draft that its best lookup and the pace make worthwhile."""

from collections.abc import Callable, Sequence

from lahar.protocol.steps import Limits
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
        self.is_likely = False
        """Whether its next guess is more likely right than wrong."""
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
        self.is_likely = (acceptance := best.acceptance).first > 0.5
        depth = self._depth(acceptance)
        return Draft(best.guesses(depth.guesses), depth.window) if depth.guesses else Draft()


def load_of(running: Sequence[TokenSequence], limits: Limits) -> Load:
    decoding = [sequence for sequence in running if sequence.is_decoding]
    drafting = max(1, sum(isinstance(s.drafter, Drafter) and s.drafter.is_likely for s in decoding))
    spare = limits.step_rows - len(running)
    if limits.recurrent_slots:
        spare = min(spare, max(0, limits.recurrent_slots - len(running) - SNAPSHOTS_SPARED))
    return Load(max(1, len(decoding)), drafting, spare // drafting)
