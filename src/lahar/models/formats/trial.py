"""Tries a template on a call, since its tags alone may be those of another model's format."""

from lahar.models.chat import ChatTemplate
from lahar.models.formats.format import CallFormat
from lahar.models.formats.history import Message, as_object
from lahar.models.formats.offer import Function, Offer
from lahar.protocol.errors import ModelError

_NAME, _DESCRIPTION, _VALUE = "trial_function", "What the trial does", "trial value"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any text"}},
    "required": ["key"],
}
_FUNCTION = {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_CALL = {"name": _NAME, "arguments": {"key": _VALUE}}
_ID = "call12345"
_MESSAGES: list[Message] = [
    {"role": "user", "content": "Go"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": _ID, "content": "Done"},
]
# How far a call may reach on either side of its argument's value.
_CALL_REACH = 256


def contradicts(template: ChatTemplate, format: CallFormat) -> bool:
    """Whether the template hides the tools, or writes a call that the format cannot read."""
    try:
        tools = [{"type": "function", "function": _FUNCTION}]
        text = template.render(format.history(_MESSAGES), tools)
    except ModelError:
        return False
    if _DESCRIPTION not in text:
        return True
    if (at := text.rfind(_VALUE)) < 0:
        return False
    starts = range(at, max(-1, at - _CALL_REACH), -1)
    return not any(_is_the_call(text[start : at + _CALL_REACH], format) for start in starts)


def _is_the_call(text: str, format: CallFormat) -> bool:
    offer = Offer([Function(_NAME, _PARAMETERS, is_held=False)], only_one=True)
    if new_splitter := format.splitter(offer, None):
        _, text = new_splitter().push(text, is_last=True)
    _, pieces = format.parser(offer)().push(text, is_last=True)
    return as_object("".join(piece.arguments for piece in pieces)) == _CALL["arguments"]
