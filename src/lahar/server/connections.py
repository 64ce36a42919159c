"""Accepts connections, and has hypercorn speak HTTP on each.

Under `hypercorn.trio.serve`, an exception on any connection ends them all, and nothing can end a
write to a client that has stopped reading. So this module runs hypercorn's `TCPServer` itself.
"""

import logging
import socket
from contextlib import suppress
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from lahar.protocol.logs import Logger

STALL_TIMEOUT_S = 30
# Longer than clients keep an idle connection, or they would send on one that is being closed.
IDLE_TIMEOUT_S = 120
OPEN_FILES = 10_240
"""The usual limit is reached before the queue's, and clients would then hang. This is the most that
every macOS grants."""


async def serve_connections(app: ASGIApp, listener: socket.socket, log: Logger) -> None:
    config = Config()
    config.errorlog = logging.getLogger(__name__)
    config.keep_alive_timeout = IDLE_TIMEOUT_S
    config.include_server_header = False
    wrapped, context = ASGIWrapper(cast(Any, app)), WorkerContext(None)

    async def serve(stream: trio.SocketStream) -> None:
        try:
            async with trio.open_nursery() as nursery:
                client = _Client(stream, nursery.cancel_scope)
                nursery.start_soon(client.close_when_cancelled)
                await TCPServer(wrapped, config, context, ConnectionState({}), cast(Any, client))
                nursery.cancel_scope.cancel()
        except Exception as error:
            log.warning("dropped a connection", reason=repr(error))

    accepting = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
    await trio.serve_listeners(serve, [accepting])


class _Client(trio.abc.HalfCloseableStream):
    """Cancels all work for a client, once that has left or stopped reading."""

    def __init__(self, stream: trio.SocketStream, work: trio.CancelScope) -> None:
        self.socket = stream.socket
        self._stream = stream
        self._work = work

    async def close_when_cancelled(self) -> None:
        """Hypercorn shields its writes, and only this ends one."""
        try:
            await trio.sleep_forever()
        finally:
            self.socket.close()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            if data := await self._stream.receive_some(max_bytes):
                return data
        self._work.cancel()
        return b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        try:
            while rest:
                with trio.fail_after(STALL_TIMEOUT_S):
                    rest = rest[await self.socket.send(rest) :]
        except (OSError, trio.ClosedResourceError, trio.TooSlowError):
            self._work.cancel()

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()
