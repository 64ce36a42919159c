"""Runs one choice of a request: tokens in, text and tool calls out. This is the per-token path."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeAlias

import trio

from lahar.models import Tokenizer
from lahar.models.formats.calls import CallPiece
from lahar.protocol.client.asynchronous import AsyncProgram
from lahar.protocol.messages import Logprobs
from lahar.server.prepared import Prepared
from lahar.server.preparing import Preparer
from lahar.server.sandboxes import Sandbox
from lahar.server.stops import StopFilter

_MAX_DELTAS_AT_ONCE = 64
# A write costs several times what the rest of a token does.
_MIN_WRITE_GAP_S = 0.02
_PAUSE_CHECK_S = 0.25
# Far apart, so that neighbouring seeds share no choices.
_SEED_STRIDE = 0x9E3779B97F4A7C15

Emit: TypeAlias = Callable[["Choice", list["Delta"]], Awaitable[None]]
"""It must take its place in the output before it first waits."""


class Score(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int
    """Where the token's text begins in the choice's."""


class Delta(NamedTuple):
    """What a token adds to a choice. The sum of them all is a `Delta` too."""

    text: str
    calls: Sequence[CallPiece]
    scores: Sequence[Score]
    finish_reason: str | None
    reasoning: str = ""


class Choice:
    def __init__(
        self, index: int, request: Prepared, tokenizer: Tokenizer, sandbox: Sandbox
    ) -> None:
        self.index = index
        self._prompt = prompt = request.prompts[index // request.n]
        self.prompt_tokens = len(prompt.tokens)
        self.cached_tokens = 0
        self.tokens = 0
        self.first_token_s = self.last_token_s = 0.0
        self._request = request
        self._sandbox = sandbox
        self._decoder = tokenizer.stream(showing=request.shown)
        if prompt.lead is not None:
            self._decoder.push(prompt.lead)
            self._decoder.flush()
        self._splitter = request.new_splitter() if request.new_splitter else None
        self._parser = request.new_parser() if request.new_parser else None
        self._stops = StopFilter(request.stop)
        self._offset = 0
        self._held: list[Delta] = []
        self._begun, self._ended = trio.Event(), trio.Event()

    async def run(
        self, program: AsyncProgram, emit: Emit, task_status: trio.TaskStatus[None]
    ) -> None:
        """Tokens that come in quick succession, or have already come, are emitted together."""
        request, mask, due_s = self._request, self._request.mask, 0.0
        seed = (request.sampling.seed + self.index % request.n * _SEED_STRIDE) % 2**64
        with program.generate(
            self._prompt.tokens,
            max_tokens=min(request.max_tokens or program.context, program.context),
            sampling=request.sampling.model_copy(update={"seed": seed}),
            stop_tokens=request.stop_tokens,
            logprobs=request.logprobs,
            mask=mask.allowed if mask else None,
        ) as generation:
            task_status.started()
            async for token in generation:
                self._count(generation.cached_tokens)
                finish_reason = generation.finish_reason
                if mask and finish_reason != "stop":
                    mask = await self._sandbox.call(Preparer.advance, self.index, token)
                    if mask.is_complete:
                        finish_reason = "stop"
                    elif not finish_reason:
                        generation.allow(mask.allowed)
                deltas = self._held
                deltas.append(self._read(token, generation.logprobs, finish_reason))
                if deltas[-1].finish_reason:
                    break
                is_due = self.last_token_s >= due_s and generation.received <= self.tokens
                if is_due or self.tokens == 1 or len(deltas) >= _MAX_DELTAS_AT_ONCE:
                    self._held, due_s = [], self.last_token_s + _MIN_WRITE_GAP_S
                    await emit(self, deltas)
        self._begun.set()
        self._ended.set()
        await emit(self, self._held)

    async def emit_in_pauses(self, emit: Emit) -> None:
        """Beside `run`, for when the next token is slow to come. A timeout on each costs more."""
        await self._begun.wait()
        while True:
            seen = self.tokens
            with trio.move_on_after(_PAUSE_CHECK_S):
                await self._ended.wait()
            if self._ended.is_set():
                return
            if self._held and self.tokens == seen:
                deltas, self._held = self._held, []
                await emit(self, deltas)

    def _count(self, cached_tokens: int) -> None:
        self.last_token_s = time.monotonic()
        if not self.tokens:
            self.first_token_s, self.cached_tokens = self.last_token_s, cached_tokens
            self._begun.set()
        self.tokens += 1

    def _read(self, token: int, logprobs: Logprobs | None, finish_reason: str | None) -> Delta:
        decoder, parser, stops = self._decoder, self._parser, self._stops
        is_stop_token = token in self._request.stop_tokens
        scores = [Score(token, logprobs, self._offset)] if logprobs and not is_stop_token else ()
        text = "" if is_stop_token else decoder.push(token)
        if finish_reason:
            text += decoder.flush()
        self._offset += len(text)
        reasoning = ""
        if splitter := self._splitter:
            reasoning, text = splitter.push(text, is_last=finish_reason is not None)
        text = stops.push(text)
        if stops.has_stopped:
            finish_reason = "stop"
        elif finish_reason:
            text += stops.flush()
        calls: Sequence[CallPiece] = ()
        if parser:
            text, calls = parser.push(text, is_last=bool(finish_reason) and not is_stop_token)
            if is_stop_token:
                rest, last_calls = parser.push(parser.unwritten, is_last=True)
                text, calls = text + rest, [*calls, *last_calls]
            if parser.is_done or (parser.calls and finish_reason == "stop"):
                finish_reason = "tool_calls"
        if self.tokens == 1:
            text = self._prompt.echo + text
        return Delta(text, calls, scores, finish_reason, reasoning)
