"""Datagrams between the processes of one machine, beside their ZeroMQ sockets.

A ZeroMQ message wakes an I/O thread in each process, which takes longer than several layers do.
So a small message to an ipc address first tries the Unix socket next to that address.
Messages that go different ways may overtake one another.
"""

import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import trio

from lahar.protocol import system
from lahar.protocol.codec import Frame

_MAX_BYTES = 2**17


def scheduler_in(folder: str) -> str:
    """The address of the shortcut to a scheduler whose own workers listen in that folder."""
    return f"ipc://{folder}/steps"


def _path(address: str) -> str | None:
    return f"{address.removeprefix('ipc://')}.dgram" if address.startswith("ipc://") else None


class Shortcut:
    """`address` is one that only this process uses. Whatever fails here is left to ZeroMQ."""

    def __init__(self, address: str) -> None:
        self._folder = f"{address.rpartition('/')[0]}/"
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

    def is_beside(self, address: str) -> bool:
        return address.startswith(self._folder)

    def send(self, address: str, frames: Sequence[Frame]) -> bool:
        """Whether it was delivered. A Unix datagram is never dropped once it is accepted."""
        if (path := _path(address)) and len(frames) == 1 and len(frames[0]) <= _MAX_BYTES:
            with suppress(OSError):
                return self._socket.sendto(frames[0], path) > 0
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
