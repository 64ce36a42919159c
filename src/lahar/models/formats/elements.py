"""Calls with an XML element for each argument. Nothing in them is escaped."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

from lahar.models.formats.calls import CallParser
from lahar.models.formats.lark import Lark, either
from lahar.models.formats.offer import Function, Offer
from lahar.models.formats.parameters import (
    Parameter,
    Spelling,
    Spellings,
    ToolSignature,
    check_enforceable,
    check_size,
    obstacle_in,
    unwrapped,
)
from lahar.models.formats.reasoning import Reasoning
from lahar.models.formats.scanner import Reader, Take
from lahar.models.formats.tagged_calls import TaggedCallParser, TaggedFormat


class ElementParser(TaggedCallParser):
    def __init__(
        self, functions: Mapping[str, Spellings], *, only_one: bool, may_be_json: bool = False
    ) -> None:
        super().__init__(only_one=only_one, may_be_json=may_be_json)
        self._functions = functions

    @abstractmethod
    def _bare_text(self, take: Take) -> Reader[None]:
        """Reads a value and its closing tag."""

    @abstractmethod
    def _json_text(self, take: Take) -> Reader[None]:
        """The same, for a value that a grammar holds to JSON."""

    def _value(self, spelling: Spelling) -> Reader[None]:
        if spelling.is_text:
            self._add('"')
            yield from self._bare_text(self._add_to_string)
            self._add('"')
            return
        written: list[str] = []
        try:
            yield from (self._json_text if spelling.is_json else self._bare_text)(written.append)
        finally:
            self._add(spelling.as_json("".join(written)))


class ElementFormat(TaggedFormat):
    parser_type: ClassVar[type[ElementParser]]
    element: str
    """With KEY and VALUE in their places."""

    @abstractmethod
    def _free_value(self, lark: Lark) -> str:
        """Any text, and the rest of its element."""

    def parser(self, offer: Offer) -> Callable[[], CallParser]:
        check_size(offer.functions)
        functions = {
            each.name: ToolSignature(each.parameters, each.is_held).spellings()
            for each in offer.functions
        }
        may_be_json = offer.schema is not None
        return partial(
            self.parser_type, functions, only_one=offer.only_one, may_be_json=may_be_json
        )

    def can_hold(self, function: Function) -> bool:
        return obstacle_in(unwrapped(function.parameters)) is None

    def grammar(self, lark: Lark, offer: Offer, reasoning: Reasoning | None) -> str:
        check_enforceable(function for function in offer.functions if function.is_held)
        return super().grammar(lark, offer, reasoning)

    def _arguments(self, lark: Lark, function: Function) -> str:
        """An element for each property, in the schema's order. Without any, it takes other keys."""
        opener, closer = self.element.split("VALUE")
        any_key = r" /[^<>\n]+/ ".join(map(lark.literal, opener.split("KEY")))
        free_value = self._free_value(lark)
        if not function.is_held:
            return f"({any_key} {free_value})*"
        signature = ToolSignature(function.parameters, is_held=True)

        def value(parameter: Parameter) -> str:
            if parameter.is_json:
                return f"{lark.json(signature.alone(parameter))} {lark.literal(closer)}"
            if parameter.words:
                return f"{either(map(json.dumps, parameter.words))} {lark.literal(closer)}"
            return free_value

        if not signature.named and signature.other.schema is not False:
            return f"({any_key} {value(signature.other)})*"
        elements, required = [], set(map(str, signature.root.get("required", ())))
        for name, parameter in signature.named.items():
            key = lark.literal(opener.replace("KEY", name))
            elements.append(f"({key} {value(parameter)}){'' if name in required else '?'}")
        return " ".join(elements)
