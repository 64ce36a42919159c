"""Chat templates. They turn a conversation into a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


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
        from lahar.models.templating import render

        variables = {"messages": list(messages), "tools": tools, "documents": None}
        template = self.for_tools if tools else self
        return render(
            template.source,
            {**self.special_tokens, **variables, "add_generation_prompt": True, **options},
        )
