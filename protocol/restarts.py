"""Runs a process again when it fails."""

from collections.abc import Awaitable, Callable

import trio

from lahar.protocol.logs import Logger

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0


async def keep_running(
    run: Callable[[], Awaitable[str | None]],
    name: str | None,
    log: Logger,
    what: str = "a worker",
    longest_pause_s: float = _LONGEST_PAUSE_S,
) -> None:
    """Until `run` gives no reason for its end. One that keeps failing waits longer each time."""
    pause_s, named = _FIRST_PAUSE_S, {"name": name} if name else {}
    while True:
        started = trio.current_time()
        if (reason := await run()) is None:
            return
        if trio.current_time() - started > longest_pause_s:
            pause_s = _FIRST_PAUSE_S
        log.warning(f"{what} exited; restarting it", **named, reason=reason, after_s=pause_s)
        await trio.sleep(pause_s)
        pause_s = min(2 * pause_s, longest_pause_s)
