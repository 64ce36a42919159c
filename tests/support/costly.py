"""Requests that are legal, and as costly as can be."""

import json

from support.servers import HELLO


def chat(**fields):
    return json.dumps({"messages": HELLO, "max_tokens": 4} | fields, separators=(",", ":"))


def held_to(schema, strict=True):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": schema, "strict": strict},
        }
    }


def calling(schema):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return {"tools": [tool], "tool_choice": "required"}


def chain(length, link):
    """An object whose one property is a chain of definitions, each made of the next."""
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/d0"}},
        "$defs": links | {f"d{length}": {"type": "integer"}},
    }


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


def matching(pattern):
    text = {"type": "string", "pattern": pattern}
    return {"type": "object", "properties": {"a": text}, "required": ["a"]}


SCHEMAS = {
    "arrays": chain(1500, lambda next: {"type": "array", "items": next}),
    "objects": chain(5000, lambda next: {"type": "object", "properties": {"a": next}}),
    "unions": chain(3000, lambda next: {"anyOf": [next, {"type": "null"}]}),
    "intersections": chain(60, lambda next: {"allOf": [next, next], "minimum": 1}),
    "optional": optional(10_000),
    "pattern": matching("^(a{1000}){1000}$"),
    "groups": matching("(" * 20_000 + "a" + ")" * 20_000),
}


def bodies():
    """By name."""
    return {
        "keys": chat(chat_template_kwargs=dict.fromkeys(map(str, range(600_000)), 0)),
        "lists": chat(unknown=[[]] * 2_700_000),
        "messages": chat(messages=[{"role": "user", "content": ""}] * 250_000),
        "text": chat(messages=[{"role": "user", "content": "a b " * 2_000_000}]),
        "digits": chat()[:-1] + ',"unknown":[' + ",".join(["9" * 4000] * 2000) + "]}",
    }
