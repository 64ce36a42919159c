"""Guesses by copying: from a client's prediction, or from earlier in the sequence itself.

Every guess is checked against the answer, whether or not a step tried it. So acceptance is measured
at no cost to the device.
"""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import cycle, islice
from typing import ClassVar

from lahar.scheduler.serving.speculation.acceptance import Acceptance, HitRate

_NGRAM = 3
_TOKEN_BYTES = 4
# A guess is likelier after a longer match. These part the lengths that share an estimate.
_STREAKS = (4, 8)
_NEAR_TOKENS = 8
_SEARCHED_A_TOKEN = 8192


class Lookup(ABC):
    """Follows a place in a source text, and finds a new one after each miss."""

    _PRIORS: ClassVar[tuple[float, float, float]]

    def __init__(self, source: Sequence[int]) -> None:
        self.hits = 0
        self._source = array("i", source)
        self._bytes = bytearray(self._source)
        self._place: int | None = None
        self._streak = self._unsearched = 0
        self._rates = [*map(HitRate, self._PRIORS)]

    @property
    def acceptance(self) -> Acceptance:
        if self._place is None or self._place >= len(self._source):
            return Acceptance(0, 0)
        kind = bisect_right(_STREAKS, self._streak)
        return Acceptance(self._rates[kind].value, self._rates[min(kind + 1, len(_STREAKS))].value)

    def guesses(self, count: int) -> Sequence[int]:
        return () if self._place is None else self._source[self._place : self._place + count]

    def follow(self, tokens: Sequence[int], length: int) -> None:
        """The answer has grown to `tokens[:length]`, by one token."""
        if self._place is not None and self._place < len(self._source):
            is_hit = self._source[self._place] == tokens[length - 1]
            self._rates[bisect_right(_STREAKS, self._streak)].note(is_hit)
            if is_hit:
                self.hits += 1
                self._place, self._streak = self._place + 1, self._streak + 1
                return
        place = self._realigned(array("i", tokens[max(0, length - _NGRAM) : length]))
        self._place = place and min(place, len(self._source))
        self._streak = 0
        while self._streak < min(self._place or 0, length, _STREAKS[-1]) and (
            self._source[(self._place or 0) - 1 - self._streak] == tokens[length - 1 - self._streak]
        ):
            self._streak += 1

    def _may_search(self) -> bool:
        """The longer the source, the rarer a search of it, so that a token's cost has a bound."""
        self._unsearched = (self._unsearched + 1) % (1 + len(self._source) // _SEARCHED_A_TOKEN)
        return not self._unsearched

    @abstractmethod
    def _realigned(self, latest: "array[int]") -> int | None:
        """The place of the next guess, after a miss or with no guess."""


def _after(at: int, found: "array[int]") -> int | None:
    """The place after tokens that a search of bytes found at `at`."""
    return at // _TOKEN_BYTES + len(found) if at >= 0 and at % _TOKEN_BYTES == 0 else None


class NgramLookup(Lookup):
    """Copies what followed the sequence's last few tokens when they last appeared in it."""

    _PRIORS = (0.3, 0.5, 0.75)

    def guesses(self, count: int) -> Sequence[int]:
        """A copy that reaches the sequence's end goes on by copying itself."""
        return list(islice(cycle(super().guesses(count)), count))

    def follow(self, tokens: Sequence[int], length: int) -> None:
        self._source.append(tokens[length - 1])
        self._bytes += self._source[-1:]
        super().follow(tokens, length)

    def _realigned(self, latest: "array[int]") -> int | None:
        found = self._may_search() and _after(self._bytes.rfind(latest, 0, -_TOKEN_BYTES), latest)
        # An edit often changes one token of a long copy.
        was_copying = self._place is not None and self._streak >= _STREAKS[-1]
        return found or (self._place + 1 if self._place and was_copying else None)


class Prediction(Lookup):
    """Copies the client's guess at the answer, which may have tokens changed, added or left out."""

    _PRIORS = (0.6, 0.8, 0.9)

    def __init__(self, source: Sequence[int]) -> None:
        super().__init__(source)
        self._place, self._streak = 0, _STREAKS[0]
        self._parted = 0
        """Where the answer last left the prediction."""

    def _realigned(self, latest: "array[int]") -> int | None:
        place = self._place
        if place is not None and self._streak:
            self._parted = place
            return place + 1 + (self._source[place + 1 : place + 2] == latest[-1:])
        start = self._parted * _TOKEN_BYTES
        near = start + _NEAR_TOKENS * _TOKEN_BYTES
        searches = self._may_search()
        return (
            (searches and _after(self._bytes.find(latest, start), latest))
            or _after(self._bytes.find(latest[-1:], start, near), latest[-1:])
            or (searches and _after(self._bytes.rfind(latest), latest))
            or (place + 1 if place and place - self._parted < _NGRAM else None)
        )
