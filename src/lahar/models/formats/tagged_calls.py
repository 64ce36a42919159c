"""Calls whose arguments are written between tags, and must be turned into JSON."""

import json
from abc import abstractmethod
from typing import ClassVar

from lahar.models.formats.calls import CallParser
from lahar.models.formats.format import CallFormat
from lahar.models.formats.history import Message, as_object, with_arguments
from lahar.models.formats.scanner import Reader, Scanner, Take

# A function's name, with room for a prefix, and the space around it.
_NAME = r"\s{0,8}(?:[\w.:/-]{1,136}\s{0,8})?"


class TaggedFormat(CallFormat):
    def history(self, messages: list[Message]) -> list[Message]:
        return [with_arguments(message, as_object) for message in messages]


class TaggedCallParser(CallParser, Scanner):
    closer: ClassVar[str]
    """The tag after a call."""

    def __init__(self, *, only_one: bool, may_be_json: bool = False) -> None:
        CallParser.__init__(self, only_one)
        Scanner.__init__(self)
        self._may_be_json = may_be_json
        self._lead = ""
        """Space and tags, which are text unless a call is beside them."""
        self._follows_call = False

    @abstractmethod
    def _find_call(self) -> Reader[None]:
        """Reads as far as the next tag, and the call that it begins, if any."""

    def _parse(self, text: str, is_last: bool) -> None:
        self._feed(text, is_last)
        if is_last and not self.is_done:
            self._doubt("" if self.unwritten else self._cut(len(self._unread)))
            self._release()

    def _read(self) -> Reader[None]:
        if self._may_be_json and not (yield from self._peek("<")):
            yield from self._before((), self._say)
        while not self.is_done:
            yield from self._find_call()

    def _name_after(self, opener: str) -> Reader[str | None]:
        """Reads as far as the next tag. If that is the opener, also the name that follows it."""
        tag = yield from self._through((opener, self.closer), self._say)
        self._doubt(tag)
        if tag != opener:
            return None
        written = yield from self._run(_NAME)
        self._doubt(written)
        return written.strip()

    def _call(self, name: str, arguments: Reader[None], unwritten: str) -> Reader[None]:
        self._begin(name, "{")
        self._lead, self._follows_call, self.unwritten = "", True, unwritten
        yield from arguments
        self._add("}")
        self._lead, self._follows_call, self.unwritten = "", True, ""
        self.is_done = self._only_one

    def _doubt(self, text: str) -> None:
        self._lead += text

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._doubt(words)
            self._release()
        self._doubt(text[len(words) :])

    def _release(self) -> None:
        if self._follows_call:
            self._lead = self._lead.lstrip().removeprefix(self.closer).lstrip()
        self._text += self._lead
        self._lead, self._follows_call = "", False

    def _add_key(self, key: str) -> None:
        self._add(f"{json.dumps(key, ensure_ascii=False)}: ")

    def _add_to_string(self, text: str) -> None:
        self._add(json.dumps(text, ensure_ascii=False)[1:-1])

    def _rest_of_json_string(self, take: Take) -> Reader[None]:
        """From after its opening quote, through its closing one."""
        while (yield from self._through(('"', "\\"), take)) == "\\":
            take("\\" + (yield from self._skip('"', "\\")))
        take('"')
