"""A checkpoint's second template, for conversations with tools."""

import json

import pytest

from lahar.models import Model
from support.answers import Chat
from support.models import folder_to_gguf, tiny_checkpoint

PLAIN = "plain {{ messages[0].content }}"
CALLING = (
    "<tool_call> {{ tools[0].function.name }}{{ tools[0].function.description }} "
    "{{ messages[0].content }}"
)
TOOLS = [{"type": "function", "function": {"name": "time"}}]


def in_files(folder):
    (folder / "chat_template.jinja").write_text(PLAIN)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(CALLING)
    return folder


def in_the_config(folder):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    path = folder / "tokenizer_config.json"
    named = [{"name": "tool_use", "template": CALLING}, {"name": "default", "template": PLAIN}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": named}))
    return folder


def in_a_gguf(folder):
    metadata = {"tokenizer.chat_template": PLAIN, "tokenizer.chat_template.tool_use": CALLING}
    return folder_to_gguf(folder, folder / "tiny.gguf", metadata=metadata)


@pytest.mark.parametrize("store", [in_files, in_the_config, in_a_gguf])
def test_it_renders_and_reads_only_requests_with_tools(tmp_path, store):
    tiny_checkpoint(tmp_path / "tiny")
    model = Model(store(tmp_path / "tiny"))

    def planned(**fields):
        chat = Chat(model, **fields)
        return chat.prompt, chat.parser

    assert planned() == planned(tools=TOOLS, tool_choice="none") == ("plain hello", None)
    prompt, parser = planned(tools=TOOLS)
    assert prompt == "<tool_call> time hello"
    text, (call,) = parser.push('<tool_call>{"name": "time", "arguments": {}}', is_last=True)
    assert (text, call.name, call.arguments) == ("", "time", "{}")
