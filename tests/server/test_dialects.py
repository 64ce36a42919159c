"""What other servers' clients send. Each request is prepared and read without a server."""

import json
from itertools import pairwise
from pathlib import Path

import pydantic
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from lahar.models import Model
from lahar.scheduler.config import SchedulerConfig
from lahar.server.apis.response_store import MAX_RESPONSES, ResponseStore
from lahar.server.errors import ApiError
from lahar.server.launch import ModelCard
from lahar.server.output import Output
from lahar.server.preparing import Preparer
from lahar.server.schemas import ChatRequest
from support.answers import Chat
from support.costly import calling, held_to
from support.models import folder_to_gguf, tiny_checkpoint
from support.servers import HELLO, calling_checkpoint, thinking_checkpoint

TOOLS = [{"type": "function", "function": {"name": "f", "description": "Tells the time."}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
OFF = {"think": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(thinking_checkpoint(tmp_path_factory.mktemp("dialects")))


def with_template(folder, source):
    (tiny_checkpoint(folder) / "chat_template.jinja").write_text(source)
    return Model(folder)


def read(model, chat, text):
    return chat.read(model.tokenizer.encode(text, add_special=False))


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"think": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_budget": 0},
        {"chat_template_kwargs": {"thinking": False}},
    ],
    ids=str,
)
def test_each_way_to_switch_thinking_off(model, fields):
    assert Chat(model, **fields).full_prompt == Chat(model).full_prompt + "</think>"


def test_thinking_is_closed_for_a_template_that_has_no_switch(tmp_path):
    model = with_template(tmp_path, "{{ messages[0].content }}<think>\n")
    assert Chat(model, **OFF).full_prompt.split() == ["hello<think>", "</think>"]
    assert read(model, Chat(model, **OFF), "Noon.").text == "Noon."


def prepared(model, config, **fields):
    card = ModelCard.of(model, SchedulerConfig(**config))
    return Preparer(card).chat(ChatRequest(messages=HELLO, **fields), 100)


def test_a_request_overrides_the_servers_default_for_thinking(model):
    assert prepared(model, {"thinking": False}).new_splitter is None
    assert prepared(model, {"thinking": False}, enable_thinking=True).new_splitter
    assert prepared(model, {"thinking": False}, reasoning_effort="high").new_splitter


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm"},
        {"thinking": "Hm"},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "output_text", "text": "b"}]},
    ],
)
def test_each_name_for_earlier_reasoning(model, fields):
    earlier = {"role": "assistant", "content": "b"} | fields
    assert "<think>Hm</think>b" in Chat(model, messages=[*HELLO, earlier, *HELLO]).full_prompt


def test_any_template_variable(model):
    assert Chat(model, chat_template_kwargs={"motto": [1]}).prompt.startswith("[1]")
    with pytest.raises(ApiError, match="messages cannot be set"):
        Chat(model, chat_template_kwargs={"messages": []})


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"max_tokens": -1}, 2**31 - 1),
        ({"n_predict": -2}, 2**31 - 1),
        ({"n_predict": 7, "max_tokens": 5}, 7),
        ({"n_predict": -1, "max_tokens": 5}, 5),
        ({"max_new_tokens": 5}, 5),
    ],
)
def test_each_name_for_the_length(model, fields, length):
    assert Chat(model, **fields).request.max_tokens == length


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "repetition_window": 64}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_window": None}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"repetition_penalty": 1.2}, {"repetition_penalty": 1.2, "repetition_window": None}),
        (
            {"logit_bias": [[5, 1.5], [6, False], [7, 1e9]]},
            {"logit_bias": {5: 1.5, 6: -100, 7: 100}},
        ),
        ({"top_k": -1}, {"top_k": 0}),
    ],
)
def test_sampling_as_llama_cpp_and_vllm_mean_it(model, fields, expected):
    assert Chat(model, **fields).request.sampling.model_dump(include=set(expected)) == expected


