"""The scheduler's side of serving: it holds the port, and keeps a front end running."""

import os
import pickle
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

import trio

from lahar.protocol import system
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.logs import Logger
from lahar.protocol.restarts import keep_running
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler
from lahar.server.launch import FrontEndLaunch, ModelCard
from lahar.server.served_models import Opened, serve_models

BEAT_S = 0.5
_STARTING_BEATS = 240
_HEAD_START_S, _ENDING_S = 0.75, 2
_LONGEST_RESTART_PAUSE_S = 2
_ENVIRONMENT = {
    # A front end forks, so it must start no threads.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Out of memory, a Rust library deadlocks if it tries to print a backtrace.
    "RUST_BACKTRACE": "0",
}


async def host(
    scheduler: Scheduler, opened: Opened, config: SchedulerConfig, log: Logger, *, must_load: bool
) -> None:
    """Runs until it is cancelled.

    With `must_load`, an only model whose first load fails is an error, not a reason to wait.
    """
    with listening(config.host, config.port) as listener, sole_error():
        log.info(f"the API is at {_url_of(listener)}/v1, and the live page at {_url_of(listener)}/")
        async with trio.open_nursery() as nursery:
            serve_models(nursery, scheduler, [*opened.models.values()], config, log, must_load)

            @cache
            def launch() -> bytes:
                cards = [ModelCard.of(m, config, source) for source, m in opened.models.items()]
                link = scheduler.address, scheduler.key.text if scheduler.key else None
                return pickle.dumps(FrontEndLaunch(cards, opened.problems, config, *link))

            async def launch_after_placing() -> bytes:
                """Building a tokenizer would slow the planning, which the weights wait for."""
                with trio.move_on_after(_HEAD_START_S if len(config.models) == 1 else 0):
                    await scheduler.wait_for_a_program()
                return await trio.to_thread.run_sync(launch, abandon_on_cancel=True)

            run = partial(_run_front_end, launch_after_placing, listener, config.worker_timeout_s)
            await keep_running(run, None, log, "the front end", _LONGEST_RESTART_PAUSE_S)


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


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _run_front_end(
    launch: Callable[[], Awaitable[bytes]], listener: socket.socket, timeout_s: float
) -> str:
    """Returns why it ended. It ends by itself when its stdin closes, however this process does."""
    options = system.child_options("lahar.server", env=os.environ | _ENVIRONMENT)
    process = await trio.lowlevel.open_process(
        options.pop("args"), **options, **system.inheriting(listener)
    )
    assert process.stdin
    assert process.stdout
    try:
        pickled = await launch()  # Meanwhile it imports.
        with trio.move_on_after(_STARTING_BEATS * BEAT_S), suppress(trio.BrokenResourceError):
            await process.stdin.send_all(pickled)
            await process.stdin.send_all(pickle.dumps(system.shared_with(listener, process.pid)))
        if await _falls_silent(process.stdout, timeout_s):
            return f"it was silent for {timeout_s:g} s"
        return f"its status was {await process.wait()}"
    finally:
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            with trio.move_on_after(_ENDING_S):
                await process.wait()
            process.kill()
            await process.wait()
            await process.stdout.aclose()


async def _falls_silent(beats: trio.abc.ReceiveStream, timeout_s: float) -> bool:
    """False if it ends. Missed beats are counted, so a suspended machine blames nobody."""
    spare = float(_STARTING_BEATS)
    while (spare := spare - 1) >= 0:
        with trio.move_on_after(BEAT_S):
            if not await beats.receive_some():
                return False
            spare = timeout_s / BEAT_S + 1
    return True
