"""Lets sequences use a step's drafts by name, before the drafter has made them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from lahar.protocol.graph.drafter import MAX_DRAFTED
from lahar.protocol.steps import NO_TOKEN, Limits, Run, guess_index
from lahar.scheduler.serving.batching import Row
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.speculation.drafting import Guesser
from lahar.scheduler.serving.speculation.model_guesses import ModelGuesses


class _Pending(NamedTuple):
    sequence: TokenSequence
    model: ModelGuesses
    row: int
    length: int
    """Of the sequence that the guesses follow."""
    names: list[int]


class PendingDrafts:
    """Each step's are taken before the next step's are named."""

    def __init__(self, limits: Limits, vocabulary: int) -> None:
        self._limits, self._ids = limits, range(vocabulary)
        self._pending: list[_Pending] = []

    @contextmanager
    def named(self, step: int, runs: Sequence[Run], rows: Sequence[Row]) -> Iterator[None]:
        """The block commits the step's tokens. Any of its draws may be the last that stands."""
        found = [*self._after_each_draw(step, runs, rows)]
        for each in found:
            each.model.names[each.length] = each.names
        yield
        for each in found:
            each.model.names.clear()
        self._pending = [each for each in found if len(each.sequence.tokens) == each.length]

    def take(self, drafts: Sequence[Sequence[int]]) -> None:
        """They have a row for each of the step's draws."""
        for sequence, model, row, length, names in self._pending:
            if guesses := [*takewhile(self._ids.__contains__, drafts[row])]:
                model.add(length, guesses)
            sequence.learn(dict.fromkeys(names, NO_TOKEN) | dict(zip(names, guesses, strict=False)))
        self._pending = []

    def _after_each_draw(
        self, step: int, runs: Sequence[Run], rows: Sequence[Row]
    ) -> Iterator[_Pending]:
        counts = (r.drafting.guesses if r.drafting else 0 for r in runs for _ in range(r.sampled))
        for index, ((sequence, position, _), count) in enumerate(zip(rows, counts, strict=True)):
            model = isinstance(sequence.drafter, Guesser) and sequence.drafter.model
            if count and model and (step, index) in sequence.awaited:
                depths = range(1, 1 + min(count, MAX_DRAFTED))
                names = [~guess_index(step, index, depth, self._limits) for depth in depths]
                yield _Pending(sequence, model, index, position + 2, names)
