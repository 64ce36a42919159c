"""Lahar's own format, for templates that have no calls that it knows. The prompt describes it."""

import json
from collections.abc import Sequence

from lahar.models.formats.hermes import Hermes
from lahar.models.formats.history import Message, alternating, as_object, calls_in

_INSTRUCTIONS = """\
You can call these functions:

{functions}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter's name": "its value"}}}}
</tool_call>
Its result will come between <tool_response> tags. If you need no function, answer as usual."""


class Prompted(Hermes):
    """Calls and results are plain turns, so any template can show them."""

    def history(self, messages: list[Message]) -> list[Message]:
        return alternating([*map(self._as_text, messages)])

    def introduced(self, messages: list[Message], tools: Sequence[Message]) -> list[Message]:
        """The conversation, with the tools described after its system prompt."""
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = {"role": "system", "content": _INSTRUCTIONS.format(functions=functions)}
        at = int(messages[0]["role"] == "system")
        return alternating([*messages[:at], system, *messages[at:]])

    def _as_text(self, message: Message) -> Message:
        if message["role"] == "tool":
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            return {"role": "user", "content": content}
        texts = [message["content"], *(self._spelt(each["function"]) for each in calls_in(message))]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, texts))}

    def _spelt(self, function: Message) -> str:
        call = {"name": function["name"], "arguments": as_object(function["arguments"])}
        return f"{self.opener}{self.start}{json.dumps(call, ensure_ascii=False)}{self.end}"
