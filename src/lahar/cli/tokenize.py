"""`lahar tokenize`."""

import json

from lahar.cli import options
from lahar.cli.stdin import read_stdin
from lahar.models.model import load_tokenizer


def tokenize(source: options.ModelSource) -> None:
    """Turn the text on stdin into a JSON list of token ids, adding no special tokens."""
    tokenizer = load_tokenizer(source)
    print(json.dumps(tokenizer.encode(read_stdin(), add_special=False)))
