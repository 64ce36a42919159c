"""The served model as the front end sees it, and the bounds on the work that waits for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from lahar.protocol.client.asynchronous import AsyncClient, AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.scheduler.config import SchedulerConfig
from lahar.server.errors import ApiError, unavailable
from lahar.server.launch import ModelCard

MAX_QUEUED_TOKENS = 2**24
"""Of all prompts together. The scheduler keeps four bytes for each."""


class Engine:
    def __init__(self, model: ModelCard, config: SchedulerConfig, client: AsyncClient) -> None:
        self.model = model
        self.client = client
        self._max_queue = config.max_queue
        self._program: AsyncProgram | None = None
        self._attaching = trio.Lock()
        self._sequences = self._tokens = 0

    async def program(self) -> AsyncProgram:
        """It may be moving between workers. Requests wait that out."""
        async with self._attaching:
            if not self._program or self._program.lost:
                try:
                    self._program = await self.client.attach()
                except LaharError as error:
                    raise unavailable(f"the model is not ready: {error}") from None
            return self._program

    async def running_program(self) -> AsyncProgram | None:
        try:
            program = await self.program()
        except ApiError:
            return None
        return None if program.interrupted else program

    @contextmanager
    def admitted(self, sequences: int, tokens: int = 0) -> Iterator[None]:
        if sequences > self._max_queue:
            raise ApiError(
                f"n is over the queue's limit of {self._max_queue:,} (max_queue)", param="n"
            )
        if tokens > MAX_QUEUED_TOKENS:
            raise ApiError(
                f"n times the prompt is over the limit of {MAX_QUEUED_TOKENS:,} tokens", param="n"
            )
        if self._sequences + sequences > self._max_queue:
            raise _full(f"{self._max_queue:,} sequences (max_queue)")
        if self._tokens + tokens > MAX_QUEUED_TOKENS:
            raise _full(f"{MAX_QUEUED_TOKENS:,} prompt tokens")
        self._sequences += sequences
        self._tokens += tokens
        try:
            yield
        finally:
            self._sequences -= sequences
            self._tokens -= tokens


def _full(limit: str) -> ApiError:
    message = f"the queue is at its limit of {limit}; try again later"
    return ApiError(message, status=503, code="queue_full")