def test_a_bias_by_text_and_a_seed_of_minus_one(model):
    one, other = (Chat(model, logit_bias=[["ab", 2]], seed=-1).request.sampling for _ in range(2))
    assert one.logit_bias == dict.fromkeys(model.tokenizer.encode("ab", add_special=False), 2)
    assert one.seed != other.seed


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_models_own_sampling_applies_where_a_request_has_none(tmp_path, form):
    folder = calling_checkpoint(tmp_path / "tiny", "hermes")
    own = {"top_k": 1, "temperature": 0.5, "top_p": -1, "repetition_penalty": 1.25}
    (folder / "generation_config.json").write_text(json.dumps(own))
    if form == "gguf":
        own = {"top_k": 1, "temp": 0.5, "top_p": -1.0, "penalty_repeat": 1.25}
        metadata = {f"general.sampling.{key}": value for key, value in own.items()}
        folder = folder_to_gguf(
            tiny_checkpoint(tmp_path / "g"), tmp_path / "m.gguf", metadata=metadata
        )

    def sampling(config, **fields):
        found = prepared(Model(folder), config, **fields).sampling
        return found.temperature, found.top_k, found.top_p, found.repetition_penalty

    assert sampling({}) == (0.5, 1, 1, 1.25)
    assert sampling({}, top_k=0, repeat_penalty=1) == (0.5, 0, 1, 1)
    assert sampling({"sampling_defaults": "openai"}) == (1, 0, 1, 1)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": ["<|im_start|>"]}, "ab\n"),
        ({"stop": ["\n<|im_start|>c"]}, "ab"),
        ({"stop": ["<|im_start|>x"]}, "ab\ncb"),
        ({"stop_token_ids": [2]}, "ab\n"),
        ({"stop": "b", "min_tokens": 2}, "ab\nc"),
    ],
)
def test_stops(model, fields, text):
    assert model.tokenizer.special_ids["<|im_start|>"] == 2
    assert read(model, Chat(model, **fields, **OFF), "ab\n<|im_start|>cb").text == text


@pytest.mark.parametrize(
    ("text", "reasoning", "calls"),
    [
        (f"Hm.\n{CALL}", "Hm.", 1),
        (f"Hm.{CALL}\n{CALL}\n", "Hm.", 2),
        (f"As {CALL} does. {CALL}", f"As {CALL} does.", 1),
        (f"As {CALL} does.", None, 0),
        (f"As {CALL}</think>", f"As {CALL}", 0),
        ("A <tool_call> tag", None, 0),
        (CALL.replace('"f"', '"g"'), None, 0),
    ],
)
def test_a_call_within_reasoning_counts_only_if_the_turn_ends_there(model, text, reasoning, calls):
    found = read(model, Chat(model, tools=TOOLS), text)
    assert (found.reasoning, found.text, len(found.calls)) == (reasoning or text, "", calls)
    assert found.finish_reason == ("tool_calls" if calls else "stop")


@given(
    st.lists(st.sampled_from([CALL, "<tool_call>", "<tool", "{", "}", " ", "\n", "a"]), max_size=6)
)
def test_no_reasoning_is_lost_while_a_call_may_follow(model, parts):
    text = "".join(parts)
    assert read(model, Chat(model, tools=TOOLS), f"{text}</think>b").reasoning == text.strip()


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({"grammar": 'root ::= "(" root ")" | [0-9]+  # nested'}, "((42))", "(4))"),
        ({"json_schema": {"enum": [7]}}, "7", "8"),
        ({"response_format": {"type": "json_object", "schema": {"enum": [7]}}}, "7", "{"),
        ({"guided_json": '{"enum": [7]}'}, "7", "8"),
        ({"structured_outputs": {"regex": r"a/\d+"}}, "a/1", "a/b"),
        ({"guided_choice": ["yes", 'n"ö']}, 'n"ö', "no"),
    ],
)
def test_each_way_to_hold_the_answer_leaves_the_reasoning_free(model, fields, right, wrong):
    chat = Chat(model, **fields)
    assert (chat.takes(f"Hm</think>{right}"), chat.allows(1)) == (True, True)
    assert not Chat(model, **fields).takes(f"Hm</think>{wrong}")


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "root ::= missing"},
        {"grammar": "root ::= ("},
        {"grammar": 'root ::= "a"', "tools": TOOLS},
        {"json_schema": {}, "grammar": 'root ::= "a"'},
    ],
)
def test_a_grammar_that_cannot_be_used_is_named(model, fields):
    with pytest.raises(ApiError, match="grammar") as refusal:
        Chat(model, **fields)
    assert refusal.value.param == "grammar"


