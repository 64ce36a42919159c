"""`lahar tokenize`."""

import json
import sys

from lahar.cli import options
from lahar.models.model import load_tokenizer
from lahar.protocol.errors import LaharError

_MAX_BYTES = 2**24


def tokenize(source: options.ModelSource) -> None:
    """Turn the text on stdin into a JSON list of token ids, adding no special tokens."""
    tokenizer = load_tokenizer(source)
    # Bytes, because text mode would rewrite line ends.
    data = sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_BYTES:
        raise LaharError("stdin is longer than the limit of 16 MiB; split it")
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise LaharError(f"stdin is not UTF-8 at byte {error.start:,}; convert it") from None
    print(json.dumps(tokenizer.encode(text, add_special=False)))
