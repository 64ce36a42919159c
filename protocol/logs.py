"""Service logs. They go to stderr, and leave the application's own logging settings alone."""

import logging
import math
import sys
import time
from collections.abc import Callable
from typing import TypeAlias

import structlog

Logger: TypeAlias = structlog.typing.FilteringBoundLogger


def stderr_logger(*, quiet: bool = False) -> Logger:
    """`quiet` keeps only warnings and errors."""
    renderer = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        # Names come from users, and must not forge lines or steer the terminal.
        repr_native_str=True,
        exception_formatter=structlog.dev.plain_traceback,
    )
    logger: Logger = structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.WARNING if quiet else logging.INFO
        ),
        context_class=dict,
    )
    return logger


class Throttled:
    """Logs at most once a second, so that a peer's garbage cannot fill a disk."""

    def __init__(self, write: Callable[..., object]) -> None:
        self._write = write
        self._quiet_until = -math.inf
        self._skipped = 0

    def __call__(self, event: str, **fields: object) -> None:
        if time.perf_counter() < self._quiet_until:
            self._skipped += 1
            return
        self._write(event, **fields, **({"skipped": self._skipped} if self._skipped else {}))
        self._quiet_until, self._skipped = time.perf_counter() + 1, 0
