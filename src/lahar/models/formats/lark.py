"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from lahar.models.formats.offer import Offer, Schema

ANY = "(?s:.*)"
# Given free whitespace, a model can write it until the tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Its methods give expressions. `special` has the ids of the tags that are special tokens."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.special = special
        self.rules: dict[str, str] = {}
        self.options: dict[str, bool] = {}
        self._tag = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._terminals: dict[str, str] = {}

    def source(self, start: str) -> str:
        terminals = {name: body for body, name in self._terminals.items()}
        rules = {"start": start, **self.rules, **terminals}
        lines = [f"{name}: {body}" for name, body in rules.items()]
        return "\n".join([*lines, f"%llguidance {json.dumps(self.options)}"])

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.special[part]}]>" if part in self.special else json.dumps(part)
            for part in self._tag.split(text)
            if part
        )

    def json(self, schema: Schema) -> str:
        return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"

    def held_text(self, offer: Offer) -> str:
        return f"%lark {{\n{offer.lark}\n}}" if offer.lark else self.json(offer.schema or {})

    def terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"TEXT{len(self._terminals)}")

    def text(self, *without: str) -> str:
        """Any text that spells none of these. A parser would take a spelt tag for its token."""
        return self.terminal(f"/{ANY}/ & ~/{ANY}({'|'.join(map(pattern, without))}){ANY}/")

    def through(self, closer: str, *without: str) -> str:
        """Text, and the tag that ends it."""
        text = self.text(closer, *without)
        if closer in self.special:
            return f"{text}? {self.literal(closer)}"
        return self.terminal(f"{text} {json.dumps(closer)}")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def pattern(text: str) -> str:
    return re.escape(text).replace("/", r"\/").replace("\n", "n")
