"""Changes to earlier messages, so that a template takes back whatever its model wrote."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from pydantic_core import from_json

Message: TypeAlias = dict[str, Any]


def with_arguments(message: Message, change: Callable[[object], object]) -> Message:
    def changed(function: Message) -> Message:
        return function | {"arguments": change(function["arguments"])}

    calls = [each | {"function": changed(each["function"])} for each in calls_in(message)]
    return message | {"tool_calls": calls} if calls else message


def as_object(arguments: object) -> object:
    """Of a call that was cut short, the arguments that it has so far."""
    if isinstance(arguments, str):
        with suppress(ValueError, TypeError):
            arguments = from_json(arguments, allow_partial="trailing-strings")
    return arguments if isinstance(arguments, dict) else {}


def preface_as_reasoning(message: Message) -> Message:
    """For a template that has no place for text before a call."""
    if not (calls_in(message) and message["content"]):
        return message
    texts = filter(None, [message.get("reasoning_content"), message["content"]])
    return message | {"content": "", "reasoning_content": "\n\n".join(texts)}


def calls_in(message: Message) -> list[Message]:
    return list(message.get("tool_calls", ()))
