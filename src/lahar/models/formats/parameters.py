"""The parameters of a call in XML. Values are bare text, so only the schema tells 1 from "1"."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from lahar.models.formats.json_text import read_json
from lahar.models.formats.offer import Function, Schema
from lahar.protocol.errors import ModelError

_MAX_REPEATED_BYTES = 16 * 2**20
_MAX_PARAMETERS = 2**15
_MAX_DEPTH = 16
_MAX_WORDS = 256
_ANNOTATION = re.compile(
    r"title|description|default|examples|deprecated|\$(comment|schema|id)|x-.*"
)
DEFINITIONS = {"$defs", "definitions"}
_TOP_LEVEL = {"type", "properties", "required", "additionalProperties"} | DEFINITIONS
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_WORD = re.compile(r"(?!null$|None$)\w[\w .:/+-]*(?<! )")
_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}
# Templates show models earlier values as Python prints them.
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


class _Range(NamedTuple):
    """The values that a schema allows."""

    types: frozenset[str] = frozenset(_TYPES.values())
    is_ruled: bool = True
    """Whether it says more than the other fields do."""
    words: frozenset[str] | None = None
    """Its only strings, if it lists them."""


@dataclass(frozen=True)
class Spelling:
    """How a value is written."""

    types: frozenset[str]
    is_json: bool
    """Whether a grammar has the model write it as JSON, so that even a string has quotes."""

    @property
    def is_text(self) -> bool:
        return self.types == {"string"} and not self.is_json

    def as_json(self, written: str) -> str:
        literal = _FROM_PYTHON.get(written.strip(), written.strip())
        with suppress(ValueError):
            kind = _TYPES[type(read_json(literal))]
            if self.is_json or kind in self.types - {"string"}:
                return literal
        return json.dumps(written, ensure_ascii=False)


UNTYPED = Spelling(_Range().types, is_json=False)


@dataclass(frozen=True)
class Parameter(Spelling):
    schema: object
    words: list[str]
    """Unless it is JSON, the bare texts that a grammar allows. Empty allows any."""


@dataclass(frozen=True)
class Spellings:
    """As much of a function's signature as reading its calls takes."""

    named: Mapping[str, Spelling]
    other: Spelling

    def __getitem__(self, name: str) -> Spelling:
        return self.named.get(name, self.other)


class ToolSignature:
    """A function's parameters. If it `is_held`, a grammar holds them to the schema."""

    def __init__(self, schema: Schema, is_held: bool) -> None:
        self.root = unwrapped(schema)
        self._is_held = is_held
        self._ranges: dict[int, _Range] = {}
        properties = self.root.get("properties")
        listed = properties.items() if isinstance(properties, dict) else ()
        self.named = {name: self._parameter(schema) for name, schema in listed}
        self.other = self._parameter(self.root.get("additionalProperties", True))

    def spellings(self) -> Spellings:
        shared = cache(Spelling)
        named = {name: shared(each.types, each.is_json) for name, each in self.named.items()}
        return Spellings(named, shared(self.other.types, self.other.is_json))

    def alone(self, parameter: Parameter) -> Schema:
        """One parameter's schema, with the definitions that it may refer to."""
        return definitions(self.root) | {"allOf": [parameter.schema]}

    def _parameter(self, schema: object) -> Parameter:
        types, is_ruled, words = self._range(schema, _MAX_DEPTH)
        is_json = self._is_held and (is_ruled or types - {"null"} != {"string"})
        choices = [*sorted(words), *({"null"} & types)] if words and self._is_held else []
        return Parameter(types, is_json, schema, choices)

    def _range(self, schema: object, depth: int) -> _Range:
        """Each definition is read once, however many properties refer to it."""
        if not (depth and isinstance(schema, dict)):
            return _Range()
        if id(schema) not in self._ranges:
            self._ranges[id(schema)] = _Range()
            self._ranges[id(schema)] = self._read(rules_of(schema), depth - 1)
        return self._ranges[id(schema)]

    def _read(self, rules: Schema, depth: int) -> _Range:
        match list(rules.items()):
            case [("$ref", str(pointer))]:
                return self._range(follow(pointer, self.root), depth)
            case [("allOf", [only])]:
                return self._range(only, depth)
            case [("anyOf" | "oneOf" as kind, [*options])]:
                either = _either([self._range(option, depth) for option in options])
                return either._replace(is_ruled=either.is_ruled or kind == "oneOf")
        return _plain_range(rules)


