"""Tool calls in each format. A grammar makes the random model write them."""

import json

import jsonschema
import pytest
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.models import tokenizer_of
from support.servers import FAMILIES, HELLO, calling_checkpoint, serving

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 7]}},
        "required": ["city", "days"],
        "additionalProperties": False,
        "$defs": {"city": {"enum": ["東京", 'a "}" b']}},
    },
    "time": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
STOPS = {"1": -100, "3": -100}


# test_parsers.py and test_history.py cover every format without a server.
QUICK = ("hermes", "xml", "mistral-named")


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FAMILIES],
)
def server(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("tools")
    folder = calling_checkpoint(home / "tiny", request.param)
    with serving(home, folder) as server:
        server.folder, server.family = folder, request.param
        yield server


def calls_of(choice):
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    for name, arguments in calls if choice.finish_reason != "length" else []:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    return calls


def test_a_named_call_is_the_same_when_streamed(server):
    options = {"tools": TOOLS, "tool_choice": WEATHER, "seed": 1}
    plain = ChatCompletion.model_validate(server.chat(**options).to_dict()).choices[0]
    assert (plain.finish_reason, plain.message.content) == ("tool_calls", None)
    assert [name for name, _ in calls_of(plain)] == ["weather"]

    state = ChatCompletionStreamState()
    for chunk in server.chat(stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    streamed = state.get_final_completion().choices[0]
    assert (streamed.finish_reason, streamed.message.content) == ("tool_calls", "")
    assert calls_of(streamed) == calls_of(plain)
    assert streamed.message.tool_calls[0].id.startswith("call_")


def test_a_required_call_is_any_of_the_tools(server):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 20}
    answer = server.chat(tools=TOOLS, n=8, seed=1, **options)
    calls = [calls_of(choice) for choice in answer.choices]
    assert {name for ((name, _),) in calls} == set(SCHEMAS)


def test_several_calls_in_a_turn(server):
    comma = str(tokenizer_of(server.folder).token_to_id(","))
    options = {"tool_choice": "required", "logit_bias": STOPS | {comma: 50}, "max_tokens": 130}
    choice = server.chat(tools=TOOLS[1:], **options).choices[0]
    calls = calls_of(choice)
    if server.family == "llama":
        assert (calls, choice.finish_reason) == ([("time", "{}")], "tool_calls")
    else:
        assert (calls[:2], choice.finish_reason) == ([("time", "{}")] * 2, "length")
        assert len({call.id for call in choice.message.tool_calls}) == len(calls)


def test_a_model_may_choose_between_text_and_a_strict_call(server):
    tokenizer = tokenizer_of(server.folder)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    letter = {str(tokenizer.token_to_id("a")): 100}
    for tools in (TOOLS, strict):
        choice = server.chat(tools=tools, logit_bias=letter, max_tokens=3).choices[0]
        assert (choice.message.content, choice.message.tool_calls) == ("aaa", None)
    if server.family != "hermes":
        options = {"logit_bias": {"272": 100}, "parallel_tool_calls": False, "seed": 1}
        assert len(calls_of(server.chat(tools=strict, **options).choices[0])) == 1


def test_a_model_may_choose_between_a_schema_and_a_call(server):
    tokenizer = tokenizer_of(server.folder)
    forced = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    strict = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    options = {"tools": strict, "response_format": forced, "parallel_tool_calls": False}
    seven = str(tokenizer.token_to_id("7"))
    assert server.chat(logit_bias={seven: 100}, **options).choices[0].message.content == "7"
    assert calls_of(server.chat(logit_bias={seven: -100}, **options).choices[0]) == [("time", "{}")]


def test_a_call_and_its_result_go_back_through_the_template(server):
    asked = server.chat(tools=TOOLS, tool_choice=WEATHER, seed=1).choices[0].message
    (call,) = asked.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "ash"}
    assert server.chat([*HELLO, asked, result], tools=TOOLS, max_tokens=1).choices

    # Mistral's templates get other ids as hashes, which transformers would not.
    call.id = result["tool_call_id"] = "a1b2c3d4e"
    answer = server.chat([*HELLO, asked, result], tools=TOOLS, max_tokens=1)
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": call.id, "function": function}],
    }
    reference = transformers.AutoTokenizer.from_pretrained(server.folder)
    history = [*HELLO, turn, result]
    expected = reference.apply_chat_template(history, tools=TOOLS, return_dict=False)
    assert answer.usage.prompt_tokens == len(expected)


def test_with_the_choice_none_the_tools_are_left_out(server):
    options = {"seed": 1, "max_tokens": 8}
    unused = server.chat(tools=TOOLS, tool_choice="none", **options)
    assert unused.choices == server.chat(**options).choices