HARD = {
    "propertyNames": ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5),
    "pattern": ({"type": "string", "pattern": "^(?!a).+$"}, "b"),
    "format": (pydantic.TypeAdapter(Path).json_schema(), "/b"),
    "uniqueItems": (pydantic.TypeAdapter(set[str]).json_schema(), ["b"]),
    "patternProperties": (
        {"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False},
        {"a": 1},
    ),
}


@pytest.mark.parametrize("keyword", HARD)
def test_what_cannot_be_enforced_is_left_out_or_if_strict_named(model, keyword):
    part, value = HARD[keyword]
    # A property may have a keyword's name.
    schema = {
        "type": "object",
        "properties": {keyword: {"$ref": "#/$defs/p"}},
        "$defs": {"p": part},
    }
    text = json.dumps({keyword: value})
    assert Chat(model, **held_to(schema, strict=False), **OFF).takes(text)
    assert not Chat(model, **held_to(schema, strict=False), **OFF).takes(f'{{"{keyword}": true')
    assert Chat(model, **calling(schema), **OFF).takes(CALL.replace("{}", text))
    strict = {"tools": [{"function": {"name": "f", "parameters": schema, "strict": True}}]}
    for fields in (held_to(schema), strict):
        with pytest.raises(ApiError, match=f"its keyword '{keyword}' cannot be enforced"):
            Chat(model, **fields)


PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
OTHERS = (
    "{{ tools }}" + PLAIN + "{% for m in messages %}{% for c in m.tool_calls or [] %}<tool_call>"
    "{{ c.function.name }}({{ c.function.arguments.key }})</tool_call>{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("template", [PLAIN, OTHERS], ids=["no calls", "another's calls"])
def test_tools_on_a_template_whose_calls_are_unknown(tmp_path, template):
    model = with_template(tmp_path, template)
    chat = Chat(model, tools=TOOLS)
    assert "Tells the time." in chat.prompt.partition("[system]")[2]
    assert chat.takes(f"Look.{CALL}")
    assert not Chat(model, tools=TOOLS).takes(CALL.replace('"f"', '"g"'))
    found = read(model, chat, f"Look.{CALL}")
    assert (found.text, [call.name for call in found.calls]) == ("Look.", ["f"])
    asked = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
    messages = [*HELLO, asked, {"role": "tool", "tool_call_id": "c", "content": "noon"}]
    assert Chat(model, tools=TOOLS, messages=messages).prompt.endswith(
        f"[assistant]{CALL}[user]<tool_response>\nnoon\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("m.role == 'system' and not loop.first", "[system]a\n\nb[user]c\n\nd"),
        ("m.role == 'system'", "[user]a\n\nb\n\nc\n\nd"),
        ("reasoning_effort", "[system]a[system]b[user]c[system]d"),
    ],
)
def test_a_conversation_that_a_template_refuses_is_put_more_plainly(tmp_path, refused, expected):
    check = "{% if " + refused + " %}{{ raise_exception('no') }}{% endif %}["
    model = with_template(tmp_path, PLAIN.replace("[", check))
    roles = ["system", "developer", "user", "system"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    assert Chat(model, messages=messages, reasoning_effort="max").prompt == expected


async def test_a_silent_stream_gets_a_comment_within_15_seconds(autojump_clock):
    sent = []

    async def send(message):
        sent.append((trio.current_time(), message.get("body", b":")))

    with trio.move_on_after(40):
        await Output({}, None, send).keep_alive()
    times = [0, *(time for time, _ in sent), 40]
    assert max(after - before for before, after in pairwise(times)) <= 15
    assert all(body.startswith(b":") for _, body in sent)


def test_the_store_drops_the_response_that_was_used_longest_ago():
    store = ResponseStore()
    for number in range(MAX_RESPONSES + 1):
        store.add(str(number), "[]", "{}")
        store.among(["0"])
    assert list(store.among("012")) == ["0", "2"]
    store.add("huge", " " * 2**27, "{}")
    assert store.among(["0", "huge"]) == {}
