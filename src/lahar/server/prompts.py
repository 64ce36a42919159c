"""Turns a conversation into the text of a prompt, through the model's chat template."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lahar.models.chat import ChatTemplate
from lahar.models.formats import ChatFormat
from lahar.models.formats.history import Message, alternating, calls_in, without_system
from lahar.models.formats.json_text import read_json
from lahar.models.formats.prompted import Prompted
from lahar.models.formats.reasoning import Reasoning
from lahar.models.formats.results import in_call_order, with_calls_concluded, with_whole_turns
from lahar.protocol.errors import ModelError
from lahar.server.errors import ApiError
from lahar.server.schemas import Call, ChatMessage, ChatRequest, Tool

_CHARACTERS_SOUGHT = 64


class Rendered(NamedTuple):
    text: str
    reasoning: Reasoning | None
    is_begun: bool = False
    """Whether it ends within the answer."""


def render_prompt(
    request: ChatRequest,
    template: ChatTemplate,
    format: ChatFormat,
    tools: list[Tool],
    thinks_by_default: bool | None,
) -> Rendered:
    messages, begun = _with_answer_apart(request)
    described = [format.described(t.model_dump(exclude={"function": {"strict"}})) for t in tools]
    options = _options(request, format, thinks_by_default)
    # The template may end the turn, or trim it, so the text is cut at a mark.
    mark = secrets.token_hex(8)
    if begun:
        messages.append(begun | {"content": begun["content"] + mark, "is_continued": True})
    messages = format.history(in_call_order(messages))
    if isinstance(format, Prompted) and described:
        messages, described = format.introduced(messages, described), []
    options["add_generation_prompt"] = request.add_generation_prompt and not begun
    text = _first_accepted(template, messages, described, options)
    if begun:
        if mark not in text:
            raise ApiError("the chat template leaves out the last message", param="messages")
        tags = format.reasoning_after("")
        return Rendered(text.partition(mark)[0], tags and tags.within(begun["content"]), True)
    reasoning, last = format.reasoning_after(text), request.messages[-1]
    is_mid_thought = request.continue_final_message and not last.tool_calls
    if reasoning and is_mid_thought and last.reasoning_content:
        text += ("" if reasoning.is_open else f"{reasoning.opener}\n") + last.reasoning_content
        return Rendered(text, replace(reasoning, is_open=True))
    if reasoning and reasoning.is_open and options.get("enable_thinking") is False:
        return Rendered(f"{text}\n{reasoning.closer}\n\n", None)
    return Rendered(text, reasoning)


def _with_answer_apart(request: ChatRequest) -> tuple[list[Message], Message | None]:
    """The conversation, and the message that the model is to continue, if any."""
    messages = [*map(_for_template, request.messages)]
    if not request.continue_final_message:
        return messages, None
    if messages[-1]["role"] != "assistant":
        raise ApiError(
            "continue_final_message needs the last message to be the assistant's",
            param="continue_final_message",
        )
    if calls_in(messages[-1]) or not (messages[-1]["content"] or messages[:-1]):
        return messages, None
    return messages[:-1], messages[-1] if messages[-1]["content"] else None


def _options(request: ChatRequest, format: ChatFormat, by_default: bool | None) -> dict[str, Any]:
    """The template's variables. Templates know the switch for reasoning by two names."""
    given = request.chat_template_kwargs.model_dump(exclude_none=True)
    effort = given.pop("reasoning_effort", request.reasoning_effort)
    answers = (given.get("enable_thinking"), request.enable_thinking, effort and effort != "none")
    thinks = next((each for each in answers if isinstance(each, bool)), by_default)
    if effort == "none" or (thinks is False and not effort):
        effort = format.least_effort
    chosen = {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": effort}
    return {name: value for name, value in chosen.items() if value is not None} | given


def _first_accepted(
    template: ChatTemplate, messages: list[Message], tools: list[Message], options: dict[str, Any]
) -> str:
    """If no form of the conversation will do, the error is that of the client's own."""
    tried: list[tuple[list[Message], dict[str, Any]]] = []
    errors, partial_texts = [], []
    for attempt in _plainer(messages, options):
        if attempt not in tried:
            tried.append(attempt)
            try:
                text = template.render(attempt[0], tools or None, **attempt[1])
            except ModelError as error:
                errors.append(str(error))
                continue
            # Some templates skip every system message but the first, and say nothing.
            later = (m["content"].strip() for m in attempt[0][1:] if m["role"] == "system")
            if all(content[:_CHARACTERS_SOUGHT] in text for content in later):
                return text
            partial_texts.append(text)
    if partial_texts:
        return partial_texts[0]
    raise ApiError(errors[0], param="messages")


def _plainer(
    messages: list[Message], options: dict[str, Any]
) -> Iterator[tuple[list[Message], dict[str, Any]]]:
    """Templates refuse much that agents send, such as a second system message or a new effort."""
    without_effort = {name: value for name, value in options.items() if name != "reasoning_effort"}
    for variables in (options, without_effort):
        yield messages, variables
        yield (merged := alternating(messages)), variables
        yield (whole := with_whole_turns(merged)), variables
        yield (concluded := with_calls_concluded(whole)), variables
        yield without_system(concluded), variables


def _for_template(message: ChatMessage) -> Message:
    """Templates test whether a key is there, and take arguments as an object."""
    fields = message.model_dump(exclude={"tool_calls"}, exclude_none=True)
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _parsed(call.function)}
            for call in message.tool_calls
        ]
    return fields


def _parsed(call: Call) -> dict[str, Any]:
    arguments = call.arguments
    if isinstance(arguments, str):
        # A call that was cut short comes back as it was given.
        with suppress(ValueError):
            arguments = read_json(arguments or "{}")
    return {"name": call.name, "arguments": arguments}
