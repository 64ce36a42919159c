"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import starmap

from lahar.models.formats.history import as_object
from lahar.server.apis.blocks import Block, BlockReply
from lahar.server.apis.origins import Translated, chat_request
from lahar.server.apis.reply import dump, named_event
from lahar.server.apis.tokens import count_tokens
from lahar.server.bodies import refuse_unsupported
from lahar.server.choices import Choice
from lahar.server.errors import ApiError, unsupported
from lahar.server.intake import Json, Supplied
from lahar.server.launch import ModelCard
from lahar.server.prepared import Prepared
from lahar.server.preparing import Preparer
from lahar.server.reading import Delta
from lahar.server.request_timings import timings_of
from lahar.server.schemas import ChatRequest

_UNSUPPORTED = {"container": (), "mcp_servers": ([],), "n": (1,), "logprobs": (False,)}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code begins its system prompt with this, and a value that would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"


def prepare_message(fields: Json, preparer: Preparer, supplied: Supplied) -> Prepared:
    return preparer.chat(_request(fields), supplied.context)


def count_message(fields: Json, preparer: Preparer, _: Supplied) -> str:
    return dump({"input_tokens": count_tokens(preparer, _request(fields))})


def _request(fields: Json) -> ChatRequest:
    refuse_unsupported(fields, _UNSUPPORTED)
    if not (isinstance(turns := fields.get("messages"), list) and turns):
        raise ApiError("messages: expected a list of one message or more", param="messages")
    messages = _system(fields.get("system"))
    messages += [m for at, turn in enumerate(turns) for m in _messages(f"messages.{at}", turn)]
    tools = fields.get("tools") or []
    ours = {
        "messages": messages,
        "continue_final_message": messages[-1]["role"] == "assistant",
        "tools": [*starmap(_tool, enumerate(tools))] if isinstance(tools, list) else tools,
        **_tool_choice(fields.get("tool_choice")),
    }
    output = fields.get("output_config")
    output = output if isinstance(output, dict) else {}
    if format := output.get("format") or fields.get("output_format"):
        ours["response_format"] = format
    if effort := output.get("effort"):
        ours["reasoning_effort"] = effort
    return chat_request(fields | ours)


def _system(system: object) -> list[Json]:
    def is_wanted(block: object) -> bool:
        return not (isinstance(block, dict) and str(block.get("text")).startswith(_BILLING))

    content = [*filter(is_wanted, system)] if isinstance(system, list) else system
    message = Translated("system", {"role": "system", "content": content}, content="")
    return [message] if content else []


def _messages(origin: str, turn: object) -> Iterator[Json]:
    """Each result of a call is a message of its own."""
    if not (isinstance(turn, dict) and "role" in turn):
        raise ApiError(f"{origin}: a message needs a role and content", param="messages")
    if not isinstance(blocks := turn.get("content"), list):
        yield Translated(origin, turn)
        return
    parts, calls = [], []
    for at, block in enumerate(blocks):
        own = f"{origin}.content.{at}"
        match block:
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                called = Translated(own, function, arguments="input")
                calls.append(Translated(own, {"id": block.get("id"), "function": called}))
            case {"type": "tool_result"}:
                id, content = block.get("tool_use_id"), block.get("content")
                given = content if isinstance(content, list) else [content or ""]
                texts = ["Error:"] * bool(block.get("is_error")) + [*map(_as_text, given)]
                result = {"role": "tool", "tool_call_id": id, "content": texts}
                yield Translated(own, result, tool_call_id="tool_use_id")
            case _:
                parts.append(_as_text(block))
    if parts or calls or not blocks:
        yield Translated(origin, {"role": turn["role"], "content": parts, "tool_calls": calls})


def _as_text(block: object) -> object:
    match block:
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return text
        case {"type": "tool_reference", "tool_name": name}:
            return name
    return block


