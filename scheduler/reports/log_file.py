"""The file behind a timing log. Every call here may block."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_MAX_PROGRAMS_REMEMBERED = 256


class Line(NamedTuple):
    event: str
    program: int
    text: bytes


class LogFile:
    """Each file can be read alone: a program's `placed` and `recorded` lines precede its steps."""

    def __init__(self, path: Path, *, append: bool, max_bytes: int | None, backups: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.dropped = 0
        self._path = path
        self._file = io.FileIO(path, "a" if append else "w")
        # A pipe or a device has nothing to rotate.
        self._max_bytes = max_bytes if path.is_file() else None
        self._backups = backups
        self._size = path.stat().st_size
        self._is_mid_line = bool(self._size) and _last_byte(path) != b"\n"
        self._preambles: dict[int, list[bytes]] = {}
        self._introduced: set[int] = set()
        self._repeated_bytes = 0

    def close(self) -> None:
        self._file.close()

    def write(self, lines: Sequence[Line]) -> None:
        """Counts the lines that a failure loses, and then raises it."""
        written = 0
        try:
            while written < len(lines):
                if self._is_full(self._size):
                    self._rotate()
                chunk, taken = bytearray(), 0
                for line in lines[written:]:
                    chunk += self._introduced_text(line)
                    taken += 1
                    if self._is_full(self._size + len(chunk)):
                        break
                self._write_whole(chunk)
                written += taken
        except OSError:
            self.dropped += len(lines) - written
            for line in lines[written:]:
                self._remember(line)
            self._introduced.clear()
            self._repeated_bytes = 0
            raise

    def _is_full(self, size: int) -> bool:
        """A file that its repeated lines alone could fill would be rotated at every step."""
        return self._max_bytes is not None and size >= max(
            self._max_bytes, 2 * self._repeated_bytes
        )

    def _introduced_text(self, line: Line) -> bytes:
        is_known = line.program in self._introduced or line.event == "placed"
        preamble = b"" if is_known else b"".join(self._preambles.get(line.program, ()))
        self._introduced.add(line.program)
        self._repeated_bytes += len(preamble)
        self._remember(line)
        return preamble + line.text

    def _remember(self, line: Line) -> None:
        preamble = self._preambles.pop(line.program, [])
        if line.event == "placed":
            preamble = []
        if line.event in ("placed", "recorded") and line.text not in preamble:
            preamble.append(line.text)
        self._preambles[line.program] = preamble
        if len(self._preambles) > _MAX_PROGRAMS_REMEMBERED:
            del self._preambles[idlest := next(iter(self._preambles))]
            self._introduced.discard(idlest)

    def _write_whole(self, chunk: bytearray) -> None:
        # A line that a crash or a full disk cut must not swallow the next event.
        rest = memoryview(b"\n" + chunk if self._is_mid_line else chunk)
        while rest:
            count = self._file.write(rest)
            self._size += count
            self._is_mid_line = rest[count - 1] != ord("\n")
            rest = rest[count:]

    def _rotate(self) -> None:
        older = (Path(f"{self._path}.{number}") for number in range(1, self._backups + 1))
        names = [self._path, *older]
        self._file.close()  # Windows does not rename an open file.
        names[-1].unlink(missing_ok=True)
        for number in reversed(range(self._backups)):
            if names[number].exists():
                names[number].replace(names[number + 1])
        self._file = io.FileIO(self._path, "a")
        self._size, self._repeated_bytes, self._is_mid_line = 0, 0, False
        self._introduced.clear()


def _last_byte(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-1, io.SEEK_END)
        return file.read(1)
