"""What other servers and their clients call a field, put into the words of `schemas`.

A value of an unknown shape stays where it is, and is ignored like any unknown field.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from lahar.models.formats.json_text import read_json
from lahar.server.errors import ApiError, unsupported
from lahar.server.schemas import MAX_BIASES

# By their keys in vLLM's `structured_outputs`, which its older versions begin with `guided_`.
_STRUCTURES = {"json": "json_schema", "grammar": "grammar", "regex": "regex", "choice": "choice"}
_MOST_BIAS = 100
_ID = re.compile(r"-?[0-9]{1,18}")
_SWITCHES = {"true": True, "on": True, "false": False, "off": False}


def in_our_words(fields: dict[str, Any]) -> dict[str, Any]:
    """A field that has our own name comes before its other names."""
    ours = {name: value for name, value in fields.items() if value is not None}
    ours = dict([*_thinking(fields), *_structures(fields)]) | ours
    if isinstance(listed := fields.get("logit_bias"), list):
        ours |= _biases(listed)
    elif isinstance(listed, dict):
        ours |= _biases([[int(k) if _ID.fullmatch(k) else k, v] for k, v in listed.items()])
    if isinstance(temperature := fields.get("temperature"), int | float) and temperature < 0:
        ours["temperature"] = 0
    if isinstance(messages := fields.get("messages"), list):
        ours["messages"] = [*map(_message, messages)]
    return ours


def _thinking(fields: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name in ("thinking_budget_tokens", "thinking_budget", "reasoning_budget"):
        if fields.get(name) == 0:
            yield "enable_thinking", False
    for name in ("reasoning", "thinking", "think"):
        match fields.get(name):
            case bool(is_on) | {"enabled": bool(is_on)}:
                yield "enable_thinking", is_on
            case {"type": str(kind)}:
                yield "enable_thinking", kind != "disabled"
        match fields.get(name):
            case str(word) if word.lower() in _SWITCHES:
                yield "enable_thinking", _SWITCHES[word.lower()]
            case {"effort": str(effort)} | str(effort):
                yield "reasoning_effort", effort
    match fields.get("chat_template_kwargs"):
        case {"thinking": bool(is_on)}:
            yield "enable_thinking", is_on


def _structures(fields: dict[str, Any]) -> Iterator[tuple[str, object]]:
    nested = fields.get("structured_outputs") or {}
    if not isinstance(nested, dict):
        raise ApiError("structured_outputs: expected an object", param="structured_outputs")
    if nested.get("structural_tag"):
        raise unsupported("structured_outputs", what="structural_tag")
    if nested.get("json_object"):
        yield "json_schema", {"type": "object"}
    for theirs, ours in _STRUCTURES.items():
        if (value := nested.get(theirs) or fields.get(f"guided_{theirs}")) not in (None, ""):
            yield ours, _parsed(value) if theirs == "json" else value


def _parsed(schema: object) -> object:
    try:
        return read_json(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise ApiError(f"the schema is not valid JSON: {error}", param="json_schema") from None


def _biases(listed: Sequence[object]) -> dict[str, dict[Any, float]]:
    """Pairs of an id or a text, and a number or false, as llama.cpp takes them."""
    found: dict[str, dict[Any, float]] = {"logit_bias": {}, "text_bias": {}}
    if len(listed) > MAX_BIASES:
        message = f"logit_bias: its {len(listed):,} entries are over the limit of {MAX_BIASES:,}"
        raise ApiError(message, param="logit_bias")
    for entry in listed:
        match entry:
            case [int() | str() as token, int() | float() as bias] if bias is not True:
                bias = -_MOST_BIAS if bias is False else max(-_MOST_BIAS, min(bias, _MOST_BIAS))
                found["text_bias" if isinstance(token, str) else "logit_bias"][token] = bias
            case _:
                raise ApiError(
                    "logit_bias holds pairs of a token and a number, such as [15043, 1.5]",
                    param="logit_bias",
                )
    return found


def _message(message: object) -> object:
    if not (isinstance(message, dict) and message.get("role") == "assistant"):
        return message
    thoughts = [message.get(name) for name in ("reasoning_content", "reasoning", "thinking")]
    if isinstance(parts := message.get("content"), list):
        thoughts.append("\n".join(filter(None, map(_thought_in, parts))))
        message = message | {"content": [part for part in parts if _thought_in(part) is None]}
    thought = next((each for each in thoughts if each and isinstance(each, str)), None)
    return message | {"reasoning_content": thought} if thought else message


def _thought_in(part: object) -> str | None:
    match part:
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            return text
        case {"type": "redacted_thinking"}:
            return ""
    return None
