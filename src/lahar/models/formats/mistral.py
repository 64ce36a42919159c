"""Mistral: `[TOOL_CALLS]`, then a list of calls, or in later models `NAME[ARGS]{…}`."""

import hashlib

from lahar.models.formats.history import Message, calls_in
from lahar.models.formats.json_calls import JsonFormat
from lahar.models.formats.lark import Lark
from lahar.models.formats.offer import Function

_ID_LENGTH = 9


class _Mistral(JsonFormat):
    tags = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    opener = "[TOOL_CALLS]"

    def history(self, messages: list[Message]) -> list[Message]:
        return [*map(_with_short_ids, messages)]


class Mistral(_Mistral):
    signs = ("[TOOL_CALLS]",)
    start = "["
    separator = ", "
    end = "]"
    before = r"[\[,]?"
    after = r"\]"


class MistralNamed(_Mistral):
    signs = ("[TOOL_CALLS]", "[ARGS]")
    call = "NAME[ARGS]ARGUMENTS"
    separator = "[TOOL_CALLS]"
    before = r"(?P<name>[\w.:/-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]"

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._shows_ids = "[CALL_ID]" in template

    def _call(self, lark: Lark, function: Function) -> str:
        if not self._shows_ids:
            return super()._call(lark, function)
        name, id_tag, arguments_tag = map(lark.literal, [function.name, "[CALL_ID]", "[ARGS]"])
        id = f"({id_tag} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/)?"
        return f"{name} {id} {arguments_tag} {self._arguments(lark, function)}"


def _with_short_ids(message: Message) -> Message:
    """The templates insist on ids of nine letters and digits."""
    if "tool_call_id" in message:
        message = message | {"tool_call_id": _short(message["tool_call_id"])}
    calls = [call | {"id": _short(call["id"])} for call in calls_in(message)]
    return message | {"tool_calls": calls} if calls else message


def _short(id: str) -> str:
    if len(id) == _ID_LENGTH and id.isalnum():
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]
