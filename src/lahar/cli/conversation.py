"""The turns of `lahar chat`, and the prompt that they make."""

from typing import NamedTuple

from lahar.models import Tokenizer
from lahar.models.formats import format_of
from lahar.models.formats.offer import Offer
from lahar.models.formats.reasoning import Splitter
from lahar.models.tokenizer import TextStream
from lahar.protocol.errors import LaharError
from lahar.server.errors import ApiError
from lahar.server.prompts import render_prompt
from lahar.server.schemas import ChatMessage, ChatRequest

# Of the context. Old turns are forgotten so as to leave this much for the answer.
_ANSWER_SHARE = 1 / 8


class NextTurn(NamedTuple):
    prompt: list[int]
    decoder: TextStream
    splitter: Splitter | None


class Conversation:
    """Without the template, if it `is_raw`, its turns are one text."""

    def __init__(
        self, tokenizer: Tokenizer, system: str | None, thinks: bool | None, is_raw: bool
    ) -> None:
        if not (is_raw or tokenizer.template):
            raise LaharError("this model has no chat template; use --raw to continue a text")
        self.forgotten = 0
        self._tokenizer = tokenizer
        self._template = None if is_raw else tokenizer.template
        self._thinks = thinks
        self._system = [ChatMessage(role="system", content=system)] if system else []
        self._turns: list[ChatMessage] = []

    def ask(self, text: str, context: int) -> NextTurn:
        """It forgets half of the history at once, since each cut empties the prefix cache."""
        question = ChatMessage(role="user", content=text)
        alone = self._rendered([question], context)
        if alone is None:
            raise LaharError(
                f"that leaves no room in a context of {context:,} tokens; shorten it, or raise "
                "--context"
            )
        room, turn = context - int(context * _ANSWER_SHARE), None
        while self._turns and not (turn := self._rendered([*self._turns, question], room)):
            exchanges = -(-len(self._turns) // 4)
            del self._turns[: 2 * exchanges]
            self.forgotten += exchanges
        self._turns.append(question)
        return turn or alone

    def answered(self, text: str, reasoning: str) -> None:
        message = ChatMessage(role="assistant", content=text, reasoning_content=reasoning or None)
        self._turns.append(message)

    def _rendered(self, turns: list[ChatMessage], context: int) -> NextTurn | None:
        """None if it is too long."""
        messages, tokenizer = [*self._system, *turns], self._tokenizer
        text = "".join(f"{m.content}\n" if m.role != "user" else m.content for m in messages)
        decoder, new_splitter = tokenizer.stream(), None
        if template := self._template:
            format, request = format_of(template.source), ChatRequest(messages=messages)
            try:
                text, reasoning, _ = render_prompt(request, template, format, [], self._thinks)
            except ApiError as error:
                raise LaharError(str(error)) from None
            decoder = tokenizer.stream(showing=format.shown(Offer(), reasoning))
            new_splitter = format.splitter(Offer(), reasoning)
        if tokenizer.is_far_over(text, context):
            return None
        prompt = tokenizer.encode(text, add_special=not template)
        for token in () if template else prompt:
            decoder.push(token)
        turn = NextTurn(prompt, decoder, new_splitter() if new_splitter else None)
        return turn if len(prompt) < context else None
