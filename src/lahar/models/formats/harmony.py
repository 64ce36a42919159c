"""gpt-oss's Harmony. A turn is a series of messages, each with a header that names its channel."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from lahar.models.formats.calls import CallParser
from lahar.models.formats.history import Message, preface_as_reasoning
from lahar.models.formats.json_calls import JsonFormat
from lahar.models.formats.lark import Lark, either
from lahar.models.formats.offer import Function, Offer
from lahar.models.formats.reasoning import Reasoning, Splitter
from lahar.models.formats.results import one_call_each
from lahar.models.formats.scanner import Reader, Scanner

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_BOUNDS = (_END, _START, _CHANNEL)
_HEADER_STARTS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, " to=")
_HEADER_WORDS = r"[\w =.:/-]{0,192}"
_RECIPIENT = re.compile(r"\bto=([\w.:/-]+)")


class HarmonySplitter(Scanner):
    """Analysis is reasoning. A call goes into the answer, as `Harmony.opener` and `before` say."""

    is_unclosed = False

    def __init__(self, names: Collection[str], is_json: bool) -> None:
        super().__init__()
        self._names = names
        self._is_json = is_json
        self._parts = {"reasoning": "", "answer": ""}
        self._written: set[str] = set()
        self._lead = ""
        """What goes before a message's text, if it has any."""

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        self._feed(text, is_last)
        parts, self._parts = self._parts, dict.fromkeys(self._parts, "")
        return parts["reasoning"], parts["answer"]

    def _read(self) -> Reader[None]:
        while True:
            header = yield from self._header()
            recipient = _RECIPIENT.search(header)
            name = recipient[1].removeprefix("functions.") if recipient else ""
            part = "reasoning" if f"{_CHANNEL}analysis" in header else "answer"
            # A tag in a string of JSON is only text.
            if name in self._names and (yield from self._tag_is_next("{")):
                self._parts["answer"] += f'{Harmony.opener}"{name}"'
                yield from self._before((), partial(self._write, "answer"))
            if self._is_json and part == "answer":
                if f"{_CHANNEL}final" in header:
                    yield from self._before((), partial(self._write, part))
                part = "reasoning"
            yield from self._body(part, f"{recipient[0]} " if recipient else "")

    def _header(self) -> Reader[str]:
        header = ""
        while (tag := (yield from self._skip(*_HEADER_STARTS))) not in ("", _MESSAGE):
            header += tag + (yield from self._run(_HEADER_WORDS))
        return header

    def _body(self, part: str, lead: str) -> Reader[None]:
        self._lead = ("\n\n" if part in self._written else "") + lead
        yield from self._before(_BOUNDS, partial(self._write, part))
        self._lead = ""
        yield from self._skip(_END)

    def _write(self, part: str, text: str) -> None:
        if text:
            self._parts[part] += self._lead + text
            self._written.add(part)
            self._lead = ""


class Harmony(JsonFormat):
    signs = (_START, _CHANNEL, _MESSAGE)
    tags = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    least_effort = "low"
    # The splitter's mark of a call. With its quotes, it can stand neither in text nor in JSON.
    opener = _CHANNEL
    before = r'"(?P<name>[^"]+)"'

    def history(self, messages: list[Message]) -> list[Message]:
        return [_with_thinking(message) for message in one_call_each(messages)]

    def described(self, tool: Message) -> Message:
        match tool["function"]:
            case {"parameters": {"properties": dict(properties)} as schema}:
                shown = {name: _with_default_as_text(each) for name, each in properties.items()}
                parameters = {**schema, "properties": shown}
                return tool | {"function": tool["function"] | {"parameters": parameters}}
        return tool

    def reasoning_after(self, prompt: str) -> None:
        """It has no pair of tags."""

    def shown(self, offer: Offer, reasoning: Reasoning | None) -> tuple[str, ...]:
        return self.tags

    def splitter(self, offer: Offer, reasoning: Reasoning | None) -> Callable[[], Splitter]:
        return partial(HarmonySplitter, offer.names, offer.holds_text)

    def parser(self, offer: Offer) -> Callable[[], CallParser]:
        return super().parser(replace(offer, only_one=True))

    def grammar(self, lark: Lark, offer: Offer, reasoning: Reasoning | None) -> str:
        def passing(channel: str) -> str:
            header, onward = f"{_CHANNEL}{channel}{_MESSAGE}", f"{_START}assistant"
            body = lark.through(_END, _START, _CHANNEL)
            return f"({lark.literal(header)} {body} {lark.literal(onward)})?"

        lark.rules["json_body"] = (
            f'(" " {lark.literal(_CONSTRAIN)}? "json")? {lark.literal(_MESSAGE)}'
        )
        endings = []
        if offer.functions:
            calls = either(self._call(lark, function) for function in offer.functions)
            endings.append(f"{passing('commentary')} {calls}")
        if not offer.is_required:
            final = lark.literal(f"{_CHANNEL}final")
            if not offer.holds_text:
                endings.append(f"{final} {lark.literal(_MESSAGE)} {lark.text(*_BOUNDS)}?")
            else:
                endings.append(f"{final} json_body {lark.held_text(offer)}")
        return f"{passing('analysis')} {either(endings)}"

    def _call(self, lark: Lark, function: Function) -> str:
        to = lark.literal(f" to=functions.{function.name}")
        channel = lark.literal(f"{_CHANNEL}commentary")
        return f"({to} {channel} | {channel} {to}) json_body {self._arguments(lark, function)}"


def _with_thinking(message: Message) -> Message:
    """The template refuses a message that spells a header, or has both thinking and a preface."""
    if message["role"] != "assistant":
        return message
    message = preface_as_reasoning(message)
    texts = {"content": message["content"]}
    if thinking := message.get("reasoning_content"):
        texts["thinking"] = thinking
    return message | {key: text.replace(_CHANNEL, " ") for key, text in texts.items()}


def _with_default_as_text(schema: object) -> object:
    """Beside a list of choices, the template takes only a string as the default."""
    if not isinstance(schema, dict) or isinstance(default := schema.get("default", ""), str):
        return schema
    is_choice = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": json.dumps(default, ensure_ascii=False)} if is_choice else schema
