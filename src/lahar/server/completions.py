"""Answers a request for completions, from its body to its last byte."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lahar.protocol.client.asynchronous import AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import Logger
from lahar.server.choices import Choice, Delta
from lahar.server.engine import Engine
from lahar.server.errors import ApiError, unavailable
from lahar.server.jobs import Job
from lahar.server.metrics import Metrics, Outcome
from lahar.server.replies import Reply

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Completions:
    """An ASGI endpoint: a starlette response would put more layers on each token's path."""

    plan: Callable[[bytes, int], Job]
    reply: type[Reply]
    engine: Engine
    threads: trio.CapacityLimiter
    metrics: Metrics
    log: Logger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked_s, output = time.monotonic(), _Output(scope, receive, send)
        outcome: Outcome = "cancelled"
        choices: list[Choice] = []
        ending: str | ApiError
        try:
            program = self.engine.program()
            with self.engine.admitted(1):
                job = await trio.to_thread.run_sync(
                    self.plan,
                    scope.pop("body"),
                    program.context,
                    limiter=self.threads,
                    abandon_on_cancel=True,
                )
            with self.engine.admitted(len(job.tasks)):
                choices = [Choice(index, job, task) for index, task in enumerate(job.tasks)]
                answer = _stream if job.request.stream else _gather
                ending = await answer(program, choices, self.reply(self.engine.model, job), output)
            outcome = "completed"
        except Exception as error:
            outcome = "failed" if choices else "refused"
            ending = self._explained(error)
        finally:
            self.metrics.record(outcome, choices, asked_s)
        await output.end(ending)

    def _explained(self, error: BaseException) -> ApiError:
        match error:
            case BaseExceptionGroup():
                return self._explained(error.exceptions[0])
            case ApiError():
                return error
            case LaharError() if not self.engine.is_ready:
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

    async def end(self, ending: str | ApiError) -> None:
        if self._is_streaming:
            events = ending if isinstance(ending, str) else f"data: {ending.to_json()}\n\n"
            await self._send({"type": "http.response.body", "body": events.encode()})
        elif isinstance(ending, ApiError):
            await ending.response()(self._scope, self._receive, self._send)
        else:
            response = Response(ending, media_type="application/json")
            await response(self._scope, self._receive, self._send)


async def _stream(
    program: AsyncProgram, choices: list[Choice], reply: Reply, output: _Output
) -> str:
    async def emit(choice: Choice, deltas: list[Delta]) -> None:
        if events := reply.events(choice.index, deltas):
            await output.write(events)

    await output.begin_events()
    async with trio.open_nursery() as nursery:
        for choice in choices:
            nursery.start_soon(choice.run, program, emit)
            nursery.start_soon(choice.emit_in_pauses, emit)
    return reply.last_events(choices)


async def _gather(program: AsyncProgram, choices: list[Choice], reply: Reply, _: _Output) -> str:
    gathered: list[list[Delta]] = [[] for _ in choices]

    async def emit(choice: Choice, deltas: list[Delta]) -> None:
        gathered[choice.index] += deltas

    async with trio.open_nursery() as nursery:
        for choice in choices:
            nursery.start_soon(choice.run, program, emit)
    return await trio.to_thread.run_sync(reply.whole, choices, gathered)
