"""Datagrams between workers on one machine, beside their ZeroMQ sockets.

A ZeroMQ message wakes an I/O thread in each process, which takes longer than several layers do.
So a small message to an ipc address first tries the Unix socket next to that address.
"""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

import trio

from lahar.protocol import system
from lahar.protocol.codec import Frame

_MAX_BYTES = 2**17


def _path(address: str) -> str | None:
    return f"{address.removeprefix('ipc://')}.dgram" if address.startswith("ipc://") else None


class Shortcut:
    """`address` is one that this process has bound. Whatever fails here is left to ZeroMQ."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(system.UNIX_FAMILY, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._space = memoryview(bytearray(_MAX_BYTES))
        self._bound: Path | None = None
        if path := _path(address):
            with suppress(OSError):
                if Path(path).is_socket():
                    Path(path).unlink()
                self._socket.bind(path)
                self._bound = Path(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        if self._bound:
            self._bound.unlink(missing_ok=True)

    def send(self, address: str, frame: Frame) -> bool:
        """Whether it was delivered. A Unix datagram is never dropped once it is accepted."""
        if (path := _path(address)) and len(frame) <= _MAX_BYTES:
            with suppress(OSError):
                return self._socket.sendto(frame, path) > 0
        return False

    def poll(self) -> bytes | None:
        try:
            return bytes(self._space[: self._socket.recv_into(self._space)])
        except BlockingIOError:
            return None

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint()
        while (frame := self.poll()) is None:
            await trio.lowlevel.wait_readable(self._socket)
        return frame
