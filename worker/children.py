"""Workers as child processes."""

import os
import subprocess
from contextlib import suppress
from typing import Self

import trio

from lahar.protocol.keys import Key
from lahar.protocol.messages import Register
from lahar.protocol.values import Count, Frozen
from lahar.worker import standby
from lahar.worker.config import WorkerConfig


class WorkerLaunch(Frozen):
    """What a child is told, on the line of its stdin that follows the key."""

    config: WorkerConfig
    turn: Count = 0
    siblings: Count = 1
    folder: str | None = None
    """The private folder of the scheduler, if that is the parent."""
    measures: bool = True
    ample_bytes: Count | None = None
    """With this much memory free, it skips measuring its speed."""


class Child:
    """A worker that can be run again. Leaving the block kills it."""

    def __init__(self, launch: WorkerLaunch, key: Key | None) -> None:
        self.gave_up = False
        """Whether it last ended with a reason of its own, and not by a crash or a signal."""
        self._launch = launch
        self._key = key
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._process = self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None

    def kill_if(self, registration: Register) -> None:
        """Ends it, if it is the worker that registered so."""
        ours = self._process and (self._launch.config.name, self._process.pid)
        if self._process and ours == (registration.name, registration.pid):
            self._process.kill()

    async def run(self) -> str | None:
        """Waits for it to end. Returns why it did, or None if it was drained."""
        process = self._process = self._process or self._start()
        assert process.stdout
        said = await trio.to_thread.run_sync(process.stdout.read, abandon_on_cancel=True)
        status = await trio.to_thread.run_sync(process.wait, abandon_on_cancel=True)
        self.__exit__()
        self.gave_up = bool(said)
        exited = f"worker {self._launch.config.name!r} exited with status {status}"
        return (said.decode(errors="replace").strip() or exited) if status else None

    def _start(self) -> subprocess.Popen[bytes]:
        process = standby.take()
        assert process.stdin
        orders = f"{self._key.text if self._key else ''}\n{self._launch.model_dump_json()}\n"
        with suppress(OSError):  # `run` tells why it has ended.
            os.write(process.stdin.fileno(), orders.encode())
        return process
