"""Finds the calls that a model makes when it forgets to close its reasoning."""

from collections.abc import Callable

from lahar.models.formats.calls import CallParser
from lahar.models.formats.scanner import overlap


class CallFinder:
    """Holds back reasoning from a call's opener, for as long as nothing but calls follows."""

    def __init__(self, openers: tuple[str, ...], new_parser: Callable[[], CallParser]) -> None:
        self._openers = openers
        self._new_parser = new_parser
        self._parser: CallParser | None = None
        self._held = ""

    def push(self, reasoning: str) -> str:
        """What is now certain to be reasoning, however the text is cut."""
        return "".join(map(self._read, reasoning))

    def release(self) -> str:
        """For when the reasoning has been closed, or cut short."""
        held, self._held, self._parser = self._held, "", None
        return held

    def take_calls(self) -> str:
        """The text of the calls with which the model has ended its turn, if it has."""
        if not self._parser:
            return ""
        text, _ = self._parser.push(self._parser.unwritten, is_last=True)
        return self.release().lstrip() if self._parser.calls and not text.strip() else ""

    def _read(self, char: str) -> str:
        self._held += char
        if self._parser:
            return self._without_opening() if self._parser.push(char)[0].strip() else ""
        return "" if char.isspace() else self._without_opening()

    def _without_opening(self) -> str:
        """Releases all but an opener at the end, or the start of one, and the space before it."""
        held, self._parser = self._held, None
        if opener := next(filter(held.endswith, self._openers), None):
            self._parser = self._new_parser()
            self._parser.push(opener)
        kept = len(opener) if opener else max(overlap(held, each) for each in self._openers)
        certain = held[: len(held) - kept].rstrip()
        self._held = held[len(certain) :]
        return certain
