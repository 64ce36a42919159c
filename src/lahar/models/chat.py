"""Chat templates. They come with the checkpoint, so they run in jinja2's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from lahar.protocol.errors import ModelError

if TYPE_CHECKING:
    import jinja2

# Templates may mark the assistant's text for training. The mark changes nothing in the output.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like."""
    tool_source: str | None = None
    """Some checkpoints keep a second template, for conversations with tools."""

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        return ChatTemplate(self.tool_source, self.special_tokens) if self.tool_source else self

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: object,
    ) -> str:
        try:
            return (self.for_tools if tools else self)._compiled.render(
                self.special_tokens,
                messages=list(messages),
                tools=tools,
                documents=None,
                add_generation_prompt=True,
                **options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ModelError(f"the model's chat template failed: {error}") from None

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        return environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", self.source))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
