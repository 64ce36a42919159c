"""A process that forks sandboxes, so that each starts at once with the vocabulary loaded.

The front end cannot fork them itself once it has threads.
"""

import os
import signal
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress

from lahar.server.confinement import answer_calls

# The number of a sandbox. With a descriptor it starts one, and without it kills that one.
_ORDER = struct.Struct("=Q")


class Zygote:
    """Make it before any thread starts. Each sandbox gets a copy of `resident`."""

    def __init__(self, resident: object, closing: Iterable[int] = ()) -> None:
        self._orders, theirs = socket.socketpair()
        self._started = 0
        self._pid = os.fork()
        if not self._pid:
            try:
                self._orders.close()
                nowhere = os.open(os.devnull, os.O_RDWR)
                for descriptor in closing:
                    os.dup2(nowhere, descriptor)
                _obey(theirs, resident)
            finally:
                os._exit(0)
        theirs.close()

    @property
    def is_alive(self) -> bool:
        with suppress(ChildProcessError):
            return not os.waitpid(self._pid, os.WNOHANG)[0]
        return False

    def start(self) -> tuple[int, socket.socket]:
        """A new sandbox's number, and the connection to it."""
        self._started += 1
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._orders, [_ORDER.pack(self._started)], [theirs.fileno()])
        return self._started, ours

    def kill(self, number: int) -> None:
        with suppress(OSError):
            self._orders.sendall(_ORDER.pack(number))

    def close(self) -> None:
        """Returns once it and every sandbox are gone."""
        with suppress(OSError):
            self._orders.shutdown(socket.SHUT_RDWR)
            os.waitpid(self._pid, 0)


def _obey(orders: socket.socket, resident: object) -> None:
    """A sandbox is reaped only when it is killed, so its pid cannot be another's by then."""
    pids: dict[int, int] = {}
    try:
        while (received := socket.recv_fds(orders, _ORDER.size, 1))[0]:
            (number,), descriptors = _ORDER.unpack(received[0]), received[1]
            if descriptors:
                with socket.socket(fileno=descriptors[0]) as calls, suppress(OSError):
                    pids[number] = _fork(orders, calls, resident)
            elif number in pids:
                _end(pids.pop(number))
    finally:
        for pid in pids.values():
            _end(pid)


def _fork(orders: socket.socket, calls: socket.socket, resident: object) -> int:
    if pid := os.fork():
        return pid
    try:
        orders.close()
        answer_calls(calls, resident)
    finally:
        os._exit(0)


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