def check_size(functions: Iterable[Function]) -> None:
    listed = (unwrapped(function.parameters).get("properties") for function in functions)
    if sum(len(each) for each in listed if isinstance(each, dict)) > _MAX_PARAMETERS:
        reason = f"the tools' parameters are over the limit of {_MAX_PARAMETERS:,} in all"
        raise ModelError(reason)


def check_enforceable(functions: Iterable[Function]) -> None:
    """A grammar holds each parameter on its own, so it cannot follow rules that span them."""
    repeated_bytes = 0
    for function in functions:
        root = unwrapped(function.parameters)
        if obstacle := obstacle_in(root):
            reason = f"{function.name} cannot be enforced in this model's XML calls: {obstacle}"
            raise ModelError(reason)
        repeated_bytes += len(json.dumps(definitions(root))) * len(root.get("properties", ()))
    if repeated_bytes > _MAX_REPEATED_BYTES:
        reason = "the tools' $defs, counted once for each property, are over the limit of 16 MiB"
        raise ModelError(reason)


def obstacle_in(root: Schema) -> str | None:
    properties, required = root.get("properties", {}), root.get("required", [])
    if unknown := sorted(rules_of(root).keys() - _TOP_LEVEL):
        return f"its parameters have {unknown[0][:60]!r} at their top level"
    if not isinstance(properties, dict) or any(">" in name for name in properties):
        return "`properties` must be an object whose names have no >"
    if not isinstance(required, list) or not set(map(str, required)) <= properties.keys():
        return "`required` must list only its properties"
    if refers_elsewhere(root):
        return "each $ref must point into $defs"
    return None


def refers_elsewhere(root: Schema) -> bool:
    return bool(_OTHER_REFERENCE.search(json.dumps(root)))


def rules_of(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if not _ANNOTATION.fullmatch(key)}


def definitions(root: Schema) -> Schema:
    return {key: root[key] for key in root.keys() & DEFINITIONS}


def unwrapped(root: Schema) -> Schema:
    """pydantic writes a recursive model as a reference to its own definition."""
    if rules_of(root).keys() - DEFINITIONS == {"$ref"}:
        target = follow(str(root["$ref"]), root)
        return target | definitions(root) if isinstance(target, dict) else root
    return root


def follow(pointer: str, root: Schema) -> object:
    start, *steps = pointer.split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        found = found.get(step) if isinstance(found, dict) else None
    return found


def _either(options: list[_Range]) -> _Range:
    types = frozenset().union(*(option.types for option in options))
    is_ruled = any(option.is_ruled for option in options)
    lists = [option.words for option in options if "string" in option.types]
    if None in lists:
        return _Range(types, is_ruled)
    words = frozenset().union(*filter(None, lists))
    return _Range(types, is_ruled, words) if len(words) <= _MAX_WORDS else _Range(types)


def _plain_range(rules: Schema) -> _Range:
    types = _Range().types
    if given := rules.get("type"):
        names = map(str, given if isinstance(given, list) else [given])
        types &= {"number" if name == "integer" else name for name in names}
    values = [rules["const"]] if "const" in rules else rules.get("enum")
    if not isinstance(values, list):
        return _Range(types, is_ruled=not rules.keys() <= {"type"})
    types &= {_TYPES[type(value)] for value in values}
    words = frozenset(value for value in values if isinstance(value, str))
    is_simple = len(rules.keys() - {"type"}) == 1 and len(words) <= _MAX_WORDS
    if is_simple and all(map(_WORD.fullmatch, words)):
        return _Range(types, is_ruled=False, words=words)
    return _Range(types)
