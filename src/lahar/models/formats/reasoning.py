"""Separates the reasoning that begins an answer from the rest, as it arrives."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from lahar.models.formats.scanner import overlap

_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


class Splitter(Protocol):
    @property
    def is_unclosed(self) -> bool:
        """Whether the reasoning has begun, and its closing tag has not come."""

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""


@dataclass(frozen=True)
class Reasoning:
    """How a model marks its reasoning."""

    opening_tag: str
    closer: str
    is_open: bool = False
    """Whether the prompt has written the opener."""
    label: str = ""
    """A word that follows the opening tag."""

    @property
    def opener(self) -> str:
        return self.opening_tag + self.label

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening_tag, self.closer

    def after(self, prompt: str) -> "Reasoning | None":
        """A template switches reasoning off by closing it, and may force it by opening it."""
        end = prompt.rstrip()
        if end.endswith(self.closer):
            return None
        return replace(self, is_open=end.endswith(self.opener))

    def within(self, begun: str) -> "Reasoning | None":
        """For an answer that the client has begun with this text."""
        is_open = begun.lstrip().startswith(self.opener) and self.closer not in begun
        return replace(self, is_open=True) if is_open else None


def reasoning_of(template: str) -> Reasoning | None:
    """The tags that a chat template teaches its model."""
    taught = (tags for tags in _TAGS.items() if any(tag in template for tag in tags))
    return next((Reasoning(*tags) for tags in taught), None)


class _Place(Enum):
    BEFORE = auto()
    INSIDE = auto()
    ANSWER = auto()


class ReasoningParser:
    """The result does not depend on where tokens end. Space next to a tag is dropped."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._opener, self._closer = reasoning.opener, reasoning.closer
        self._place = _Place.INSIDE if reasoning.is_open else _Place.BEFORE
        self._follows_tag = reasoning.is_open
        self._held = ""

    @property
    def is_unclosed(self) -> bool:
        return self._place is _Place.INSIDE

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        text, self._held, reasoning = self._held + text, "", ""
        if self._place is _Place.BEFORE:
            text = self._read_before(text, is_last)
        if self._place is _Place.INSIDE:
            reasoning, text = self._read_inside(self._trimmed(text), is_last)
        return reasoning, self._trimmed(text)

    def _read_before(self, text: str, is_last: bool) -> str:
        start = text.lstrip()
        if start.startswith(self._opener):
            self._place, self._follows_tag = _Place.INSIDE, True
            return start.removeprefix(self._opener)
        if self._opener.startswith(start) and not is_last:
            self._held = text
            return ""
        self._place = _Place.ANSWER
        return text

    def _read_inside(self, text: str, is_last: bool) -> tuple[str, str]:
        reasoning, closer, answer = text.partition(self._closer)
        if closer:
            self._place, self._follows_tag = _Place.ANSWER, True
        elif not is_last:
            reasoning = text[: len(text) - overlap(text, self._closer)].rstrip()
            self._held = text[len(reasoning) :]
        return reasoning.rstrip(), answer

    def _trimmed(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        return text
