"""Where a scheduler's timing events go."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from lahar.protocol.logs import Logger
from lahar.protocol.timing import RequestTimed, TimingEvent
from lahar.scheduler.reports.timing_log import TimingLog


class TimingOutlet:
    """A full or slow disk costs events, which are counted, and never stalls the service."""

    def __init__(
        self, path: Path | None, log: Logger, *, max_bytes: int | None = None, backups: int = 0
    ) -> None:
        self.listeners: list[Callable[[TimingEvent], object]] = []
        """Each gets every event, on the decode path, so none may block."""
        self._log = log
        self._file: TimingLog | None = None
        if path:
            self._file = TimingLog(
                path, append=True, max_bytes=max_bytes, backups=backups, on_error=self._complain
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
        if self.dropped:
            self._log.warning("the timing log is incomplete", dropped=self.dropped)

    @property
    def dropped(self) -> int:
        """Events that did not reach the log."""
        return self._file.dropped if self._file else 0

    def emit(self, event: TimingEvent) -> None:
        for listener in self.listeners:
            listener(event)
        self.write(event)

    def write(self, event: TimingEvent | RequestTimed) -> None:
        """To the file alone."""
        if self._file:
            self._file.write(event)

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def _complain(self, error: OSError) -> None:
        self._log.error("cannot write the timing log, so events are dropped", reason=error.strerror)
