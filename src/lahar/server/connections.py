"""Accepts connections, and has hypercorn speak HTTP on each.

Left to itself, hypercorn cannot end a write to a client that has stopped reading, and an
exception on any connection ends them all. Here a connection's trouble is its own.
"""

import logging
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Event, RawData
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from lahar.protocol.errors import LaharError
from lahar.protocol.logs import Logger

STALL_TIMEOUT_S = 30
# Longer than clients keep an idle connection, or they would send on one that is being closed.
IDLE_TIMEOUT_S = 120
# Well over the longest queue, and the most that every macOS grants.
_OPEN_FILES = 10_240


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


def allow_many_connections() -> None:
    """The usual limit on open files is reached before the queue's, and clients would then hang."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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
            await _Connection(wrapped, config, context, ConnectionState({}), cast(Any, stream))
        except Exception as error:
            log.warning("dropped a connection", reason=repr(error))

    accepting = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
    await trio.serve_listeners(serve, [accepting])


class _Connection(TCPServer):
    """Cancels all work for its client, once that has left or stopped reading."""

    async def run(self) -> None:
        self._socket = cast(trio.SocketStream, self.stream).socket
        with trio.CancelScope() as self._work:
            await super().run()

    async def _read_data(self) -> None:
        await super()._read_data()
        self._work.cancel()

    async def protocol_send(self, event: Event) -> None:
        if not isinstance(event, RawData):
            return await super().protocol_send(event)
        # Taking the lock and trio's own send would each cost a token another turn of the loop.
        rest = event.data if self.send_lock.locked() else self._write(event.data)
        if rest:
            await self._write_slowly(rest)
        return None

    def _write(self, data: bytes) -> bytes:
        """Returns what there was no room for."""
        try:
            return data[os.write(self._socket.fileno(), data) :]
        except BlockingIOError:
            return data
        except OSError:
            self._work.cancel()
            return data

    async def _write_slowly(self, rest: bytes) -> None:
        try:
            with suppress(trio.ClosedResourceError, trio.TooSlowError):
                async with self.send_lock:
                    while rest := self._write(rest):
                        with trio.fail_after(STALL_TIMEOUT_S):
                            await self._socket.wait_writable()
        finally:
            # Nothing can follow half a message.
            if rest:
                self._work.cancel()
