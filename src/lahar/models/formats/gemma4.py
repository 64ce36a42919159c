"""Gemma 4: `<|channel>thought … <channel|>`, and `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`."""

import json
from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise, starmap

from lahar.models.formats.calls import CallParser
from lahar.models.formats.gemma4_values import QUOTE, ValueGrammar
from lahar.models.formats.history import Message, calls_in, preface_as_reasoning
from lahar.models.formats.lark import Lark
from lahar.models.formats.offer import Function, Offer
from lahar.models.formats.parameters import UNTYPED
from lahar.models.formats.reasoning import Reasoning
from lahar.models.formats.results import by_call, rounds
from lahar.models.formats.scanner import Reader, Take
from lahar.models.formats.tagged_calls import TaggedCallParser, TaggedFormat

_OPEN, _CLOSE = "<|tool_call>", "<tool_call|>"
_THOUGHT = Reasoning("<|channel>", "<channel|>", label="thought")
_BRACKETS = {"{": "}", "[": "]"}
_ENDS = (*_BRACKETS.values(), _CLOSE)


class Gemma4Parser(TaggedCallParser):
    """It reads JSON's own strings too, which a grammar asks for where they have rules."""

    closer = _CLOSE

    def __init__(self, names: Collection[str], *, only_one: bool, may_be_json: bool) -> None:
        super().__init__(only_one=only_one, may_be_json=may_be_json)
        self._names = names

    def _find_call(self) -> Reader[None]:
        if (name := (yield from self._name_after(_OPEN))) is None:
            return
        name = name.removeprefix("call:")
        if name in self._names and (yield from self._skip("{")):
            yield from self._call(name, self._members(), _CLOSE)
        else:
            self._release()

    def _members(self) -> Reader[None]:
        """The call's closing tag closes all that is open."""
        closers: list[str] = []
        comma = ""
        while True:
            yield from self._run(r"[\s,]*")
            if (yield from self._peek(*_ENDS)):
                yield from self._skip(*_BRACKETS.values())
                if not closers:
                    return
                self._add(closers.pop())
            else:
                yield from self._lead_in(comma, has_key=closers[-1:] != ["]"])
                if opener := (yield from self._skip(*_BRACKETS)):
                    self._add(opener)
                    closers.append(_BRACKETS[opener])
                    comma = ""
                    continue
                yield from self._scalar()
            comma = ", "

    def _lead_in(self, comma: str, has_key: bool) -> Reader[None]:
        self._add(comma)
        if has_key:
            pieces: list[str] = []
            is_quoted = yield from self._string(pieces.append)
            bare = yield from self._text_before(":", "}", _CLOSE)
            self._add_key("".join(pieces) if is_quoted else bare.strip())
            yield from self._skip(":")
            yield from self._run(r"\s*")

    def _scalar(self) -> Reader[None]:
        if (yield from self._peek(QUOTE, '"')):
            self._add('"')
            yield from self._string(self._add_to_string)
            self._add('"')
        else:
            self._add(UNTYPED.as_json((yield from self._text_before(",", *_ENDS)).strip()))

    def _string(self, take: Take) -> Reader[bool]:
        """Reads one, if one is next."""
        quote = yield from self._skip(QUOTE, '"')
        self.unwritten = quote + _CLOSE
        if quote == QUOTE:
            yield from self._through((QUOTE,), take)
        elif quote:
            pieces = [quote]
            yield from self._rest_of_json_string(pieces.append)
            text = "".join(pieces)
            try:
                take(json.loads(text, strict=False))
            except ValueError:
                take(text[1:-1])
        self.unwritten = _CLOSE
        return bool(quote)


class Gemma4(TaggedFormat):
    signs = (_OPEN, QUOTE)
    tags = (_OPEN, _CLOSE, QUOTE)
    opener = _OPEN
    call = "call:NAMEARGUMENTS"
    end = _CLOSE
    separator = _CLOSE + _OPEN

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._takes_responses = "tool_responses" in template
        # Gemma 4's first template knows no `tool` role, and begins a turn for each message.
        self._joins_turns = "tool_call_id" in template

    def history(self, messages: list[Message]) -> list[Message]:
        """The template would put a preface after the call's result, and end the turn there."""
        messages = super().history([*map(preface_as_reasoning, messages)])
        if not self._takes_responses:
            return messages
        messages = [*starmap(_with_responses, rounds(messages))]
        return messages if self._joins_turns else _with_answers(messages)

    def reasoning_after(self, prompt: str) -> Reasoning:
        """Even after a prompt that closes the channel, a model may open it again."""
        return _THOUGHT.after(prompt) or _THOUGHT

    def parser(self, offer: Offer) -> Callable[[], CallParser]:
        may_be_json = offer.schema is not None
        return partial(Gemma4Parser, offer.names, only_one=offer.only_one, may_be_json=may_be_json)

    def _arguments(self, lark: Lark, function: Function) -> str:
        return ValueGrammar(lark, function.parameters if function.is_held else {}).arguments()


def _with_responses(message: Message, results: list[Message]) -> Message:
    """Results go into their calls' message. One that follows no call would be left out."""
    if message["role"] == "tool":
        return message | {"role": "user"}
    responses = [
        {"name": call["function"]["name"], "response": result["content"]}
        for call, own in by_call(message, results)
        for result in own
    ]
    return message | {"tool_responses": responses} if responses else message


def _with_answers(messages: list[Message]) -> list[Message]:
    """An answer goes into the message whose results it follows.

    The template opens no turn after such a message, so a conversation's last stays apart, unless
    the model is to continue it.
    """
    turns = messages[:1]
    for last, message in pairwise(messages):
        is_answer = message["role"] == "assistant" and not calls_in(message)
        stays_apart = message is messages[-1] and not message.get("is_continued")
        if "tool_responses" in last and is_answer and not stays_apart:
            turns[-1] = last | {"content": message["content"]}
        else:
            turns.append(message)
    return turns
