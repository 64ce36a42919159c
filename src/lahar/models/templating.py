"""Runs a checkpoint's Jinja template as transformers does, within limits on its time and size."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lahar.protocol.errors import ModelError

MAX_SECONDS = 3
MAX_CHARACTERS = 2**25

_MAX_POWER_BITS = 2**12
# Templates may mark the assistant's text for training. The mark changes nothing in the output.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

_deadline: ContextVar[float] = ContextVar("deadline")


def render(source: str, variables: Mapping[str, object]) -> str:
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        pieces, length = [], 0
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            _check_length(length := length + len(piece))
        return "".join(pieces)
    except Exception as error:  # A template is a program, and can raise anything.
        reason = "it ran out of memory" if isinstance(error, MemoryError) else error
        raise ModelError(f"the model's chat template failed: {reason}") from None


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case ("*", Sized() as many, int(times)) | ("*", int(times), Sized() as many):
                _check_length(len(many) * times)
            case "+", Sized(), Sized():
                _check_length(len(left) + len(right))
            case "**", int(), int() if left.bit_length() * right > _MAX_POWER_BITS:
                raise ValueError("it computes too large a power")
        return super().call_binop(context, operator, left, right)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters.update(tojson=_to_json, timed=_timed)
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    tree = environment.parse(_GENERATION_TAG.sub(r"\1\2with\3", source))
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree)


def _timed(items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _check_time()
        yield item


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise ValueError(f"it ran for longer than the limit of {MAX_SECONDS} s")


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise ValueError(f"it wrote more than the limit of {MAX_CHARACTERS:,} characters")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
