"""The parameters of a call in XML. Values are bare text, so only the schema tells 1 from "1"."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from lahar.scheduler.http.bodies import read_json
from lahar.scheduler.http.errors import ApiError
from lahar.scheduler.http.schemas import Function, Schema

_MAX_REPEATED_BYTES = 16 * 2**20
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = {"$defs", "definitions"}
_TOP_LEVEL = {"type", "properties", "required", "additionalProperties"} | _DEFINITIONS
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_MAX_BRANCHES = 64
_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}
_ANY = frozenset(_TYPES.values())
# Templates show models earlier values as Python prints them.
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str] = _ANY
    is_json: bool = False
    """Whether a grammar has the model write it as JSON, so that even a string has quotes."""

    @classmethod
    def of(cls, schema: object, root: Schema, *, is_held: bool) -> Self:
        branches = _branches(schema, root)
        types = frozenset().union(*map(_types, branches))
        takes_any_text = types - {"null"} == {"string"} and all(
            branch.keys() <= _ANNOTATIONS | {"type"} for branch in branches
        )
        return cls(types, is_json=is_held and not takes_any_text)

    @property
    def is_text(self) -> bool:
        return self.types == {"string"} and not self.is_json

    def as_json(self, written: str) -> str:
        literal = _FROM_PYTHON.get(written.strip(), written.strip())
        with suppress(ValueError, ApiError):
            kind = _TYPES[type(read_json(literal))]
            if self.is_json or kind in self.types - {"string"}:
                return literal
        return json.dumps(written, ensure_ascii=False)


def parameters_of(root: Schema, *, is_held: bool) -> dict[str, Parameter]:
    properties = root.get("properties")
    return {
        name: Parameter.of(schema, root, is_held=is_held)
        for name, schema in (properties.items() if isinstance(properties, dict) else ())
    }


def own_schema(name: str, root: Schema) -> Schema:
    """One property's schema, with the definitions that it may refer to."""
    definitions = {key: root[key] for key in root.keys() & _DEFINITIONS}
    return definitions | {"allOf": [root["properties"][name]]}


def check_enforceable(functions: Iterable[Function]) -> None:
    """A grammar holds each parameter on its own, so it cannot follow rules that span them."""
    repeated_bytes = 0
    for function in functions:
        root = function.parameters
        if obstacle := _obstacle(root):
            reason = f"{function.name} cannot be enforced in this model's XML calls: {obstacle}"
            raise ApiError(reason, param="tools")
        definitions = json.dumps([root.get(key) for key in _DEFINITIONS])
        repeated_bytes += len(definitions) * len(root.get("properties", ()))
    if repeated_bytes > _MAX_REPEATED_BYTES:
        reason = "the tools' $defs, counted once for each property, are over the limit of 16 MiB"
        raise ApiError(reason, param="tools")


def _obstacle(root: Schema) -> str | None:
    properties, required = root.get("properties", {}), root.get("required", [])
    if unknown := sorted(root.keys() - _TOP_LEVEL - _ANNOTATIONS):
        return f"its parameters have {unknown[0][:60]!r} at their top level"
    if not isinstance(properties, dict) or any(">" in name for name in properties):
        return "`properties` must be an object whose names have no >"
    if not isinstance(required, list) or not set(map(str, required)) <= properties.keys():
        return "`required` must list only its properties"
    if _OTHER_REFERENCE.search(json.dumps(root)):
        return "each $ref must point into $defs"
    return None


def _branches(schema: object, root: Schema) -> list[Schema]:
    """What a value may be, through `anyOf` and references. An empty schema allows anything."""
    branches: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return branches
        branch = pending.pop()
        if not isinstance(branch, dict):
            break
        match {key: branch[key] for key in branch.keys() - _ANNOTATIONS}:
            case {"anyOf": list(options), **rest} if not rest:
                pending += options
            case {"$ref": str(pointer), **rest} if not rest:
                pending.append(_follow(pointer, root))
            case _:
                branches.append(branch)
    return [{}]


def _follow(pointer: str, root: Schema) -> object:
    start, *steps = pointer.split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        found = found.get(step) if isinstance(found, dict) else None
    return found


def _types(schema: Schema) -> frozenset[str]:
    match schema:
        case {"const": value}:
            return frozenset({_TYPES[type(value)]})
        case {"enum": list(values)}:
            return frozenset(_TYPES[type(value)] for value in values)
        case {"type": given}:
            names = map(str, given if isinstance(given, list) else [given])
            return frozenset("number" if name == "integer" else name for name in names)
    return _ANY
