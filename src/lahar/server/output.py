"""Writes one response: JSON in parts, or server-sent events."""

from collections.abc import Sequence

import trio
from starlette.types import Receive, Scope, Send

from lahar.server.errors import ApiError

KEEP_ALIVE_S = 10

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Output:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.is_streaming = False
        self._scope = scope
        self._receive = receive
        self._send = send
        self._starting = trio.Lock()
        self._written_s = trio.current_time()

    async def begin_events(self) -> None:
        async with self._starting:
            if not self.is_streaming:
                self.is_streaming = True
                await self._start(_EVENT_HEADERS)

    async def keep_alive(self) -> None:
        """Clients give up on a stream that is silent through a load, a queue or a long prefill."""
        while True:
            await trio.sleep_until(self._written_s + KEEP_ALIVE_S)
            if trio.current_time() >= self._written_s + KEEP_ALIVE_S:
                # The connection's own scope still ends a write, by closing the socket.
                with trio.CancelScope(shield=True):
                    await self.begin_events()
                    await self.write(": waiting\n\n")

    async def write(self, text: str) -> None:
        self._written_s = trio.current_time()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def end(self, parts: Sequence[str]) -> None:
        """The parts of a long answer are written one by one, and others' tokens go between."""
        if not self.is_streaming:
            # The JSON is all ASCII.
            length = b"%d" % sum(map(len, parts))
            await self._start([(b"content-type", b"application/json"), (b"content-length", length)])
        for part in parts[:-1]:
            await self.write(part)
        await self._send({"type": "http.response.body", "body": parts[-1].encode()})

    async def refuse(self, error: ApiError) -> None:
        await error.response(self._scope["path"])(self._scope, self._receive, self._send)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": [*headers]})
