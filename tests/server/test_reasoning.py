"""Reasoning, apart from the answer, with and without a grammar."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from lahar.models import Model
from lahar.models.formats.reasoning import Reasoning, ReasoningParser
from support.answers import Chat
from support.models import tokenizer_of
from support.servers import FAMILIES, HELLO, calling_checkpoint, serving
from support.texts import cut

TOOLS = [{"type": "function", "function": {"name": "time", "strict": True}}]
SEVEN = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
OPEN, OFF = ({"chat_template_kwargs": {"enable_thinking": flag}} for flag in (True, False))
CALLS = {
    "hermes": '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>',
    "xml": "<tool_call>\n<function=time>\n</function>\n</tool_call>",
    "llama": '{"name": "time", "parameters": {}}',
    "mistral": '[TOOL_CALLS][{"name": "time", "arguments": {}}]',
    "mistral-named": "[TOOL_CALLS]time[ARGS]{}",
}
SWITCH = (
    "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}"
    "<think>\n\n</think>\n\n{% endif %}"
)


def reasoning_checkpoint(folder, family, tags):
    """`tags` are "special" tokens, "added" ones as in Qwen3, or "text"."""
    tokenizer = tokenizer_of(calling_checkpoint(folder, family))
    if tags != "text":
        add = tokenizer.add_special_tokens if tags == "special" else tokenizer.add_tokens
        add(["<think>", "</think>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "chat_template.jinja"
    earlier = path.read_text().replace(
        "{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"
    )
    path.write_text(earlier + SWITCH)
    return folder


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", " ", "\n", "a"])).map("".join),
    st.booleans(),
    st.lists(st.integers(0, 60)),
)
def test_the_split_does_not_depend_on_where_tokens_end(text, is_open, cuts):
    parser = ReasoningParser(Reasoning("<think>", "</think>", is_open))
    pieces = [*map(parser.push, cut(text, cuts))]
    found = tuple(map("".join, zip(*pieces, parser.push("", is_last=True), strict=True)))
    whole = "<think>" * is_open + text
    parts = re.fullmatch(r"(?s)\s*<think>\s*(.*?)\s*(?:</think>\s*(.*))?", whole)
    assert found == (parts.groups("") if parts else ("", text))


@pytest.mark.parametrize("tags", ["special", "added", "text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_frees_the_reasoning_and_holds_the_answer(tmp_path, family, tags):
    model = Model(reasoning_checkpoint(tmp_path, family, tags))
    call = CALLS[family.removesuffix("-special")]

    def allows(text, **fields):
        chat = Chat(model, **fields)
        return chat.takes(text) and chat.allows(1)

    thought = '\nNot {"a": 1} or [x].\n</think>\n\n'
    for answer, wrong, fields in [
        ("7", "8", {"response_format": SEVEN}),
        (call, "Noon.", {"tools": TOOLS, "tool_choice": "required"}),
        (call, call.replace("time", "date"), {"tools": TOOLS}),
        ("Noon.", call.replace("{}", "[]").replace("</function>", "[]"), {"tools": TOOLS}),
    ]:
        assert allows(f"<think>{thought}{answer}", **fields)
        assert allows(thought + answer, **fields, **OPEN)
        assert allows(answer, **fields)
        assert allows(answer, **fields, **OFF)
        assert not allows(f"<think>{thought}{wrong}", **fields)
        assert not allows("<think>unfinished", **fields)
    assert not allows(f"<think>{thought}7", response_format=SEVEN, **OFF)
    assert not allows("7", response_format=SEVEN, **OPEN)
    if family == "hermes":
        assert allows("<think>No <tool_call> yet.</think>Noon.", tools=TOOLS)


@pytest.fixture(scope="module", params=["added", pytest.param("special", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("reasoning")
    with serving(home, reasoning_checkpoint(home / "tiny", "hermes", request.param)) as server:
        server.id_of = lambda token: str(tokenizer_of(home / "tiny").token_to_id(token))
        yield server


def both_ways(server, script, **options):
    """The plain choice, checked against the streamed one. The model repeats the first
    token of `script` until a penalty drops it below the next."""
    bias = {server.id_of(token): 100 - 20 * rank for rank, token in enumerate(script)}
    options |= {"logit_bias": bias, "temperature": 0, "frequency_penalty": 2}
    plain, state = server.chat(**options).choices[0], ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **options):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0]
    assert summary(streamed) == summary(plain)
    return summary(plain)


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or "", calls, choice.finish_reason


def test_reasoning_comes_apart_from_json_and_from_calls(server):
    script, options = ["a", "</think>"], {"extra_body": OPEN, "stop": "aa"}
    reasoning, *rest = both_ways(server, script, response_format=SEVEN, **options)
    assert (set(reasoning), *rest) == ({"a"}, "7", [], "stop")
    assert len(reasoning) > 2
    reasoning, *rest = both_ways(server, script, tools=TOOLS, tool_choice=TOOLS[0], **options)
    assert (set(reasoning), *rest) == ({"a"}, "", [("time", "{}")], "tool_calls")


def test_a_model_may_open_its_own_reasoning_or_have_none(server):
    reasoning, *rest = both_ways(server, ["<think>", "a"], max_tokens=25)
    assert (set(reasoning.replace("<think>", "")), *rest) == ({"a"}, "", [], "length")
    assert both_ways(server, ["a"], max_tokens=3) == (None, "aaa", [], "length")
    assert both_ways(server, ["a"], max_tokens=3, extra_body=OFF) == (None, "aaa", [], "length")


def test_earlier_reasoning_goes_back_through_the_template(server):
    def prompt_tokens(**fields):
        messages = [*HELLO, {"role": "assistant", "content": "b", **fields}, *HELLO]
        return server.chat(messages, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(reasoning_content="xyz") == prompt_tokens() + 3
