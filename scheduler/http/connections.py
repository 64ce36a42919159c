"""Accepts connections, and has hypercorn speak HTTP on each.

Hypercorn's own accept loop cannot end a write to a client that has stopped reading, and an
exception on any connection ends it. Here a connection's trouble ends that connection alone.
"""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from lahar.protocol.errors import LaharError
from lahar.protocol.logs import Logger

STALL_TIMEOUT_S = 30
# Longer than clients keep an idle connection, or they would send on one that is being closed.
IDLE_TIMEOUT_S = 120


@contextmanager
def listening(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise LaharError(
            f"cannot listen on {host} port {port}: {reason}; choose another host or port"
        ) from None
    with listener:
        yield listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve_connections(app: ASGIApp, listener: socket.socket, log: Logger) -> None:
    config = Config()
    config.errorlog = logging.getLogger(__name__)
    config.keep_alive_timeout = IDLE_TIMEOUT_S
    config.include_server_header = False
    wrapped, context = ASGIWrapper(cast(Any, app)), WorkerContext(None)

    async def serve(stream: trio.SocketStream) -> None:
        try:
            async with trio.open_nursery() as nursery:
                connection = cast(Any, _Connection(stream, nursery.cancel_scope))
                nursery.start_soon(_close_when_cancelled, stream)
                await TCPServer(wrapped, config, context, ConnectionState({}), connection)
                nursery.cancel_scope.cancel()
        except Exception as error:
            log.warning("dropped a connection", reason=repr(error))

    accepting = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
    await trio.serve_listeners(serve, [accepting])


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes from cancellation, so only this can interrupt one."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


class _Connection:
    """A stream that cancels all work for its client, once that has left or stopped reading."""

    def __init__(self, stream: trio.SocketStream, scope: trio.CancelScope) -> None:
        self.socket = stream.socket
        self.send_eof = stream.send_eof
        self.aclose = stream.aclose
        self._stream = stream
        self._scope = scope

    async def receive_some(self, max_bytes: int) -> bytes:
        try:
            data = await self._stream.receive_some(max_bytes)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            data = b""
        if not data:
            self._scope.cancel()
        return data

    async def send_all(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest := rest[self._send_some(rest) :]:
                with trio.fail_after(STALL_TIMEOUT_S):
                    await self.socket.wait_writable()
        except (OSError, trio.ClosedResourceError, trio.TooSlowError):
            self._scope.cancel()

    def _send_some(self, data: memoryview) -> int:
        # Trio's own send would cost each token another turn of the loop.
        try:
            return os.write(self.socket.fileno(), data)
        except BlockingIOError:
            return 0
