"""Keeps a model loaded, and bounds the work that waits for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from lahar.models import Model
from lahar.protocol.client.asynchronous import AsyncProgram
from lahar.protocol.errors import LaharError, ModelError
from lahar.protocol.logs import Logger
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler
from lahar.scheduler.serving.served import open_served
from lahar.server.errors import ApiError, unavailable

_POLL_S = 0.1
_RETRY_S = 1


class Engine:
    def __init__(self, model: Model, config: SchedulerConfig) -> None:
        self.model = model
        self._config = config
        self._program: AsyncProgram | None = None
        self._trouble = "it is loading"
        self._admitted = 0

    @property
    def is_ready(self) -> bool:
        return bool(self._program and not (self._program.lost or self._program.interrupted))

    def check_health(self) -> None:
        """Requests wait out an interruption, but a balancer should send them elsewhere."""
        if reason := self.program().interrupted:
            raise unavailable(f"the model is moving to other workers: {reason}")

    def program(self) -> AsyncProgram:
        if self._program and not self._program.lost:
            return self._program
        reason = self._program.lost if self._program else self._trouble
        raise unavailable(f"the model is not ready: {reason}")

    @contextmanager
    def admitted(self, sequences: int) -> Iterator[None]:
        limit = self._config.max_queue
        if sequences > limit:
            raise ApiError(f"n is over the queue's limit of {limit:,} (max_queue)", param="n")
        if self._admitted + sequences > limit:
            raise ApiError(
                f"the queue is at its limit of {limit:,} sequences (max_queue); try again later",
                status=503,
                code="queue_full",
            )
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences

    async def keep_loaded(self, scheduler: Scheduler, log: Logger, *, must_load: bool) -> None:
        """Loads the model again whenever it is lost. With `must_load`, the first try must work."""
        config = self._config
        while True:
            try:
                async with open_served(
                    scheduler,
                    self.model,
                    context=config.context,
                    sequences=config.sequences,
                    kv_tokens=config.kv_tokens,
                ) as served:
                    self._program, must_load = served.program, False
                    log.info("serving", model=self.model.name, context=served.program.context)
                    while not served.program.lost:  # noqa: ASYNC110 (a program has no such event)
                        await trio.sleep(_POLL_S)
                    trouble = served.program.lost
            except LaharError as error:
                if must_load or isinstance(error, ModelError):
                    raise
                trouble = str(error)
            if self._program or trouble != self._trouble:
                log.warning("the model is not loaded; trying again", reason=trouble)
            self._program, self._trouble = None, trouble
            await trio.sleep(_RETRY_S)
