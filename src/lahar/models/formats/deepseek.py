"""DeepSeek-V3.1: a name and JSON, between tags. V3 and R1 put the JSON in a Markdown fence."""

import json
import re
from typing import ClassVar

from lahar.models.formats.history import Message, with_arguments
from lahar.models.formats.json_calls import JsonFormat
from lahar.models.formats.lark import Lark
from lahar.models.formats.offer import Offer
from lahar.models.formats.reasoning import Reasoning

_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_NAME = r"(?P<name>[\w.:/-]+)"


class DeepSeek(JsonFormat):
    signs: ClassVar[tuple[str, ...]] = (_CALLS, _SEPARATOR)
    tags = (_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR)
    opener = _CALLS
    start = _CALL
    call = f"NAME{_SEPARATOR}ARGUMENTS"
    separator = _END_CALL + _CALL
    end = _END_CALL + _END_CALLS
    before = f"{_CALL}{_NAME}{_SEPARATOR}"
    after = rf"(?:```)?\s*{_END_CALL}\s*(?:{_END_CALLS})?"

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._takes_objects = bool(re.search(r"arguments\W{0,4}\|\s*tojson", template))

    @classmethod
    def is_taught_by(cls, template: str) -> bool:
        """Some templates write earlier calls, but never show the model its tools."""
        return super().is_taught_by(template) and bool(re.search(r"\btools\b", template))

    def history(self, messages: list[Message]) -> list[Message]:
        return messages if self._takes_objects else [with_arguments(m, _as_text) for m in messages]

    def grammar(self, lark: Lark, offer: Offer, reasoning: Reasoning | None) -> str:
        # The tags begin alike. Forced to write that beginning, a model could use neither's token.
        lark.options["no_forcing"] = True
        return super().grammar(lark, offer, reasoning)


class DeepSeekFenced(DeepSeek):
    signs = (_CALLS, _SEPARATOR, "```json")
    call = f"function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```"
    separator = f"{_END_CALL}\n{_CALL}"
    before = rf"{_CALL}function{_SEPARATOR}{_NAME}\s*```json"


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
