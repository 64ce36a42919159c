"""Runs one choice of a request, and decides when what its tokens add is written."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

from lahar.models import Tokenizer
from lahar.protocol.client.asynchronous import AsyncGeneration, AsyncProgram
from lahar.protocol.timing import RequestTimes
from lahar.protocol.wakefulness import stay_awake
from lahar.server.intake import Intake
from lahar.server.prepared import Prepared
from lahar.server.reading import AnswerReader, Delta
from lahar.server.sandboxes import Sandbox

_MAX_DELTAS_AT_ONCE = 64
# A write costs several times what the rest of a token does.
_MIN_WRITE_GAP_S = 0.02
_PAUSE_CHECK_S = 0.25
# Far apart, so that neighbouring seeds share no choices.
_SEED_STRIDE = 0x9E3779B97F4A7C15

Emit: TypeAlias = Callable[["Choice", list[Delta]], Awaitable[None]]
"""It must take its place in the output before it first waits."""


class Choice:
    def __init__(
        self, index: int, request: Prepared, tokenizer: Tokenizer, sandbox: Sandbox, asked_s: float
    ) -> None:
        self.index = index
        self.preparing_s = time.perf_counter() - asked_s
        """Reading and rendering its request, and waiting for its model to load."""
        self._generation: AsyncGeneration | None = None
        self._prompt = prompt = request.prompts[index // request.n]
        self.answer = AnswerReader(request, prompt, tokenizer)
        self.prompt_tokens = len(prompt.tokens)
        self.cached_tokens = self.predicted_tokens = 0
        self.first_token_s = self.last_token_s = 0.0
        self._request = request
        self._sandbox = sandbox
        self._held: list[Delta] = []
        self._begun, self._ended = trio.Event(), trio.Event()

    @property
    def tokens(self) -> int:
        return self.answer.tokens

    @property
    def times(self) -> RequestTimes:
        return self._generation.times if self._generation else RequestTimes()

    async def run(
        self, program: AsyncProgram, emit: Emit, task_status: trio.TaskStatus[None]
    ) -> None:
        with self._generate(program) as generation:
            self._generation = generation
            task_status.started()
            if self._prompt.is_scored:
                await self._echo(generation, emit)
            if self._request.max_tokens == 0:
                self._held.append(self.answer.read_nothing())
            else:
                await self._answer(generation, emit)
        self._begun.set()
        self._ended.set()
        await emit(self, self._held)

    def _generate(self, program: AsyncProgram) -> AsyncGeneration:
        request = self._request
        seed = (request.sampling.seed + self.index % request.n * _SEED_STRIDE) % 2**64
        most = program.context if request.max_tokens is None else max(1, request.max_tokens)
        return program.generate(
            self._prompt.tokens,
            max_tokens=min(most, program.context),
            min_tokens=request.min_tokens,
            sampling=request.sampling.model_copy(update={"seed": seed}),
            stop_tokens=request.stop_tokens,
            logprobs=request.logprobs,
            mask=request.mask.allowed if request.mask else None,
            echo=self._prompt.is_scored,
            prediction=request.prediction,
        )

    async def _echo(self, generation: AsyncGeneration, emit: Emit) -> None:
        self._held.append(self.answer.read_prompt(int(self._prompt.tokens[0]), None))
        for _ in range(self.prompt_tokens - 1):
            self._held.append(self.answer.read_prompt(await anext(generation), generation.logprobs))
            if len(self._held) >= _MAX_DELTAS_AT_ONCE:
                deltas, self._held = self._held, []
                await emit(self, deltas)

    async def _answer(self, generation: AsyncGeneration, emit: Emit) -> None:
        """Tokens that come in quick succession, or have already come, are emitted together."""
        due_s, echoed = 0.0, (self.prompt_tokens - 1) * self._prompt.is_scored
        async for token in generation:
            self._note(generation)
            finish_reason = generation.finish_reason
            if self._request.mask and finish_reason != "stop":
                stay_awake()
                mask = await self._sandbox.call(Intake.advance, self.index, token)
                if not (finish_reason := mask.finish_reason or finish_reason):
                    generation.allow(mask.allowed)
            deltas = self._held
            deltas.append(self.answer.read(token, generation.logprobs, finish_reason))
            if deltas[-1].finish_reason:
                return
            is_due = self.last_token_s >= due_s and generation.received - echoed <= self.tokens
            if is_due or self.tokens == 1 or len(deltas) >= _MAX_DELTAS_AT_ONCE:
                self._held, due_s = [], self.last_token_s + _MIN_WRITE_GAP_S
                await emit(self, deltas)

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

    def _note(self, generation: AsyncGeneration) -> None:
        self.last_token_s, self.predicted_tokens = time.perf_counter(), generation.predicted_tokens
        if not self.tokens:
            self.first_token_s, self.cached_tokens = self.last_token_s, generation.cached_tokens
            self._begun.set()
