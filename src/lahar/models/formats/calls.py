"""Tool calls, as they are read from an answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass
class CallPiece:
    """More of a call's arguments. Only its first piece has the name."""

    number: int
    name: str | None
    arguments: str = ""


class CallParser(ABC):
    """Separates calls from the text of an answer, as it arrives.

    The result does not depend on where tokens end. What looks like a call but names no offered
    function stays text.
    """

    def __init__(self, only_one: bool) -> None:
        self.calls = 0
        self.is_done = False
        """Whether the only call that is wanted has ended."""
        self.unwritten = ""
        """What a model has left out, if it ends its turn here."""
        self._only_one = only_one
        self._text = ""
        self._pieces: list[CallPiece] = []

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, list[CallPiece]]:
        """The text and the pieces of calls that are now certain."""
        if not self.is_done:
            self._parse(text, is_last)
        found = self._text, self._pieces
        self._text, self._pieces = "", []
        return found

    @abstractmethod
    def _parse(self, text: str, is_last: bool) -> None: ...

    def _begin(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.calls, name, arguments))
        self.calls += 1

    def _add(self, arguments: str) -> None:
        if self._pieces:
            self._pieces[-1].arguments += arguments
        elif arguments:
            self._pieces.append(CallPiece(self.calls - 1, None, arguments))
