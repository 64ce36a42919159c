"""What the server asks of a chat format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from lahar.models.formats.calls import CallParser
from lahar.models.formats.history import Message
from lahar.models.formats.lark import ANY, Lark, either, pattern
from lahar.models.formats.offer import Function, Offer
from lahar.models.formats.reasoning import Reasoning, ReasoningParser, Splitter, reasoning_of
from lahar.models.formats.unclosed import CallFinder


class ChatFormat:
    """This one has no calls. A format, and each factory that it gives, can be pickled."""

    tags: ClassVar[tuple[str, ...]] = ()
    """Each is a special token in some vocabularies, and plain text in others."""
    least_effort: ClassVar[str | None] = None
    """The `reasoning_effort` that stands for none, if its models cannot stop reasoning."""

    def __init__(self, template: str) -> None:
        self._reasoning = reasoning_of(template)

    def history(self, messages: list[Message]) -> list[Message]:
        """The conversation as the template needs it."""
        return messages

    def described(self, tool: Message) -> Message:
        """A tool as the template needs it."""
        return tool

    def reasoning_after(self, prompt: str) -> Reasoning | None:
        return self._reasoning.after(prompt) if self._reasoning else None

    def shown(self, offer: Offer, reasoning: Reasoning | None) -> tuple[str, ...]:
        """The tags that the parsers and the grammar need, even if they are special tokens."""
        return (*(reasoning.tags if reasoning else ()), *(self.tags if offer.functions else ()))

    def splitter(self, offer: Offer, reasoning: Reasoning | None) -> Callable[[], Splitter] | None:
        return partial(ReasoningParser, reasoning) if reasoning else None

    def grammar(self, lark: Lark, offer: Offer, reasoning: Reasoning | None) -> str:
        """Leaves the reasoning free, and holds the rest to the offer."""
        answer = self._answer(lark, offer, reasoning)
        if reasoning is None:
            return answer
        thought = rf"{lark.through(reasoning.closer)} /[ \n]{{1,4}}/?"
        if not reasoning.is_open:
            thought = f"({lark.literal(reasoning.opener)} {thought})?"
        return f"{thought} {answer}"

    def can_hold(self, function: Function) -> bool:
        """Whether its grammar can follow a schema of this shape."""
        return True

    def _answer(self, lark: Lark, offer: Offer, reasoning: Reasoning | None) -> str:
        return lark.held_text(offer)


class CallFormat(ChatFormat, ABC):
    """Calls are written as `opener`, `start`, each `call` with `separator` between, then `end`."""

    signs: ClassVar[tuple[str, ...]]
    """What the format's templates all hold."""
    opener: ClassVar[str]
    start: ClassVar[str] = ""
    call: str
    """With NAME and ARGUMENTS in their places."""
    separator: str | None = None
    """None if a turn holds only one call."""
    end: ClassVar[str] = ""
    may_be_bare: ClassVar[bool] = False
    """Whether a call can begin the answer without the opener."""
    unopened: ClassVar[str | None] = None
    """What begins a call anywhere in the text, in place of `opener` and `start`."""

    @classmethod
    def is_taught_by(cls, template: str) -> bool:
        return all(sign in template for sign in cls.signs)

    def call_finder(self, offer: Offer) -> Callable[[], CallFinder]:
        """For calls that a model makes without closing its reasoning."""
        openers = tuple(filter(None, [self.opener, self.unopened]))
        return partial(CallFinder, openers, self.parser(offer))

    @abstractmethod
    def parser(self, offer: Offer) -> Callable[[], CallParser]: ...

    @abstractmethod
    def _arguments(self, lark: Lark, function: Function) -> str: ...

    def _answer(self, lark: Lark, offer: Offer, reasoning: Reasoning | None) -> str:
        if not offer.functions:
            return super()._answer(lark, offer, reasoning)
        lark.rules["call"] = either(self._call(lark, function) for function in offer.functions)
        more = f"({lark.literal(self.separator)} call)*" if self.separator else ""
        lark.rules["listed"] = f"call {'' if offer.only_one else more} {lark.literal(self.end)}"
        lark.rules["calls"] = f"{lark.literal(self.start)} listed"
        opener = lark.literal(self.opener)
        calls = f"{opener}? calls" if self.may_be_bare else f"{opener} calls"
        if offer.is_required:
            return "calls" if self.may_be_bare else calls
        if offer.schema is not None:
            return either([calls, lark.json(offer.schema)])
        return self._text_or(calls, lark, reasoning)

    def _text_or(self, calls: str, lark: Lark, reasoning: Reasoning | None) -> str:
        # Text must not swallow the reasoning, in which a call's opener means nothing.
        no_reasoning = rf" & ~/\s*{pattern(reasoning.opener)}{ANY}/" if reasoning else ""
        if self.may_be_bare:
            return either([calls, lark.terminal(rf"/\s*[^\s{{]{ANY}/{no_reasoning}")])
        if self.opener in lark.special:
            text = lark.terminal(lark.text(self.opener) + no_reasoning)
            options = [f"{text}? ({calls})?"]
        else:
            text = lark.terminal(f"/{ANY}/{no_reasoning}")
            lark.rules["opened[lazy]"] = f"{text} {lark.literal(self.opener)}"
            options = [text, "opened calls"]
        if self.unopened:
            lark.rules["unopened[lazy]"] = f"{text} {lark.literal(self.unopened)}"
            options.append("unopened listed")
        return either(options)

    def _call(self, lark: Lark, function: Function) -> str:
        before, after = self.call.split("ARGUMENTS")
        before = lark.literal(before.replace("NAME", function.name))
        return f"{before} {self._arguments(lark, function)} {lark.literal(after)}"
