"""Takes a body through a sandbox, to whatever an API's handler makes of it."""

import errno
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from lahar.models.embedding.recipe import Task
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import Logger
from lahar.server.admission import Queue
from lahar.server.apis.response_store import ResponseStore
from lahar.server.engine import Engine, Engines
from lahar.server.errors import ApiError, unavailable
from lahar.server.gate import Body
from lahar.server.intake import Handler, Intake, Json, Supplied
from lahar.server.sandboxes import Sandbox, Sandboxes

_Result = TypeVar("_Result")


class Handled(NamedTuple, Generic[_Result]):
    result: _Result
    engine: Engine
    sandbox: Sandbox


@dataclass(frozen=True)
class Handling:
    engines: Engines
    sandboxes: Sandboxes
    queue: Queue
    store: ResponseStore
    log: Logger

    async def handle(
        self,
        body: Body,
        handler: Handler[_Result],
        lease: AsyncExitStack,
        task: Task | None = None,
        references: Callable[[Json], list[str]] | None = None,
    ) -> Handled[_Result]:
        """The sandbox is the caller's until `lease` closes."""
        with self.queue.admitted(1):
            async with self.sandboxes.preparing:
                sandbox = await lease.enter_async_context(self.sandboxes.borrowed())
                asked = await sandbox.call(Intake.read, body.take(), references)
                engine = self.engines.named(asked.model, task)
                supplied = Supplied(engine.context, self.store.among(asked.stored))
                result = await sandbox.call(Intake.handle, handler, engine.model.name, supplied)
        return Handled(result, engine, sandbox)

    async def explained(self, error: BaseException, engine: Engine | None) -> ApiError:
        match error:
            case BaseExceptionGroup():
                return await self.explained(error.exceptions[0], engine)
            case ApiError():
                return error
            case LaharError() if engine and await engine.running_program():
                return ApiError(str(error), status=500)
            case LaharError():
                return unavailable(str(error))
            case OSError(errno=errno.EMFILE):
                return ApiError("the server has too many open files; try again later", status=503)
        self.log.error("a request failed unexpectedly", exc_info=error)
        return ApiError(f"internal error: {type(error).__name__}", status=500)
