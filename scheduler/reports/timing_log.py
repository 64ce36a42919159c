"""`timing.jsonl`: one timing event a line."""

import io
import json
from collections.abc import Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Self

from pydantic import TypeAdapter, ValidationError

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.timing import VERSION, TimingEvent

MAX_LINE_BYTES = 2**26
_LINE_START = b'{"event":'


class _LineWriter:
    """A structlog logger. Unlike structlog's own, it does not flush each line."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def info(self, line: str) -> None:
        self._file.write(f"{line}\n".encode())


class TimingLog:
    """Writes events to a file through a buffer, which `flush` and `close` empty."""

    def __init__(self, path: str | PathLike[str], *, append: bool = False) -> None:
        # structlog is slow to import, and commands that only read reports never need it.
        import structlog

        try:
            self._file = _open(Path(path), append)
        except OSError as error:
            raise LaharError(f"cannot write {path}: {error.strerror}") from None
        self._logger = structlog.BoundLogger(
            _LineWriter(self._file),
            processors=[
                _event_first,
                structlog.processors.TimeStamper(fmt="iso", utc=True),
                structlog.processors.JSONRenderer(separators=(",", ":")),
            ],
            context={},
        )

    def write(self, event: TimingEvent) -> None:
        self._logger.info(**event.model_dump(), version=VERSION)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _event_first(_logger: object, _method: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Every line starts alike, which is how the reader knows a cut one."""
    return {"event": fields["event"], **fields}


def _open(path: Path, append: bool) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (append and path.is_file() and path.stat().st_size):
        return path.open("ab" if append else "wb")
    file = path.open("a+b")
    file.seek(-1, io.SEEK_END)
    # A line that a crash cut must not swallow the next event.
    if file.read(1) != b"\n":
        file.write(b"\n")
    return file


def read_timing_log(path: str | PathLike[str]) -> Iterator[TimingEvent]:
    """Streams a log's events, skipping lines that a crash cut. Raises `LaharError` on others."""
    events: TypeAdapter[TimingEvent] = TypeAdapter(TimingEvent)
    try:
        with Path(path).open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
                if event := _parse(events, line, f"{path}, line {number},"):
                    yield event
    except OSError as error:
        raise LaharError(f"cannot read {path}: {error.strerror}") from None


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
