"""Hermes and Qwen: `<tool_call>{"name": NAME, "arguments": {…}}</tool_call>`."""

from lahar.models.formats.json_calls import JsonFormat


class Hermes(JsonFormat):
    signs = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    start = "\n"
    separator = "\n</tool_call>\n<tool_call>\n"
    end = "\n</tool_call>"
    after = "</tool_call>"

    @classmethod
    def is_taught_by(cls, template: str) -> bool:
        return super().is_taught_by(template) and "<arg_key>" not in template
