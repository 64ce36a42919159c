"""Answers a request for tokens in any API, from its body to its last byte."""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import trio
from starlette.types import Receive, Scope, Send

from lahar.protocol.client.asynchronous import AsyncProgram
from lahar.server.apis.reply import Reply
from lahar.server.choices import Choice
from lahar.server.engine import Engine
from lahar.server.errors import too_long
from lahar.server.gate import Body
from lahar.server.handling import Handling
from lahar.server.intake import Handler, Intake, Json
from lahar.server.launch import ModelCard
from lahar.server.metrics import Metrics, Outcome
from lahar.server.output import Output
from lahar.server.prepared import Prepared
from lahar.server.reading import Delta
from lahar.server.request_timings import RecentRequests

_PART_CHARACTERS = 2**18


@dataclass
class _Progress:
    """How far a request has come, for when it fails."""

    asked_s: float = field(default_factory=time.perf_counter)
    engine: Engine | None = None
    reply: Reply | None = None
    choices: list[Choice] = field(default_factory=list)


@dataclass(frozen=True)
class Generation:
    """An ASGI endpoint: a starlette response would put more layers on each token's path."""

    handling: Handling
    metrics: Metrics
    recent: RecentRequests
    prepare: Handler[Prepared]
    reply: Callable[[ModelCard, Prepared], Reply]
    references: Callable[[Json], list[str]] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        output, progress = Output(scope, receive, send), _Progress()
        outcome: Outcome = "cancelled"
        try:
            ending = await self._answer(scope["body"], progress, output)
            outcome = "completed"
        except Exception as error:
            outcome = "failed" if progress.choices else "refused"
            refusal = await self.handling.explained(error, progress.engine)
        finally:
            self.metrics.record(outcome, progress.choices, progress.asked_s)
            if progress.engine and progress.choices:
                self.recent.add(progress.engine.model.name, outcome, progress.choices)
        if outcome == "completed":
            await output.end(ending)
        elif progress.reply and output.is_streaming:
            await output.end([progress.reply.error_event(refusal)])
        else:
            await output.refuse(refusal)

    async def _answer(self, body: Body, progress: _Progress, output: Output) -> list[str]:
        handling = self.handling
        if not handling.engines.take_turns:
            await handling.engines.latest.program()
        async with AsyncExitStack() as lease:
            request, engine, sandbox = await handling.handle(
                body, self.prepare, lease, "generate", self.references
            )
            masking = handling.sandboxes.masking
            if keeps_sandbox := bool(request.mask and masking.value):
                masking.acquire_nowait()
                lease.callback(masking.release)
            else:
                await lease.aclose()
            reply = self.reply(engine.model, request)
            progress.engine, progress.reply, handling.engines.latest = engine, reply, engine
            with handling.queue.admitted(request.choices, request.size):
                async with trio.open_nursery() as nursery:
                    if request.stream:
                        nursery.start_soon(output.keep_alive)
                    program = await engine.program()
                    _check_room(request, program)
                    if request.mask and not keeps_sandbox:
                        await lease.enter_async_context(masking)
                        sandbox = await lease.enter_async_context(handling.sandboxes.borrowed())
                        held = engine.model.name, request.grammar, request.choices
                        async with handling.sandboxes.preparing:
                            await sandbox.call(Intake.hold, *held)
                    progress.choices += [
                        Choice(index, request, engine.model.tokenizer, sandbox, progress.asked_s)
                        for index in range(request.choices)
                    ]
                    answer = _stream if request.stream else _gather
                    ending = await answer(program, progress.choices, reply, output)
                    nursery.cancel_scope.cancel()
        return ending


def _check_room(request: Prepared, program: AsyncProgram) -> None:
    """A model that had yet to load may have got a shorter context than it could have had."""
    if (longest := max(len(prompt.tokens) for prompt in request.prompts)) >= program.context:
        raise too_long(f"{longest:,} tokens", program.context, None)


async def _stream(
    program: AsyncProgram, choices: list[Choice], reply: Reply, output: Output
) -> list[str]:
    async def emit(choice: Choice, deltas: list[Delta]) -> None:
        if events := reply.events(choice, deltas):
            await output.write(events)

    await output.begin_events()
    if first := reply.first_events():
        await output.write(first)
    async with trio.open_nursery() as nursery:
        for choice in choices:
            await nursery.start(choice.run, program, emit)
            nursery.start_soon(choice.emit_in_pauses, emit)
    return [reply.last_events(choices)]


async def _gather(
    program: AsyncProgram, choices: list[Choice], reply: Reply, _: Output
) -> list[str]:
    async def emit(choice: Choice, deltas: list[Delta]) -> None:
        reply.gather(choice, deltas)

    async with trio.open_nursery() as nursery:
        for choice in choices:
            await nursery.start(choice.run, program, emit)
    parts = [""]
    for part in reply.whole(choices):
        if len(parts[-1]) > _PART_CHARACTERS:
            parts.append("")
            await trio.lowlevel.checkpoint()
        parts[-1] += part
    return parts
