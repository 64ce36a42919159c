"""Text that is safe to print, whatever names a graph holds."""

import json


def printable(text: str) -> str:
    """Spells out newlines, terminal escapes and other control characters, as `repr` does."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def json_text(value: object) -> str:
    """ASCII JSON with one line for each key, and one for each row of a table."""
    return _layout(value, "\n") + "\n"


def _layout(value: object, newline: str) -> str:
    inner = newline + "  "
    if isinstance(value, dict) and value:
        members = (f"{inner}{json.dumps(key)}: {_layout(x, inner)}" for key, x in value.items())
        return "{" + ",".join(members) + newline + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[" + ",".join(inner + json.dumps(row) for row in value) + newline + "]"
    return json.dumps(value)
