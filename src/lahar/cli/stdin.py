"""Text on stdin, which every command reads alike."""

import codecs
import io
import json
import sys
from collections.abc import Iterator
from itertools import chain
from typing import cast

from lahar.protocol.errors import LaharError

_MAX_BYTES = 16 * 2**20


def read_stdin() -> str:
    """In UTF-8 or UTF-16, with or without a BOM. Line ends stay as they are."""
    if sys.stdin is None:
        raise LaharError("stdin is closed; pipe the text in")
    data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise LaharError("stdin is longer than the limit of 16 MiB; split it")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise LaharError(f"stdin is not UTF-8 at byte {error.start:,}; convert it") from None


def stdin_lines() -> Iterator[str]:
    """Each as soon as it has come, without its end."""
    if sys.stdin is None:
        raise LaharError("stdin is closed; pipe the text in")
    source = cast(io.BufferedIOBase, sys.stdin.buffer)
    first = source.read1()
    chunks = chain([first], iter(source.read1, b""))
    rest = ""
    try:
        for text in codecs.iterdecode(chunks, json.detect_encoding(first)):
            *lines, rest = (rest + text).split("\n")
            yield from (line.removesuffix("\r") for line in lines)
            if len(rest) > _MAX_BYTES:
                raise LaharError("a line of stdin is longer than the limit of 16 MiB; split it")
    except UnicodeDecodeError:
        raise LaharError("stdin is not UTF-8; convert it") from None
    yield rest
