"""Calls whose arguments are JSON, which is passed on as it was written."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

from lahar.models.formats.calls import CallParser
from lahar.models.formats.format import CallFormat
from lahar.models.formats.lark import Lark
from lahar.models.formats.offer import Function, Offer
from lahar.models.formats.scanner import overlap

_MAX_LEAD = 256
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class JsonFormat(CallFormat):
    call = '{"name": "NAME", "arguments": ARGUMENTS}'
    before: ClassVar[str] = ""
    """A pattern for what models write between the opener and a call's first brace."""
    after: ClassVar[str] = ""
    """A pattern for what they write after its last."""

    @cached_property
    def tail(self) -> re.Pattern[str]:
        return re.compile(rf"\s*+(?:{self.after})?\s*+")

    @cached_property
    def lead(self) -> re.Pattern[str]:
        """All that comes before a call's first brace, from the opener or from the last call."""
        return re.compile(rf"{self.tail.pattern}(?:{re.escape(self.opener)})?\s*+{self.before}\s*+")

    def parser(self, offer: Offer) -> Callable[[], CallParser]:
        return partial(JsonCallParser, self, offer.names, only_one=offer.only_one)

    def _arguments(self, lark: Lark, function: Function) -> str:
        return lark.json({**(function.parameters if function.is_held else {}), "type": "object"})


@dataclass
class _Object:
    """A JSON object that is being read."""

    start: int
    """Where it begins in the held text."""
    depth: int = 0
    is_in_string: bool = False
    is_escaped: bool = False
    is_call: bool = False
    arguments_depth: int | None = None
    """Set while its arguments are being passed on."""

    def read(self, char: str) -> None:
        if self.is_escaped:
            self.is_escaped = False
        elif char == '"':
            self.is_in_string = not self.is_in_string
        elif self.is_in_string:
            self.is_escaped = char == "\\"
        else:
            self.depth += (char == "{") - (char == "}")


class JsonCallParser(CallParser):
    def __init__(self, format: JsonFormat, names: Collection[str], *, only_one: bool) -> None:
        super().__init__(only_one)
        self._format = format
        self._names = names
        self._held = ""
        self._object: _Object | None = None
        self._may_be_bare = format.may_be_bare
        self._expects_call = False
        self._follows_call = False

    def _parse(self, text: str, is_last: bool) -> None:
        for char in text:
            if self.is_done:
                break
            if self._object:
                self._read_inside(self._object, char)
            else:
                self._read_outside(char)
        if is_last:
            self._release(len(self._held))

    def _read_outside(self, char: str) -> None:
        may_open = char == "{" and (self._expects_call or self._may_be_bare)
        self._may_be_bare &= char.isspace()
        if may_open and self._open_object():
            return
        self._held += char
        opener = self._format.opener
        if self._held.endswith(opener):
            self._release_all_but(len(opener))
            self._expects_call = True
        elif not self._expects_call or char == "{" or len(self._held) > _MAX_LEAD:
            self._release_all_but(overlap(self._held, opener))
            self._expects_call = False

    def _open_object(self) -> bool:
        if not (lead := self._format.lead.fullmatch(self._held)):
            return False
        name = lead.groupdict().get("name")
        if name and name not in self._names:
            return False
        self._object = _Object(start=len(self._held))
        if name:
            self._begin_call(self._object, name, "")
            self._object.arguments_depth = 1
        self._read_inside(self._object, "{")
        return True

    def _read_inside(self, object: _Object, char: str) -> None:
        object.read(char)
        if object.arguments_depth:
            self._add(char)
            if object.depth < object.arguments_depth:
                object.arguments_depth = None
        elif not object.is_call:
            self._held += char
            head = _HEAD.fullmatch(self._held, object.start) if char == "{" else None
            if head and head["name"] in self._names:
                self._begin_call(object, head["name"], "{")
                object.arguments_depth = object.depth
        if not object.depth:
            self._close_object(object)

    def _close_object(self, object: _Object) -> None:
        if not object.is_call and (call := self._whole_call(self._held[object.start :])):
            self._begin_call(object, *call)
        self._release(len(self._held))
        self._object = None
        self._expects_call = self._follows_call = object.is_call
        self.is_done = object.is_call and self._only_one

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        """A call with its keys in another order, or with arguments that are a string or absent."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not isinstance(name, str) or name not in self._names:
            return None
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return name, arguments

    def _begin_call(self, object: _Object, name: str, arguments: str) -> None:
        object.is_call = True
        self._held = ""
        self._begin(name, arguments)

    def _release_all_but(self, length: int) -> None:
        """Space is held too, as it belongs to the call if one follows."""
        self._release(len(self._held[: len(self._held) - length].rstrip()))

    def _release(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if self._follows_call:
            text = self._format.tail.sub("", text, count=1)
            self._follows_call = not text
        self._text += text
