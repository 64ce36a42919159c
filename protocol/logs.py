"""Service logs. They go to stderr, and leave the application's own logging settings alone."""

import logging
import sys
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
