"""Finds the keywords of a JSON schema that no grammar can enforce, and leaves them out."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from lahar.models.formats import ChatFormat
from lahar.models.formats.offer import Function, Offer, Schema
from lahar.protocol.errors import ModelError

_HOLD_ONE = {"items", "additionalItems", "additionalProperties"}
_HOLD_A_LIST = {"items", "prefixItems", "anyOf", "allOf", "oneOf"}
_HOLD_A_MAP = {"properties", "patternProperties", "$defs", "definitions"}
# A schema that fails on one of these is wrong, or too large, and not merely hard to enforce.
_ESSENTIAL = {"type", "required", "$ref", "enum", "const"} | _HOLD_ONE | _HOLD_A_LIST | _HOLD_A_MAP


def enforceable(offer: Offer, format: ChatFormat) -> Offer:
    """Raises `ModelError` with the keyword if a strict schema would lose one."""

    def held(function: Function) -> Function:
        if not function.is_held:
            return function
        schema = _relaxed(function.parameters, function.is_strict, function.name)
        function, complaint = function._replace(parameters=schema), _complaint(json.dumps(schema))
        if complaint and function.is_strict:
            reason = complaint.rpartition("JSON schema: ")[2][:300]
            raise ModelError(f"the parameters of {function.name} cannot be enforced: {reason}")
        is_held = function.is_strict or (not complaint and format.can_hold(function))
        return function._replace(is_held=is_held)

    schema = offer.schema and _relaxed(offer.schema, offer.is_strict, "the schema")
    return replace(offer, schema=schema, functions=[*map(held, offer.functions)])


def _relaxed(schema: Schema, is_strict: bool, owner: str) -> Schema:
    dropped: list[str] = []
    relaxed: Schema = _walk(schema, dropped, keeps_one_of=True)
    if "oneOf" in _complaint(json.dumps(relaxed)):
        relaxed = _walk(relaxed, dropped, keeps_one_of=False)
    if dropped and is_strict:
        raise ModelError(
            f"{owner} is strict, but its keyword {dropped[0][:60]!r} cannot be enforced as it "
            "stands; remove it, or set strict to false to enforce the rest"
        )
    return relaxed


def _walk(schema: Any, dropped: list[str], *, keeps_one_of: bool) -> Any:
    def inner(part: object) -> Any:
        return _walk(part, dropped, keeps_one_of=keeps_one_of)

    if not isinstance(schema, dict):
        return schema
    kept: Schema = {}
    for key, value in schema.items():
        if not _can_enforce(key, schema):
            dropped.append(key)
        elif key in _HOLD_A_LIST and isinstance(value, list):
            kept[key] = [*map(inner, value)]
        elif key in _HOLD_A_MAP and isinstance(value, dict):
            kept[key] = {name: inner(each) for name, each in value.items()}
        else:
            kept[key] = inner(value) if key in _HOLD_ONE else value
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)
    if "oneOf" in kept and not keeps_one_of:
        dropped.append("oneOf")
        options = kept.pop("oneOf")
        kept.setdefault("anyOf", options)
    return kept


def _can_enforce(key: str, schema: Schema) -> bool:
    """Asks llguidance about that keyword alone, on a value of the same type."""
    value = schema[key]
    if key == "patternProperties" and isinstance(value, dict):
        value = dict.fromkeys(value, True)
    elif key in _ESSENTIAL:
        return True
    alone: Schema = {name: schema[name] for name in ("type", "required") if name in schema}
    if key.endswith("Properties") and isinstance(properties := schema.get("properties"), dict):
        alone["properties"] = dict.fromkeys(properties, True)
    is_sound = not _complaint(json.dumps(alone))
    return not (is_sound and _complaint(json.dumps(alone | {key: value})))


@lru_cache(maxsize=256)
def _complaint(schema: str) -> str:
    return LLMatcher.validate_grammar(f"start: %json {schema}").split("\n")[0]
