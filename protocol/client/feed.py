"""A subscription to a scheduler's timing events."""

from typing import Self

from lahar.protocol import messages as m
from lahar.protocol.client.link import Exchange, Link
from lahar.protocol.timing import TimingEvent

CREDIT = 1024
"""The scheduler sends no more than this many events ahead of the reader."""


class AsyncTimingFeed:
    """Yields timing events until it is closed. One that is read too slowly misses steps."""

    def __init__(self, link: Link, exchange: Exchange) -> None:
        self.dropped = 0
        """How many events it had missed before the one that was read last."""
        self._link = link
        self._exchange = exchange
        self._read = 0
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._exchange.close(cancel=True)
        # Wakes a task that is waiting for the next event.
        self._exchange.deliver(m.Done(request=self._exchange.request))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TimingEvent:
        if self._is_closed or not isinstance(answer := await self._exchange.answer(), m.Followed):
            raise StopAsyncIteration
        self._read += 1
        if self._read % (CREDIT // 4) == 0:
            self._link.notify(m.Follow(request=self._exchange.request, credit=CREDIT // 4))
        self.dropped = answer.dropped
        return answer.event
