"""Separates calls in Qwen3-Coder's XML from the text of an answer, and turns them into JSON.

It reads one character at a time, so the result cannot depend on where tokens end.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeAlias, TypeVar

from lahar.server.call_parser import CallPiece
from lahar.server.stops import overlap
from lahar.server.xml_parameters import Spelling, Spellings

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
TAGS = (_PARAMETER, _END_FUNCTION, _CLOSE, _FUNCTION, _OPEN)
"""What may come after a function's name, or after a parameter."""

_CLOSERS = (f"\n{_END_PARAMETER}", _END_PARAMETER)
# Models sometimes forget to close a value.
_VALUE_ENDS = (*_CLOSERS, *(f"\n{tag}" for tag in (_PARAMETER, _END_FUNCTION)))
_MAX_SPACE = 256
_AFTER_CALL = re.compile(rf"\s*(?:{_CLOSE})?\s*")

_Result = TypeVar("_Result")
_Reader: TypeAlias = Generator[None, str, _Result]
"""It is sent each character, and closed at the end of the answer."""


class XmlCallParser:
    def __init__(
        self, functions: Mapping[str, Spellings], *, only_one: bool, may_be_json: bool = False
    ) -> None:
        self.calls = 0
        self.is_done = False
        """Whether the only call that is wanted has ended."""
        self._functions = functions
        self._only_one = only_one
        self._held = ""
        """What may be the start of a tag."""
        self._lead = ""
        """Space and tags, which are text unless a call is beside them."""
        self._follows_call = False
        self._text = ""
        self._pieces: list[CallPiece] = []
        self._is_in_call = False
        self._reader = self._answer(may_be_json)
        next(self._reader)

    @property
    def unwritten(self) -> str:
        """What a model has left out, if it ends its turn here."""
        return f"\n{_END_FUNCTION}" if self._is_in_call else ""

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, list[CallPiece]]:
        """The text and the pieces of calls that are now certain."""
        for char in text:
            if self.is_done:
                break
            self._reader.send(char)
        if is_last:
            self._reader.close()
            self._lead += "" if self._is_in_call else self._held
            self._release()
        found = self._text, self._pieces
        self._text, self._pieces = "", []
        return found

    def _answer(self, may_be_json: bool) -> _Reader[None]:
        self._held = yield
        if may_be_json and self._held != "<":
            yield from self._until((), self._say)
        while True:
            # Models often leave out the opening <tool_call>.
            tag = yield from self._until((_OPEN, _CLOSE, _FUNCTION), self._say)
            self._lead += tag
            if tag != _FUNCTION:
                continue
            start = len(self._lead)
            end = yield from self._until((">", "\n"), self._doubt)
            name, self._lead = self._lead[start:], self._lead + end
            if end == ">" and name in self._functions and (yield from self._tag_is_next()):
                self._lead = ""
                yield from self._call(name)
            else:
                self._release()

    def _call(self, name: str) -> _Reader[None]:
        self._pieces.append(CallPiece(self.calls, name, "{"))
        self.calls += 1
        self._follows_call = self._is_in_call = True
        comma = ""
        while (tag := (yield from self._until(TAGS, self._say))) == _PARAMETER:
            letters: list[str] = []
            yield from self._until((">",), letters.append)
            key = "".join(letters)
            self._add(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._value(self._functions[name][key])
            comma = ", "
        self._add("}")
        self._held, self._lead = tag if tag in (_FUNCTION, _OPEN) else "", ""
        self._follows_call, self._is_in_call, self.is_done = True, False, self._only_one

    def _value(self, parameter: Spelling) -> _Reader[None]:
        self._held = (yield).removeprefix("\n")
        if parameter.is_text:
            self._add('"')
            yield from self._bare_text(self._add_to_string)
            self._add('"')
            return
        written: list[str] = []
        try:
            if parameter.is_json:
                yield from self._until(_CLOSERS[:1], written.append)
            else:
                yield from self._bare_text(written.append)
        finally:
            self._add(parameter.as_json("".join(written)))

    def _bare_text(self, take: Callable[[str], None]) -> _Reader[None]:
        """Nothing is escaped, so a closing tag counts only if one of `TAGS` follows."""
        while (end := (yield from self._until(_VALUE_ENDS, take))) in _CLOSERS:
            if (yield from self._tag_is_next()):
                return
            take(end)
        self._held = end

    def _tag_is_next(self) -> _Reader[bool]:
        """What it reads stays held."""
        while (start := self._held.lstrip()) not in TAGS:
            if len(self._held) > _MAX_SPACE or not any(tag.startswith(start) for tag in TAGS):
                return False
            self._held += yield
        return True

    def _until(self, ends: tuple[str, ...], take: Callable[[str], None]) -> _Reader[str]:
        """Gives `take` the text before the first of `ends`, and returns that end."""
        while not (end := next(filter(self._held.endswith, ends), None)):
            certain = len(self._held) - max((overlap(self._held, end) for end in ends), default=0)
            take(self._held[:certain])
            self._held = self._held[certain:]
            try:
                self._held += yield
            except GeneratorExit:
                take(self._held)
                self._held = ""
                raise
        take(self._held.removesuffix(end))
        self._held = ""
        return end

    def _doubt(self, text: str) -> None:
        self._lead += text

    def _say(self, text: str) -> None:
        self._lead += text
        if text.strip():
            self._release()

    def _release(self) -> None:
        if self._follows_call:
            self._lead = _AFTER_CALL.sub("", self._lead, count=1)
        self._text += self._lead
        self._lead, self._follows_call = "", False

    def _add_to_string(self, text: str) -> None:
        self._add(json.dumps(text, ensure_ascii=False)[1:-1])

    def _add(self, arguments: str) -> None:
        if self._pieces:
            self._pieces[-1].arguments += arguments
        elif arguments:
            self._pieces.append(CallPiece(self.calls - 1, None, arguments))
