"""Processes that do the work whose cost a request decides, one request in each."""

import pickle
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

import trio

from lahar.server.confinement import LENGTH, Budget, Outcome
from lahar.server.errors import ApiError

MAX_PREPARING = 4

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Process(Protocol):
    """A sandbox's."""

    @property
    def stream(self) -> trio.abc.SendStream: ...

    @property
    def is_alive(self) -> bool: ...

    def begin(self, budget: Budget | None) -> None:
        """It has started on this budget, or with None, on a call under its last."""

    async def receive_some(self, count: int) -> bytes | bytearray: ...

    def kill(self) -> None: ...


class Source(Protocol):
    """Of sandboxes, each with its own copy of one *resident* object."""

    @property
    def is_alive(self) -> bool: ...

    async def run(self) -> None: ...

    async def start(self) -> Process: ...

    def close(self) -> None: ...


class Sandbox:
    def __init__(self, process: Process) -> None:
        self.is_reusable = True
        self.process = process
        self._turn = trio.StrictFIFOLock()
        self._unread = bytearray()
        self._budget: Budget | None = None

    async def call(
        self,
        method: Callable[Concatenate[Any, _Arguments], _Result],
        *arguments: _Arguments.args,
        **_: _Arguments.kwargs,
    ) -> _Result:
        """Runs a method of the resident there."""
        async with self._turn:
            self.is_reusable = False
            with suppress(trio.BrokenResourceError, EOFError):
                self.process.begin(None)
                await self.process.stream.send_all(pickle.dumps((method, arguments)))
                while isinstance(answer := await self._receive(), Budget):
                    self._budget = answer
                    self.process.begin(answer)
                self.is_reusable = not answer.is_spent
                if answer.error:
                    raise answer.error
                return cast(_Result, answer.result)
        if self._budget:
            raise self._budget.refusal()
        raise ApiError("the server cannot start a process; try again later", status=503)

    async def _receive(self) -> Budget | Outcome:
        (length,) = LENGTH.unpack(await self._take(LENGTH.size))
        return cast(Budget | Outcome, pickle.loads(await self._take(length)))

    async def _take(self, count: int) -> bytearray:
        while len(self._unread) < count:
            if not (more := await self.process.receive_some(2**18)):
                raise EOFError
            self._unread += more
        taken = self._unread[:count]
        del self._unread[:count]
        return taken


class Sandboxes:
    def __init__(self, source: Source, sequences: int) -> None:
        self._source = source
        self.masking = trio.Semaphore(sequences)
        """Hold it while a sandbox follows a request's grammar."""
        self._idle: list[Sandbox] = []
        self.preparing = trio.Semaphore(MAX_PREPARING)
        """Hold it while a sandbox reads a request."""

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Sandbox]:
        """If the block is cancelled during a call, the work ends with it."""
        while self._idle and not self._idle[-1].process.is_alive:
            self._idle.pop().process.kill()
        sandbox = self._idle.pop() if self._idle else Sandbox(await self._source.start())
        try:
            yield sandbox
        finally:
            if sandbox.is_reusable and len(self._idle) < MAX_PREPARING:
                self._idle.append(sandbox)
            else:
                sandbox.process.kill()
