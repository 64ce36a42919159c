"""The ways in which models write tool calls."""

import re
from dataclasses import dataclass
from functools import cached_property

MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
"""Each is a special token in some vocabularies, and plain text in others."""


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `opener`, `start`, each call with `separator` between, then `end`."""

    opener: str
    start: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    separator: str | None = None
    """None if a turn holds only one call."""
    end: str = ""
    may_be_bare: bool = False
    """Whether a call can begin the answer without the opener."""
    unopened: str | None = None
    """What begins a call anywhere in the text, in place of `opener` and `start`."""
    has_short_ids: bool = False
    """Whether the template insists on ids of nine letters and digits."""
    before: str = ""
    """A pattern for what models write between the opener and a call's first brace."""
    after: str = ""
    """A pattern for what they write after its last."""

    @cached_property
    def tail(self) -> re.Pattern[str]:
        return re.compile(rf"\s*+(?:{self.after})?\s*+")

    @cached_property
    def lead(self) -> re.Pattern[str]:
        """All that comes before a call's first brace, from the opener or from the last call."""
        return re.compile(rf"{self.tail.pattern}(?:{re.escape(self.opener)})?\s*+{self.before}\s*+")


HERMES = CallFormat(
    "<tool_call>",
    start="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    after="</tool_call>",
)
XML = CallFormat(
    "<tool_call>",
    start="\n<function=",
    call="NAME>\nARGUMENTS</function>",
    separator="\n</tool_call>\n<tool_call>\n<function=",
    end="\n</tool_call>",
    unopened="<function=",
)
"""Qwen3-Coder's. Its arguments are not JSON, but one element for each parameter."""
LLAMA = CallFormat(
    "<|python_tag|>", call='{"name": "NAME", "parameters": ARGUMENTS}', may_be_bare=True, after=";"
)
MISTRAL = CallFormat(
    "[TOOL_CALLS]",
    start="[",
    separator=", ",
    end="]",
    has_short_ids=True,
    before=r"[\[,]?",
    after=r"\]",
)
MISTRAL_NAMED = CallFormat(
    "[TOOL_CALLS]",
    call="NAME[ARGS]ARGUMENTS",
    separator="[TOOL_CALLS]",
    has_short_ids=True,
    before=r"(?P<name>[\w.:/-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
)


def format_of(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model."""
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template and "<arg_key>" not in template:
        return XML if "<function=" in template else HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA
    return None
