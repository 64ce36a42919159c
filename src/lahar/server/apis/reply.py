"""What the server asks of an API's reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lahar.server.choices import Choice
from lahar.server.errors import ApiError
from lahar.server.intake import Json
from lahar.server.reading import Delta

dump = json.JSONEncoder(separators=(",", ":")).encode


class Reply(ABC):
    """It is either streamed as server-sent events, or gathered and then written whole."""

    def first_events(self) -> str:
        return ""

    @abstractmethod
    def events(self, choice: Choice, deltas: Sequence[Delta]) -> str: ...

    @abstractmethod
    def last_events(self, choices: Sequence[Choice]) -> str: ...

    @abstractmethod
    def error_event(self, error: ApiError) -> str: ...

    @abstractmethod
    def gather(self, choice: Choice, deltas: Sequence[Delta]) -> None: ...

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Iterator[str]:
        """The body, in pieces."""


def named_event(kind: str, fields: Json, **encoded: str) -> str:
    return f"event: {kind}\ndata: {joined({'type': kind, **fields}, **encoded)}\n\n"


def joined(fields: Json, **encoded: str) -> str:
    """An object with these fields, and with those that are JSON already."""
    return "".join([dump(fields)[:-1], *(f',"{key}":{text}' for key, text in encoded.items()), "}"])
