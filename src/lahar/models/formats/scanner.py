"""Reads text that arrives in pieces, with a result that does not depend on where they end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

_MAX_SPACE = 256

_Result = TypeVar("_Result")
Reader: TypeAlias = Generator[None, None, _Result]
"""It yields when it needs more text, and is closed at the end of the answer."""
Take: TypeAlias = Callable[[str], None]


class Scanner(ABC):
    def __init__(self) -> None:
        self._unread = ""
        self._reader = self._read()

    @abstractmethod
    def _read(self) -> Reader[None]: ...

    def _feed(self, text: str, is_last: bool) -> None:
        self._unread += text
        next(self._reader, None)
        if is_last:
            self._reader.close()

    def _before(self, ends: tuple[str, ...], take: Take) -> Reader[str]:
        """Gives `take` the text before the first of `ends`, and returns that end, still unread."""
        while not (found := _any_of(ends).search(self._unread)):
            doubtful = max((overlap(self._unread, end) for end in ends), default=0)
            take(self._cut(len(self._unread) - doubtful))
            try:
                yield
            except GeneratorExit:
                take(self._cut(len(self._unread)))
                raise
        take(self._cut(found.start()))
        return found[0]

    def _through(self, ends: tuple[str, ...], take: Take) -> Reader[str]:
        """As `_before`, and reads the end too."""
        end = yield from self._before(ends, take)
        return self._cut(len(end))

    def _text_before(self, *ends: str) -> Reader[str]:
        pieces: list[str] = []
        yield from self._before(ends, pieces.append)
        return "".join(pieces)

    def _peek(self, *tags: str, space: int = 0) -> Reader[str]:
        """Which of the tags is next, if any, after at most that much space. It stays unread."""
        while True:
            rest = self._unread[:space].lstrip() + self._unread[space:]
            if tag := next(filter(rest.startswith, tags), None):
                return tag
            if not any(tag.startswith(rest) for tag in tags):
                return ""
            yield

    def _tag_is_next(self, *tags: str) -> Reader[bool]:
        return bool((yield from self._peek(*tags, space=_MAX_SPACE)))

    def _skip(self, *tags: str) -> Reader[str]:
        """Reads whichever of the tags is next, if any."""
        tag = yield from self._peek(*tags)
        return self._cut(len(tag))

    def _run(self, pattern: str) -> Reader[str]:
        """Reads the longest match. Each beginning of a match, even an empty one, must match too."""
        while (found := re.match(pattern, self._unread)) and found.end() == len(self._unread):
            yield
        return self._cut(found.end() if found else 0)

    def _cut(self, length: int) -> str:
        text, self._unread = self._unread[:length], self._unread[length:]
        return text


@cache
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker` without completing it."""
    at = max(0, len(text) - len(marker) + 1)
    while (at := text.find(marker[0], at)) >= 0:
        if marker.startswith(text[at:]):
            return len(text) - at
        at += 1
    return 0
