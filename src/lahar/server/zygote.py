"""A process that forks sandboxes, so that each starts at once with the vocabulary loaded.

The front end cannot fork them itself once it has threads. Linux holds each to its budget.
"""

import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil
import trio

from lahar.server.confinement import CLOCK_FACTOR, Budget, answer_calls

assert sys.platform == "linux"

# The number of a sandbox. With a descriptor it starts one, and without it kills that one.
_ORDER = struct.Struct("=Q")
# Streams come first, yet a sandbox still gets a quarter of a core that it shares.
_NICENESS = 5


@dataclass
class _Forked:
    stream: trio.SocketStream
    _orders: socket.socket
    _number: int

    @property
    def is_alive(self) -> bool:
        """An idle one has nothing to say, so anything to read is its end."""
        return not self.stream.socket.is_readable()

    def begin(self, budget: Budget | None) -> None:
        """It sets its own limits."""

    async def receive_some(self, count: int) -> bytes | bytearray:
        return await self.stream.receive_some(count)

    def kill(self) -> None:
        self.stream.socket.close()
        with suppress(OSError):
            self._orders.sendall(_ORDER.pack(self._number))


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

    async def start(self) -> _Forked:
        self._started += 1
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._orders, [_ORDER.pack(self._started)], [theirs.fileno()])
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(ours))
        return _Forked(stream, self._orders, self._started)

    async def run(self) -> None:
        """It has nothing to do between orders."""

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
        answer_calls(calls.makefile("rb"), calls.makefile("wb"), resident, _KernelLimits())
    finally:
        os._exit(0)


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


class _KernelLimits:
    def __init__(self) -> None:
        os.nice(_NICENESS)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def set_timers(self, seconds: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, CLOCK_FACTOR * seconds)

    def cap_memory(self, more_bytes: int) -> None:
        most = psutil.Process().memory_info().vms + more_bytes
        with suppress(ValueError):  # The system's own limit is lower.
            resource.setrlimit(
                resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1])
            )

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
