"""Reads turns from a terminal or a pipe, for a trio task that runs in another thread.

Line editing and Ctrl-C work only in the main thread, and a local scheduler must not stop meanwhile.
"""

import queue
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType

import trio
from anyio.from_thread import start_blocking_portal

from lahar.cli.stdin import stdin_lines
from lahar.protocol.system import TERMINATION

# On Windows, Ctrl-C does not interrupt a wait for a lock.
_POLL_S = 0.1


class Terminal:
    def __init__(self) -> None:
        self.is_interactive = bool(sys.stdin and sys.stdin.isatty())
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._to_task, self._lines = trio.open_memory_channel[str | None](1)
        self._stop_answer: Callable[[], None] | None = None

    def run(self, task: Callable[[], Awaitable[None]]) -> None:
        lines = _typed_lines() if self.is_interactive else stdin_lines()
        with (
            # SIGTERM unwinds the command as Ctrl-C does, so that its reports are written.
            _handling(TERMINATION, lambda number, _: sys.exit(128 + number)),
            start_blocking_portal("trio") as portal,
            _handling(signal.SIGINT, self._interrupt) if self.is_interactive else nullcontext(),
        ):
            running = portal.start_task_soon(task)
            running.add_done_callback(lambda _: self._wanted.put(False))
            while True:
                with suppress(queue.Empty):
                    if not self._wanted.get(timeout=_POLL_S):
                        return running.result()
                    portal.call(self._to_task.send_nowait, next(filter(str.strip, lines), None))

    async def next_line(self) -> str | None:
        """The next that is not blank, or None at the end."""
        self._wanted.put(True)
        line = await self._lines.receive()
        # Until now, a Ctrl-C was meant for the answer that had just ended.
        self._stop_answer = None
        return line

    @contextmanager
    def answering(self) -> Iterator[None]:
        """At a terminal, Ctrl-C ends this block and not the command."""
        with trio.CancelScope() as answer:
            token = trio.lowlevel.current_trio_token()
            self._stop_answer = partial(token.run_sync_soon, answer.cancel)
            yield

    def _interrupt(self, *_: object) -> None:
        """It runs between any two lines of `run`, where an exception could end the chat."""
        if not (stop_answer := self._stop_answer):
            raise KeyboardInterrupt
        stop_answer()


@contextmanager
def _handling(number: int, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def _ask(prompt: str) -> str:
    """`input` would write its prompt into a redirected stdout."""
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and a history)
    while True:
        try:
            with _handling(signal.SIGINT, signal.default_int_handler):
                line = _ask("> ")
                while line.endswith("\\"):
                    line = f"{line[:-1]}\n{_ask('  ')}"
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:  # Often meant for an answer that has only just ended.
            print("\nCtrl-D ends the chat.", file=sys.stderr)
        else:
            yield line
