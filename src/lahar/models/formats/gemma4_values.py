"""Holds Gemma 4's arguments to a schema. They are like JSON, with bare keys and other quotes."""

import json
import re
from typing import Any

from lahar.models.formats.lark import Lark, either
from lahar.models.formats.offer import Schema
from lahar.models.formats.parameters import (
    DEFINITIONS,
    definitions,
    follow,
    refers_elsewhere,
    rules_of,
    unwrapped,
)

QUOTE = '<|"|>'

_KEY = r"[\w$@.\-]+( [\w$@.\-]+)*"
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_KEYWORDS = {
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_MAX_DEPTH = 32


class ValueGrammar:
    """A value whose schema has rules that are not known here is written as JSON."""

    def __init__(self, lark: Lark, parameters: Schema) -> None:
        self._lark = lark
        self._root = parameters
        self._references: dict[str, str] = {}

    def arguments(self) -> str:
        schema = unwrapped(self._root) | {"type": "object"}
        if refers_elsewhere(self._root):
            return self._lark.json(schema)
        return self._value({key: schema[key] for key in schema if key not in DEFINITIONS}, 0)

    def _value(self, schema: object, depth: int) -> str:
        if schema is True or schema == {}:
            return self._anything()
        rules = rules_of(schema) if isinstance(schema, dict) and depth < _MAX_DEPTH else None
        if rules is not None and (known := self._known(rules, depth + 1)):
            return known
        shared = definitions(self._root) if "$ref" in json.dumps(schema) else {}
        return self._lark.json(shared | {"allOf": [schema]})

    def _known(self, rules: Schema, depth: int) -> str | None:
        match rules, len(rules):
            case _, 0:
                return self._anything()
            case {"$ref": str(pointer)}, 1:
                return self._referred(pointer, depth)
            case ({"anyOf": [_, *_] as options}, 1) | ({"allOf": [_] as options}, 1):
                return either(self._value(option, depth) for option in options)
            case {"type": [_, *_] as types}, _ if not rules.keys() & {"enum", "const"}:
                return either(self._value(rules | {"type": each}, depth) for each in types)
            case ({"enum": [*words]}, 1) | ({"enum": [*words], "type": "string"}, 2):
                return self._words(words)
            case ({"const": word}, 1) | ({"const": word, "type": "string"}, 2):
                return self._words([word])
            case {"type": "string"}, 1:
                return f"{self._lark.literal(QUOTE)} {self._lark.through(QUOTE)}"
            case {"type": "array"}, _ if rules.keys() - {"type"} <= _KEYWORDS["array"]:
                return self._array(rules, depth)
            case {"type": "object"}, _ if rules.keys() - {"type"} <= _KEYWORDS["object"]:
                return self._object(rules, depth)
        return None

    def _words(self, words: list[Any]) -> str | None:
        if not (words and all(isinstance(word, str) and "<|" not in word for word in words)):
            return None
        quote = self._lark.literal(QUOTE)
        return either(f"{quote} {json.dumps(word) if word else ''} {quote}" for word in words)

    def _array(self, rules: Schema, depth: int) -> str | None:
        least, most = rules.get("minItems", 0), rules.get("maxItems", "")
        if type(least) is not int or not (most == "" or (type(most) is int and most >= least)):
            return None
        if least < 0 or most == 0:
            return None
        item = self._named(self._value(rules.get("items", True), depth))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most and most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, rules: Schema, depth: int) -> str | None:
        """Keys are sorted, as the template shows them. Without properties, it takes any."""
        properties, required = rules.get("properties", {}), rules.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return None
        if not set(map(str, required)) <= properties.keys():
            return None
        if not properties and (other := rules.get("additionalProperties", True)) is not False:
            member = self._named(f"/{_KEY}:/ {self._value(other, depth)}")
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last key: what may follow a member, and what may follow the opening brace.
        later = first = '"}"'
        for name in sorted(properties, key=str.lower)[::-1]:
            is_bare = re.fullmatch(_KEY, name)
            key = json.dumps(f"{name if is_bare else json.dumps(name, ensure_ascii=False)}:")
            onward = self._named(f"{key} {self._value(properties[name], depth)} {later}")
            later = self._named(f'"," {onward}' + ("" if name in required else f" | {later}"))
            first = self._named(onward + ("" if name in required else f" | {first}"))
        return f'"{{" {first}'

    def _referred(self, pointer: str, depth: int) -> str | None:
        if not isinstance(target := follow(pointer, self._root), dict):
            return None
        if pointer not in self._references:
            name = self._references[pointer] = self._named("")
            self._lark.rules[name] = self._value(target, depth)
        return self._references[pointer]

    def _anything(self) -> str:
        if "anything" not in self._lark.rules:
            self._lark.rules["anything"] = ""
            self._lark.rules["anything"] = self._value({"type": _TYPES}, 0)
        return "anything"

    def _named(self, body: str) -> str:
        name = f"value{len(self._lark.rules)}"
        self._lark.rules[name] = body
        return name
