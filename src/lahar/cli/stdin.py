"""Text on stdin, which every command reads alike."""

import json
import sys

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
