"""Where a scheduler's timing events go."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from lahar.protocol.logs import Logger
from lahar.protocol.timing import TimingEvent
from lahar.scheduler.reports.timing_log import TimingLog


class TimingOutlet:
    """A full disk costs the log, not the service."""

    def __init__(self, path: Path | None, log: Logger) -> None:
        self.listeners: list[Callable[[TimingEvent], object]] = []
        """Each gets every event, on the decode path, so none may block."""
        self._log = log
        self._file = self._open = TimingLog(path, append=True) if path else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._open:
            self._open.close()

    def emit(self, event: TimingEvent) -> None:
        for listener in self.listeners:
            listener(event)
        try:
            if self._file:
                self._file.write(event)
        except OSError as error:
            self._stop(error)

    def flush(self) -> None:
        try:
            if self._file:
                self._file.flush()
        except OSError as error:
            self._stop(error)

    def _stop(self, error: OSError) -> None:
        self._log.error("stopped writing the timing log", reason=error.strerror)
        self._file = None
