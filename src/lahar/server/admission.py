"""The bounds on the work that waits for the models."""

from collections.abc import Iterator
from contextlib import contextmanager

from lahar.server.errors import ApiError

MAX_QUEUED_TOKENS = 2**24
"""Of all prompts together. The scheduler keeps four bytes for each."""


class Queue:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._sequences = self._tokens = 0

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
