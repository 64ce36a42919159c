"""`timing.jsonl`: one timing event a line."""

import json
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.timing import VERSION, RequestTimed, StepTimed, TimingEvent
from lahar.scheduler.reports.log_file import Line, LogFile

MAX_LINE_BYTES = 2**26
MAX_BACKLOG_BYTES = 16 * 2**20

_BATCH_BYTES = 2**16
_CLOSING_S = 5
_LINE_START = b'{"event":'
_REQUEST_START = b'{"event":"request"'
_STAMP_START = b',"version":%d,"timestamp":' % VERSION
_STEP_START = re.compile(rb'\{"event": ?"step", ?"program": ?(\d{1,19}),')


class TimingLog:
    """Writes events from a thread. Those that the disk refuses, or falls behind on, are dropped.

    `on_error` is called in that thread, once for each spell of failures.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        append: bool = False,
        max_bytes: int | None = None,
        backups: int = 0,
        on_error: Callable[[OSError], object] | None = None,
    ) -> None:
        # structlog is slow to import, and commands that only read reports never need it.
        import structlog

        try:
            self._file = LogFile(Path(path), append=append, max_bytes=max_bytes, backups=backups)
        except OSError as error:
            raise LaharError(f"cannot write {path}: {error.strerror}") from None
        stamp = structlog.processors.TimeStamper(fmt="iso", utc=True)
        self._render = structlog.BoundLogger(structlog.ReturnLogger(), [stamp, _as_line], {}).info
        self._on_error = on_error
        self._batch: list[Line] = []
        self._batches: queue.SimpleQueue[list[Line] | None] = queue.SimpleQueue()
        # Each counter has one writer, so none needs a lock.
        self._refused = self._taken_bytes = self._flushed_bytes = self._done_bytes = 0
        self._thread = threading.Thread(target=self._drain, name="timing log", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._file.dropped

    def write(self, event: TimingEvent | RequestTimed) -> None:
        # Later steps cannot be read without the other events, so those get more room.
        room = MAX_BACKLOG_BYTES * (1 if event.event in ("step", "request") else 2)
        if self._taken_bytes - self._done_bytes >= room:
            self._refused += 1
            return
        text = self._render(**vars(event), version=VERSION)
        self._batch.append(Line(event.event, event.program, text))
        self._taken_bytes += len(text)
        if self._taken_bytes - self._flushed_bytes >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Hands the events so far to the thread, without waiting for it."""
        if self._batch:
            self._batches.put(self._batch)
            self._batch, self._flushed_bytes = [], self._taken_bytes

    def close(self) -> None:
        self.flush()
        self._batches.put(None)
        self._thread.join(_CLOSING_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drain(self) -> None:
        is_failing = False
        while batch := self._batches.get():
            try:
                self._file.write(batch)
                is_failing = False
            except OSError as error:
                if self._on_error and not is_failing:
                    self._on_error(error)
                is_failing = True
            self._done_bytes += sum(len(line.text) for line in batch)
        self._file.close()


def _as_line(_logger: object, _method: str, fields: Mapping[str, Any]) -> bytes:
    """Every line starts alike, which is how the reader knows a cut one."""
    return to_json({"event": fields["event"], **fields}) + b"\n"


def read_timing_log(path: str | PathLike[str]) -> Iterator[TimingEvent]:
    """Streams the events that reports need, skipping lines that a crash cut. Others raise."""
    events: TypeAdapter[TimingEvent] = TypeAdapter(TimingEvent)
    for number, line in enumerate(_lines(path), 1):
        if line.startswith(_REQUEST_START):
            continue
        if event := _parse_as_written(line) or _parse(events, line, f"{path}, line {number},"):
            yield event


def steps_by_program(path: str | PathLike[str]) -> dict[int, int]:
    """The last to run a step comes last. It parses only the start of each line, which is quick."""
    counts: dict[int, int] = {}
    for found in filter(None, map(_STEP_START.match, _lines(path))):
        program = int(found[1])
        counts[program] = counts.pop(program, 0) + 1
    return counts


def _lines(path: str | PathLike[str]) -> Iterator[bytes]:
    try:
        with Path(path).open("rb") as file:
            yield from iter(partial(file.readline, MAX_LINE_BYTES), b"")
    except OSError as error:
        raise LaharError(f"cannot read {path}: {error.strerror}") from None


def _parse_as_written(line: bytes) -> StepTimed | None:
    """A step as Lahar wrote it, which takes a third of the time. `_parse` judges all others."""
    is_whole_step = line.startswith(b'{"event":"step"') and line.endswith(b'Z"}\n')
    if is_whole_step and (end := line.rfind(_STAMP_START)) > 0:
        with suppress(ValidationError):
            return StepTimed.model_validate_json(line[:end] + b"}")
    return None


def _parse(events: TypeAdapter[TimingEvent], line: bytes, where: str) -> TimingEvent | None:
    if len(line) >= MAX_LINE_BYTES:
        raise LaharError(f"{where} is too long to be a timing event")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        if _was_cut(line):
            return None
        raise LaharError(f"{where} is not JSON") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("version"), int):
        raise LaharError(f"{where} is not a timing event")
    if (version := fields.pop("version")) != VERSION:
        raise LaharError(f"{where} has format version {version}; this Lahar reads {VERSION}")
    fields.pop("timestamp", None)
    try:
        return events.validate_python(fields)
    except ValidationError as error:
        raise LaharError(f"{where} is not a timing event: {explain(error)}") from None


def _was_cut(line: bytes) -> bool:
    """Appending after a crash leaves a cut line in mid-file. A power cut can pad it with zeros."""
    return _LINE_START.startswith(line.rstrip(b"\0\r\n")[: len(_LINE_START)])
