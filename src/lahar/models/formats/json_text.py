"""JSON from a client or a model, which may be nested without end."""

import json
from typing import Any, NoReturn

MAX_DEPTH = 64


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels")


def read_json(text: str | bytes | bytearray) -> Any:
    try:
        document = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise TooDeepError from None
    level = [document]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
            if isinstance(child, dict | list)
        ]
        if not level:
            return document
    raise TooDeepError


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
