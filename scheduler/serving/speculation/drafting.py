"""Gives each sequence the draft that its best source of guesses and the pace make worthwhile."""

from collections.abc import Callable, Sequence

from lahar.protocol.steps import Limits
from lahar.scheduler.serving.sequences import Draft, TokenSequence
from lahar.scheduler.serving.speculation.lookup import Lookup, NgramLookup, Prediction
from lahar.scheduler.serving.speculation.model_guesses import ModelGuesses
from lahar.scheduler.serving.speculation.pace import Load, Pace
from lahar.scheduler.serving.state.recurrent import SNAPSHOTS_SPARED

# Tokens between the guesses that keep an idle drafter's acceptance up to date.
_PROBE_EVERY = 128
# Each takes a slot, for which some other conversation's snapshot leaves the prefix cache.
_MOST_RECURRENT_GUESSES = 3


class Guesser:
    def __init__(
        self,
        prompt: Sequence[int],
        prediction: Sequence[int],
        conditions: Callable[[], tuple[Pace, Load]],
        *,
        uses_model: bool = False,
    ) -> None:
        self.is_likely = False
        """Whether its next guess is more likely right than wrong."""
        self.model = ModelGuesses() if uses_model else None
        self._conditions = conditions
        self._length = self._probed_at = len(prompt)
        self._prediction = Prediction(prediction) if prediction else None
        self._lookups: list[Lookup] = [*filter(None, [self._prediction]), NgramLookup(prompt)]

    def predicted_tokens(self, tokens: Sequence[int]) -> int:
        """How many of the answer's tokens the prediction had in their places."""
        self._follow(tokens)
        return self._prediction.hits if self._prediction else 0

    def __call__(self, tokens: Sequence[int]) -> Draft:
        self._follow(tokens)
        pace, load = self._conditions()
        best, model = max(self._lookups, key=lambda lookup: lookup.acceptance), self.model
        copying, drafting = best.acceptance.first, model.acceptance.first if model else 0
        self.is_likely = max(copying, drafting) > 0.5
        if model and drafting > copying and (draft := self._by_model(model, pace, load)):
            return draft
        if not (depth := pace.depth(best.acceptance, load)).guesses:
            return (model and self._by_model(model, pace, load)) or Draft()
        # The drafter keeps up with the copied tokens, unless that would hold up further windows.
        wanted = 0 if model and depth.windows == 1 else None
        return Draft(best.guesses(depth.guesses), depth.window, wanted)

    def _by_model(self, model: ModelGuesses, pace: Pace, load: Load) -> Draft | None:
        if (depth := pace.depth(model.acceptance, load, by_model=True)).guesses:
            return Draft(model.after(self._length)[: depth.guesses], depth.window, depth.guesses)
        if not pace.is_measured or self._length >= self._probed_at + _PROBE_EVERY:
            self._probed_at = self._length
            return Draft(wanted=1)
        return None

    def _follow(self, tokens: Sequence[int]) -> None:
        while self._length < len(tokens):
            self._length += 1
            for lookup in self._lookups:
                lookup.follow(tokens, self._length)
            if self.model:
                self.model.follow(tokens, self._length)


def load_of(running: Sequence[TokenSequence], limits: Limits) -> Load:
    decoding = [sequence for sequence in running if sequence.is_decoding]
    drafting = max(1, sum(isinstance(s.drafter, Guesser) and s.drafter.is_likely for s in decoding))
    spare = limits.step_rows - len(running)
    if limits.recurrent_slots:
        free = max(0, limits.recurrent_slots - len(running) - SNAPSHOTS_SPARED)
        spare = min(spare, free, _MOST_RECURRENT_GUESSES * drafting)
    return Load(max(1, len(decoding)), drafting, spare // drafting)
