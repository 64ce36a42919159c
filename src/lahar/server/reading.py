"""Reads one choice's tokens as text, reasoning and tool calls. This is on each token's path."""

from collections.abc import Sequence
from typing import NamedTuple

from lahar.models import Tokenizer
from lahar.models.formats.calls import CallPiece
from lahar.protocol.messages import Logprobs
from lahar.server.prepared import Prepared, Prompt
from lahar.server.stops import StopFilter


class Score(NamedTuple):
    token: int
    logprobs: Logprobs | None
    """None for the first token of a prompt."""
    offset: int
    """Where the token's text begins in the choice's."""


class Delta(NamedTuple):
    """What a token adds to a choice. The sum of them all is a `Delta` too."""

    text: str
    calls: Sequence[CallPiece]
    scores: Sequence[Score]
    finish_reason: str | None
    reasoning: str = ""


class AnswerReader:
    def __init__(self, request: Prepared, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self.tokens = self.reasoning_tokens = 0
        self.stop_sequence: str | None = None
        self._request = request
        self._echo = prompt.echo
        self._decoder = tokenizer.stream(showing=request.shown)
        if prompt.lead is not None:
            self._decoder.push(prompt.lead)
            self._decoder.flush()
        self._splitter = request.new_splitter() if request.new_splitter else None
        self._finder = request.new_finder() if request.new_finder else None
        self._parser = request.new_parser() if request.new_parser else None
        hidden = [text for text in request.hidden_in_stops if text not in request.shown]
        self._stops = StopFilter(request.stop, hidden)
        self._marks = {tokenizer.special_ids[t]: mark for t, mark in self._stops.marks.items()}
        self._offset = 0

    def read_prompt(self, token: int, logprobs: Logprobs | None) -> Delta:
        text, offset = self._decoder.push(token), self._offset
        self._offset += len(text)
        return Delta(text, (), [Score(token, logprobs, offset)], None)

    def read_nothing(self) -> Delta:
        """For a request that wants only its prompt back."""
        return Delta(self._echo + self._decoder.flush(), (), (), "length")

    def read(self, token: int, logprobs: Logprobs | None, finish_reason: str | None) -> Delta:
        self.tokens += 1
        is_stop_token = token in self._request.stop_tokens
        scores = [Score(token, logprobs, self._offset)] if logprobs and not is_stop_token else ()
        text = "" if is_stop_token else self._decoder.push(token)
        if finish_reason:
            text += self._decoder.flush()
        self._offset += len(text)
        if not is_stop_token:
            text += self._marks.get(token, "")
        reasoning, text = self._split(text, bool(finish_reason), is_stop_token)
        text = self._stops.push(text, may_stop=self.tokens > self._request.min_tokens)
        self.stop_sequence = self._stops.matched or self._request.named_stops.get(token)
        if self._stops.matched:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.flush()
        calls: Sequence[CallPiece] = ()
        if parser := self._parser:
            text, calls = parser.push(text, is_last=bool(finish_reason) and not is_stop_token)
            if is_stop_token:
                rest, last_calls = parser.push(parser.unwritten, is_last=True)
                text, calls = text + rest, [*calls, *last_calls]
            if parser.is_done or (parser.calls and finish_reason == "stop"):
                finish_reason = "tool_calls"
        text, self._echo = self._echo + text, ""
        return Delta(text, calls, scores, finish_reason, reasoning)

    def _split(self, text: str, is_last: bool, has_ended_turn: bool) -> tuple[str, str]:
        if not (splitter := self._splitter):
            return "", text
        reasoning, answer = splitter.push(text, is_last=is_last)
        if reasoning:
            reasoning, self.reasoning_tokens = self._stops.unmarked(reasoning), self.tokens
        if finder := self._finder:
            reasoning = finder.push(reasoning)
            if has_ended_turn and splitter.is_unclosed:
                answer = finder.take_calls()
            if is_last or not splitter.is_unclosed:
                reasoning += finder.release()
        return reasoning, answer