def _tool(at: int, tool: object) -> object:
    if not isinstance(tool, dict):
        return tool
    if (kind := tool.get("type")) not in (None, "custom"):
        raise unsupported("tools", "offer only your own", what=f"the tool type {str(kind)[:60]}")
    function = {name: tool.get(name) for name in ("name", "description", "strict")}
    function["parameters"] = tool.get("input_schema")
    return {"function": Translated(f"tools.{at}", function, parameters="input_schema")}


def _tool_choice(choice: object) -> Json:
    match choice:
        case None:
            return {}
        case {"type": "tool", "name": str(name), **rest}:
            ours: object = {"function": {"name": name}}
        case {"type": str(kind), **rest} if kind in _TOOL_CHOICES:
            ours = _TOOL_CHOICES[kind]
        case _:
            message = "tool_choice: its type is auto, any, none, or tool with a name"
            raise ApiError(message, param="tool_choice")
    return {"tool_choice": ours, "parallel_tool_calls": not rest.get("disable_parallel_tool_use")}


class MessageReply(BlockReply):
    """A call's input is sent once it is whole, since clients fail on JSON that a model botched."""

    def __init__(self, model: ModelCard, request: Prepared) -> None:
        super().__init__(request.stream)
        self._id = secrets.token_hex(12)
        self._model = model.name
        self._has_started = False

    def events(self, choice: Choice, deltas: Sequence[Delta]) -> str:
        """The message starts with its first token, when its cached tokens are known."""
        start = ""
        if not self._has_started:
            self._has_started = True
            start = named_event("message_start", {"message": self._message(choice)})
        return start + super().events(choice, deltas)

    def last_events(self, choices: Sequence[Choice]) -> str:
        delta = {"delta": self._stop(choices[0]), "usage": _usage(choices[0])}
        delta["timings"] = timings_of(choices)
        return named_event("message_delta", delta) + named_event("message_stop", {})

    def error_event(self, error: ApiError) -> str:
        return f"event: error\ndata: {error.to_anthropic_json()}\n\n"

    def whole(self, choices: Sequence[Choice]) -> Iterator[str]:
        content = [self._content(block, block.text) for block in self._blocks]
        ending = {"content": content, "timings": timings_of(choices)}
        yield dump(self._message(choices[0]) | self._stop(choices[0]) | ending)

    def _began(self, block: Block) -> str:
        fields = {"index": block.index, "content_block": self._content(block, "")}
        return named_event("content_block_start", fields)

    def _grew(self, block: Block, text: str) -> str:
        key = {"reasoning": "thinking", "text": "text"}.get(block.kind)
        return _delta_event(block, f"{key}_delta", {key: text}) if key else ""

    def _ended(self, block: Block) -> str:
        last = ""
        if block.kind == "call":
            input = {"partial_json": dump(as_object(block.text))}
            last = _delta_event(block, "input_json_delta", input)
        elif block.kind == "reasoning":
            last = _delta_event(block, "signature_delta", {"signature": self._id})
        return last + named_event("content_block_stop", {"index": block.index})

    def _content(self, block: Block, text: str) -> Json:
        """Some clients drop thinking that has no signature. Ours is never checked."""
        if block.kind == "call":
            id = f"toolu_{self._id}{block.index}"
            return {"type": "tool_use", "id": id, "name": block.name, "input": as_object(text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": self._id if text else ""}
        return {"type": "text", "text": text}

    def _message(self, choice: Choice) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return head | {"model": self._model, "usage": _usage(choice)} | unfinished

    def _stop(self, choice: Choice) -> Json:
        sequence = choice.answer.stop_sequence if self._finish_reason == "stop" else None
        reason = "stop_sequence" if sequence else _STOP_REASONS[self._finish_reason or "stop"]
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta_event(block: Block, kind: str, fields: Json) -> str:
    delta = {"index": block.index, "delta": {"type": kind, **fields}}
    return named_event("content_block_delta", delta)


def _usage(choice: Choice) -> Json:
    return {
        "input_tokens": choice.prompt_tokens - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": choice.tokens,
    }
