"""How likely guesses are to be right."""

from typing import NamedTuple

# An estimate follows about its last 32 guesses, and its first value counts as three.
_MEMORY, _PRIOR_WEIGHT = 32, 3


class Acceptance(NamedTuple):
    first: float
    """The chance that the next guess is right."""
    later: float
    """That of each one after it, if all before it are."""


class HitRate:
    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = _PRIOR_WEIGHT

    def note(self, is_hit: bool) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (is_hit - self.value) / self._weight
