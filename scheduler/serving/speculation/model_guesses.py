"""The guesses that a graph's own drafter has made for one sequence."""

from collections.abc import Sequence

from lahar.scheduler.serving.speculation.acceptance import Acceptance, HitRate


class ModelGuesses:
    def __init__(self) -> None:
        self._first, self._later = HitRate(0.8), HitRate(0.7)
        self._by_start: dict[int, Sequence[int]] = {}
        """By the length of the sequence that they follow."""
        self.names: dict[int, Sequence[int]] = {}
        """Likewise, the names of those that it is still making."""

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance(self._first.value, self._later.value)

    def add(self, length: int, guesses: Sequence[int]) -> None:
        self._by_start[length] = guesses

    def after(self, length: int) -> Sequence[int]:
        return self.names.get(length) or self._by_start.get(length, ())

    def follow(self, tokens: Sequence[int], length: int) -> None:
        """Scores each draft up to its first wrong guess."""
        for start, guesses in list(self._by_start.items()):
            if (depth := length - 1 - start) >= 0:
                is_hit = guesses[depth] == tokens[length - 1]
                (self._later if depth else self._first).note(is_hit)
                if not is_hit or depth + 1 == len(guesses):
                    del self._by_start[start]
