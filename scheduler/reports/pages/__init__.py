"""Pages that need no other file. Their data is JSON, which scripts only ever show as text."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from string import Template
from typing import Literal

_SCRIPTS = {
    "report": ("dom", "breakdown", "timeline", "roofline", "graph", "report"),
    "live": ("dom", "breakdown", "timeline", "chat", "live"),
}


def page(name: Literal["report", "live"], data: object) -> str:
    style = _read("style.css")
    script = "\n".join(['"use strict";', *(_read(f"{part}.js") for part in _SCRIPTS[name])])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; connect-src 'self'; form-action 'none'; base-uri 'none'"
    )
    # Without "<", nothing in the data can end its element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_read("page.html")).substitute(
        policy=policy, style=style, script=script, data=text
    )


@cache
def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
