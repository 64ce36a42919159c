"""Answers a request for completions, from its body to its last byte."""

import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import trio
from starlette.types import Receive, Scope, Send

from lahar.protocol.client.asynchronous import AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import Logger
from lahar.server.choices import Choice, Delta
from lahar.server.engine import Engine
from lahar.server.errors import ApiError, unavailable
from lahar.server.gate import Body
from lahar.server.metrics import Metrics, Outcome
from lahar.server.prepared import Prepared
from lahar.server.preparing import Preparer
from lahar.server.replies import ApiReply
from lahar.server.sandboxes import Sandboxes

_PART_CHARACTERS = 2**18
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Completions:
    """An ASGI endpoint: a starlette response would put more layers on each token's path."""

    prepare: Callable[[Preparer, bytearray, int], Prepared]
    reply: type[ApiReply]
    engine: Engine
    sandboxes: Sandboxes
    metrics: Metrics
    log: Logger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked_s, output = time.monotonic(), _Output(scope, receive, send)
        outcome: Outcome = "cancelled"
        choices: list[Choice] = []
        ending: Sequence[str] | ApiError
        try:
            ending = await self._answer(scope["body"], choices, output)
            outcome = "completed"
        except Exception as error:
            outcome = "failed" if choices else "refused"
            ending = await self._explained(error)
        finally:
            self.metrics.record(outcome, choices, asked_s)
        await output.end(ending)

    async def _answer(self, body: Body, choices: list[Choice], output: "_Output") -> Sequence[str]:
        engine, model = self.engine, self.engine.model
        context = (await engine.program()).context
        async with AsyncExitStack() as lease:
            with engine.admitted(1):
                async with self.sandboxes.preparing:
                    sandbox = await lease.enter_async_context(self.sandboxes.borrowed())
                    request = await sandbox.call(self.prepare, body.take(), context)
            if not request.mask:
                await lease.aclose()
            with engine.admitted(request.choices, request.prompt_tokens):
                program = await engine.program()
                choices += [
                    Choice(index, request, model.tokenizer, sandbox)
                    for index in range(request.choices)
                ]
                answer = _stream if request.stream else _gather
                return await answer(program, choices, self.reply(model, request), output)

    async def _explained(self, error: BaseException) -> ApiError:
        match error:
            case BaseExceptionGroup():
                return await self._explained(error.exceptions[0])
            case ApiError():
                return error
            case LaharError() if not await self.engine.running_program():
                return unavailable(str(error))
            case LaharError():
                return ApiError(str(error), status=500)
        self.log.error("a request failed unexpectedly", exc_info=error)
        return ApiError(f"internal error: {type(error).__name__}", status=500)


class _Output:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._is_streaming = False

    async def begin_events(self) -> None:
        self._is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def write(self, events: str) -> None:
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})

    async def end(self, ending: Sequence[str] | ApiError) -> None:
        """The parts of a long answer are written one by one, and others' tokens go between."""
        if isinstance(ending, ApiError):
            if not self._is_streaming:
                return await ending.response()(self._scope, self._receive, self._send)
            ending = [f"data: {ending.to_json()}\n\n"]
        if not self._is_streaming:
            # The JSON is all ASCII.
            length = b"%d" % sum(map(len, ending))
            headers = [(b"content-type", b"application/json"), (b"content-length", length)]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for part in ending[:-1]:
            await self.write(part)
        return await self._send({"type": "http.response.body", "body": ending[-1].encode()})


async def _stream(
    program: AsyncProgram, choices: list[Choice], reply: ApiReply, output: _Output
) -> list[str]:
    async def emit(choice: Choice, deltas: list[Delta]) -> None:
        if events := reply.events(choice.index, deltas):
            await output.write(events)

    await output.begin_events()
    async with trio.open_nursery() as nursery:
        for choice in choices:
            await nursery.start(choice.run, program, emit)
            nursery.start_soon(choice.emit_in_pauses, emit)
    return [reply.last_events(choices)]


async def _gather(
    program: AsyncProgram, choices: list[Choice], reply: ApiReply, _: _Output
) -> list[str]:
    async def emit(choice: Choice, deltas: list[Delta]) -> None:
        reply.gather(choice.index, deltas)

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
