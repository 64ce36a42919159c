"""Changes to earlier messages, so that a template takes back whatever its model wrote."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from pydantic_core import from_json, to_json

Message: TypeAlias = dict[str, Any]

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
# Models leave line ends unescaped, and write a regular expression's backslashes once.
_FLAW = re.compile(r'(?P<sound>\\["\\/bfnrtu])|[\\\x00-\x1f]')
_MOST_TRIES = 16


def with_arguments(message: Message, change: Callable[[object], object]) -> Message:
    def changed(function: Message) -> Message:
        return function | {"arguments": change(function["arguments"])}

    calls = [each | {"function": changed(each["function"])} for each in calls_in(message)]
    return message | {"tool_calls": calls} if calls else message


def as_object(arguments: object) -> object:
    """Of a call that was cut short or botched, the arguments that can still be read."""
    if isinstance(arguments, str):
        text = _STRING.sub(lambda found: _FLAW.sub(_escaped, found[0]), arguments)
        ends = [len(text), *(comma.start() for comma in re.finditer(",", text))]
        for end in sorted(ends, reverse=True)[:_MOST_TRIES]:
            with suppress(ValueError, TypeError):
                read = from_json(text[:end], allow_partial="trailing-strings")
                return (
                    from_json(to_json(read, inf_nan_mode="null")) if isinstance(read, dict) else {}
                )
    return arguments if isinstance(arguments, dict) else {}


def _escaped(flaw: re.Match[str]) -> str:
    return flaw[0] if flaw["sound"] else json.dumps(flaw[0])[1:-1]


def preface_as_reasoning(message: Message) -> Message:
    """For a template that has no place for text before a call."""
    if not (calls_in(message) and message["content"]):
        return message
    texts = filter(None, [message.get("reasoning_content"), message["content"]])
    return message | {"content": "", "reasoning_content": "\n\n".join(texts)}


def calls_in(message: Message) -> list[Message]:
    return list(message.get("tool_calls", ()))


def alternating(messages: list[Message]) -> list[Message]:
    """With one system message at most, which is first, and no two turns of one speaker in a row."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "system" and any(turn[0]["role"] != "system" for turn in turns[:2]):
            message = message | {"role": "user"}
        last = turns[-1][-1] if turns else None
        if last and last["role"] == message["role"] != "tool" and not calls_in(last):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [
        turn[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in turn)))}
        for turn in turns
    ]


def without_system(messages: list[Message]) -> list[Message]:
    return alternating([m | {"role": "user"} if m["role"] == "system" else m for m in messages])
