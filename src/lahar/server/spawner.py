"""Starts each sandbox as a new Python, on systems that cannot safely fork.

One takes a second or two to start, so the next is always made ready ahead. The front end keeps it
to its budget, by looking at what it has used while it waits for an answer.
"""

import faulthandler
import math
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress

import psutil
import trio

from lahar.protocol import system
from lahar.protocol.errors import LaharError
from lahar.server.confinement import CLOCK_FACTOR, Budget, answer_calls

_LOOK_EVERY_S = 0.02


class _Spawned:
    def __init__(self, process: trio.Process) -> None:
        assert process.stdin
        assert process.stdout
        self.stream = trio.StapledStream(process.stdin, process.stdout)
        self._process, self._meter = process, psutil.Process(process.pid)
        self._seconds = self._most_seconds = self._most_bytes = math.inf

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def begin(self, budget: Budget | None) -> None:
        with suppress(psutil.Error):
            seconds, held_bytes = self._used()
            if budget:
                self._seconds = budget.seconds
                self._most_bytes = held_bytes + budget.mebibytes * 2**20
            self._most_seconds = seconds + self._seconds

    async def receive_some(self, count: int) -> bytes | bytearray:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._police)
            try:
                return await self.stream.receive_some(count)
            except trio.BrokenResourceError:
                return b""
            finally:
                nursery.cancel_scope.cancel()

    def kill(self) -> None:
        self._process.kill()

    async def _police(self) -> None:
        with suppress(psutil.Error):
            while True:
                await trio.sleep(_LOOK_EVERY_S)
                seconds, held_bytes = self._used()
                if seconds > self._most_seconds or held_bytes > self._most_bytes:
                    self.kill()

    def _used(self) -> tuple[float, int]:
        return sum(self._meter.cpu_times()[:2]), self._meter.memory_info().rss


class Spawner:
    """Each sandbox calls `make_resident`, which must pickle."""

    is_alive = True

    def __init__(self, make_resident: Callable[[], object]) -> None:
        self._recipe = pickle.dumps(make_resident)
        self._offers, self._ready = trio.open_memory_channel[_Spawned](0)

    async def start(self) -> _Spawned:
        while not (sandbox := await self._ready.receive()).is_alive:
            pass
        return sandbox

    async def run(self) -> None:
        while True:
            options = system.child_options(__name__, env=os.environ)
            sandbox = _Spawned(await trio.lowlevel.open_process(options.pop("args"), **options))
            with suppress(trio.BrokenResourceError):
                await sandbox.stream.send_all(self._recipe)
            if not await sandbox.receive_some(1):
                raise LaharError("a sandbox could not start")
            await self._offers.send(sandbox)

    def close(self) -> None:
        """Each ends when its stdin closes, or at the latest when its clock runs out."""


class _OwnLimits:
    def set_timers(self, seconds: float) -> None:
        """This watchdog is a thread that needs no GIL."""
        faulthandler.cancel_dump_traceback_later()
        if seconds:
            faulthandler.dump_traceback_later(CLOCK_FACTOR * seconds, exit=True)

    def cap_memory(self, more_bytes: int) -> None:
        """The front end does."""

    def peak_bytes(self) -> int:
        return psutil.Process().memory_info().rss


def main() -> None:
    calls = system.taken_from(sys.stdin.fileno(), "r")
    answers = system.taken_from(sys.stdout.fileno(), "w")
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        resident = pickle.load(calls)()
        os.write(answers.fileno(), b".")
        answer_calls(calls, answers, resident, _OwnLimits())


if __name__ == "__main__":
    main()
