"""The formats of Gemma 4, gpt-oss, GLM, Qwen3.5 and DeepSeek, from request to answer and back."""

import json
import pickle
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from lahar.models import Model
from lahar.models.formats import call_format_of, format_of
from support.answers import Chat, total
from support.formats import FAMILIES, Q, checkpoint, turn
from support.models import tokenizer_of
from support.servers import HELLO, calling_checkpoint, serving
from support.texts import cut

NEW = ["gemma", "harmony", "glm"]
BY_COST = [pytest.param(n, marks=() if n in NEW else pytest.mark.slow) for n in FAMILIES]

SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "id": {"type": "string", "pattern": "^[a-c]{2}$"},
        "is_on": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "text": {"type": "string", "description": "Anything."},
        "tree": {"$ref": "#/$defs/tree"},
        "way": {"type": "string", "enum": ["north", "7"]},
    },
    "required": ["count", "text"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "branches": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
                "größe": {"enum": ["1", "}", ""]},
            },
            "additionalProperties": False,
        }
    },
}
TEXTS = st.lists(st.sampled_from([*'<|>"\\ \n,:{}[]1火', "</arg", "true"]), max_size=8).map("".join)
TREES = st.recursive(
    st.fixed_dictionaries({}, optional={"größe": st.sampled_from(["1", "}", ""])}),
    lambda inner: st.fixed_dictionaries({"branches": st.lists(inner, max_size=2)}),
    max_leaves=3,
)
ARGUMENTS = st.fixed_dictionaries(
    {"count": st.integers(1, 9), "text": TEXTS.filter(lambda text: Q not in text)},
    optional={"is_on": st.booleans(), "note": st.none(), "tree": TREES, "way": st.just("7")},
).map(lambda arguments: dict(sorted(arguments.items())))


def tools(schema=SCHEMA, **fields):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, **fields}}]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def model(name, are_special=True):
        return Model(checkpoint(tmp_path_factory.mktemp("format"), name, are_special))

    return model


def written(model, message):
    """What the template shows that the model wrote."""
    prompt = Chat(model, tools=tools()).full_prompt
    longer = Chat(model, tools=tools(), messages=[*HELLO, message]).full_prompt
    return longer.removeprefix(prompt).split("<|im_end|>")[0]


def by_bytes(model, text):
    ids = {model.tokenizer.visible(id): id for id in range(model.vocabulary_size)}
    return [ids[bytes([byte])] for byte in text.encode()]


def answer(model, chat, text):
    """The same whether its tags are tokens, or it is cut at every byte."""
    found = [chat.read(model.tokenizer.encode(text, add_special=False))]
    found.append(chat.read(by_bytes(model, text)))
    assert found[0] == found[1]
    return found[0].reasoning, found[0].text, [call.arguments for call in found[0].calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_has_its_own_format(model_of, name):
    format = format_of(model_of(name).tokenizer.template.source)
    assert type(format).__name__ == FAMILIES[name].format
    request = pickle.loads(pickle.dumps(Chat(model_of(name), tools=tools()).request))
    assert request.new_splitter().push("")[1] == request.new_parser().push("")[0] == ""


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("name", BY_COST)
@settings(max_examples=8)
@given(calls=st.lists(ARGUMENTS, min_size=1, max_size=2))
def test_calls_are_allowed_and_read_as_the_template_writes_them(model_of, name, are_special, calls):
    model, calls = model_of(name, are_special), calls[:1] if name == "harmony" else calls
    text = written(model, turn(calls=calls))
    held = Chat(model, tools=tools(), tool_choice="required")
    assert held.takes(text)
    assert held.allows(1)
    assert Chat(model, tools=tools(strict=True)).takes(text)
    assert Chat(model, tools=tools(), response_format={"type": "json_object"}).takes(text)
    expected = "Hm, 火.", "", [json.dumps(call, ensure_ascii=False) for call in calls]
    for chat in (held, Chat(model, tools=tools())):
        assert answer(model, chat, text) == expected


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("name", BY_COST)
def test_a_grammar_holds_what_follows_the_reasoning(model_of, name, are_special):
    model, as_json = model_of(name, are_special), {"response_format": {"type": "json_object"}}
    wrong_call = turn(calls=[{"count": 0, "text": ""}])
    for right, wrong, fields in [
        ("Noon <.", wrong_call, {"tools": tools(strict=True)}),
        ('{"a": 1}', turn("Noon."), as_json),
        ('{"a": "f{}"}', turn("[]"), as_json | {"tools": tools()}),
    ]:
        chat, text = Chat(model, **fields), written(model, turn(right))
        assert chat.takes(text)
        assert chat.allows(1)
        assert answer(model, chat, text) == ("Hm, 火.", right, [])
        assert not Chat(model, **fields).takes(written(model, wrong))
    required = Chat(model, tools=tools(), tool_choice="required")
    assert not required.takes(written(model, turn("Noon.")))


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("name", NEW)
def test_any_path_through_the_grammar_fits_the_schema(model_of, name, are_special):
    model = model_of(name, are_special)
    tags = [model.tokenizer.encode(tag, add_special=False)[0] for tag in FAMILIES[name].tags]
    for draw in map(random.Random, range(12)):
        chat = Chat(model, tools=tools(), tool_choice="required", parallel_tool_calls=False)
        tokens = []
        while not chat.mask.finish_reason:
            allowed = np.flatnonzero(np.unpackbits(chat.mask.allowed.view("u1"), bitorder="little"))
            # Chance alone would seldom close a free text.
            tags_now = [*filter(chat.allows, tags)] if draw.random() < 0.2 else []
            tokens.append(int(draw.choice(tags_now or allowed)))
            chat.advance(tokens[-1])
        found = chat.read(tokens)
        jsonschema.validate(json.loads(found.calls[0].arguments), SCHEMA)
        assert (len(found.calls), found.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize("name", BY_COST)
@settings(max_examples=40)
@given(data=st.data())
def test_any_text_is_read_alike_wherever_it_is_cut_and_goes_back(model_of, name, data):
    model = model_of(name)
    whole = written(model, turn(calls=[{"count": 1, "text": "a", "tree": {"branches": [{}]}}]))
    noise = st.sampled_from([*FAMILIES[name].tags, *'<"\\ \n,:{}[]f火', "analysis", " to=f"])
    start, end = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    text = whole[:start] + "".join(data.draw(st.lists(noise, max_size=6))) + whole[end:]
    text = text[: data.draw(st.none() | st.integers(0, len(text)))]
    request = Chat(model, tools=tools()).request

    def read(cuts):
        splitter, parser = request.new_splitter(), request.new_parser()
        parts = [*map(splitter.push, cut(text, cuts)), splitter.push("", is_last=True)]
        found = [*(parser.push(rest) for _, rest in parts), parser.push("", is_last=True)]
        return "".join(reasoning for reasoning, _ in parts), total(found)

    reasoning, found = read(())
    assert read(range(len(text))) == (reasoning, found)
    assert read(data.draw(st.lists(st.integers(0, len(text))))) == (reasoning, found)
    message = turn(found.text, [call.arguments for call in found.calls], reasoning)
    assert Chat(model, tools=tools(), messages=[*HELLO, message]).prompt


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "arguments"),
    [
        ("gemma", "<|channel>thought\n<channel|>Noon.", "", "Noon.", None),
        ("gemma", "Look.\n<|tool_call>call:f{}<tool_call|>\n", "", "Look.", {}),
        ("gemma", "<|tool_call>call:g{}<tool_call|>", "", None, None),
        (
            "gemma",
            f'<|tool_call>call:f{{ {Q}a:{Q}: None, "b": "\\"}}", c: [x y, -1.5e3 ]}}',
            *("", "", {"a:": None, "b": '"}', "c": ["x y", -1500]}),
        ),
        ("gemma", f"<|tool_call>call:f{{a:[{{b:{Q}cut", "", "", {"a": [{"b": "cut"}]}),
        ("glm", "a</think>Look.<tool_call>f</tool_call>", "a", "Look.", {}),
        ("glm", "</think><tool_call>g</tool_call>", "", "<tool_call>g</tool_call>", None),
        (
            "glm",
            "</think><tool_call>f<arg_key>text</arg_key><arg_value>1</arg_value>2</arg_value>"
            "<arg_key>count</arg_key><arg_value>3",
            *("", "", {"text": "1</arg_value>2", "count": 3}),
        ),
        ("harmony", "Noon.", "", None, None),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>"
            "b<|end|><|start|>assistant<|channel|>commentary<|message|>Look.<|end|>"
            "<|start|>assistant"
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
            '{"a":"<|end|>"}<|end|>',
            *("a\n\nb", "Look.", {"a": "<|end|>"}),
        ),
        ("harmony", "<|channel|>analysis to=functions.f code<|message|>{}", "", "", {}),
        ("harmony", "<|channel|>commentary to=g<|message|>{}", "", "to=g {}", None),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", None),
    ],
)
def test_what_models_write(model_of, name, text, reasoning, content, arguments):
    *texts, calls = answer(model_of(name), Chat(model_of(name), tools=tools()), text)
    assert texts == [reasoning, text if content is None else content]
    assert [*map(json.loads, calls)] == ([] if arguments is None else [arguments])


@pytest.mark.parametrize("name", NEW)
def test_a_tag_in_a_json_answer_is_text(model_of, name):
    model, text = model_of(name), json.dumps({"a": "".join(FAMILIES[name].tags[:5]) + "f{}"})
    start = written(model, turn("$")).removesuffix("$")
    chat = Chat(model, tools=tools(), response_format={"type": "json_object"})
    assert answer(model, chat, start + text)[1:] == (text, [])


@pytest.mark.parametrize("name", ["gemma", "glm", "qwen3.5"])
def test_a_call_that_was_cut_short_goes_back_with_what_it_has(model_of, name):
    model = model_of(name)
    expected = written(model, turn(calls=[{"count": 1, "text": "cu"}]))
    assert written(model, turn(calls=['{"count": 1, "text": "cu'])) == expected


@pytest.mark.parametrize("name", ["gemma", "harmony"])
def test_a_preface_goes_back_as_reasoning(model_of, name):
    expected = written(model_of(name), turn("", [{}], "a\n\nLook."))
    assert written(model_of(name), turn("Look.", [{}], "a")) == expected


def test_harmony_gets_each_call_beside_its_result_and_the_effort(model_of):
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in "10"]
    messages = [*HELLO, turn(calls=[{"n": 0}, {"n": 1}]), *results]
    prompt = Chat(model_of("harmony"), messages=messages, reasoning_effort="high").prompt
    places = [*map(prompt.index, ["high", '{"n": 0}', "result 0", '{"n": 1}', "result 1"])]
    assert places == sorted(places)


@pytest.mark.parametrize("id", ["", "[CALL_ID]a1b2c3d4e"])
def test_mistral_may_write_an_id_where_its_template_does(tmp_path, id):
    path = calling_checkpoint(tmp_path, "mistral-named") / "chat_template.jinja"
    path.write_text(path.read_text().replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]"))
    model, text = Model(tmp_path), f"[TOOL_CALLS]f{id}[ARGS]{{}}"
    chat = Chat(model, tools=tools({}), tool_choice="required")
    assert chat.takes(text)
    assert answer(model, chat, text) == ("", "", ["{}"])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_format_passes_the_trial_of_its_own_template(model_of, name):
    format = call_format_of(model_of(name).tokenizer.template)
    assert type(format).__name__ == FAMILIES[name].format


def test_a_template_that_never_shows_the_tools_gets_them_in_its_prompt(tmp_path):
    path = checkpoint(tmp_path, "deepseek-3") / "chat_template.jinja"
    path.write_text(path.read_text().replace("{{ tools | tojson }}", ""))
    assert '"description": "Anything."' in Chat(Model(tmp_path), tools=tools()).prompt


@pytest.mark.full
@pytest.mark.parametrize("name", BY_COST)
def test_two_rounds_with_reasoning_through_the_client(tmp_path, name):
    """The model repeats each token of the script until a penalty drops it below the next."""
    model = Model(folder := checkpoint(tmp_path / "tiny", name))
    script = map(tokenizer_of(folder).token_to_id, [*FAMILIES[name].tags[:2], "a", "f"])
    bias = dict(zip(map(str, [*script, 1]), [100, 70, 90, 60, 40], strict=True))
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    offered = tools(city | {"additionalProperties": False}, strict=True)
    options = {"tools": offered, "logit_bias": bias, "temperature": 0, "frequency_penalty": 2}

    def streamed(messages, **more):
        state = ChatCompletionStreamState()
        for chunk in server.chat(messages, stream=True, stream_options=usage, **options, **more):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def plain(messages, **more):
        return server.chat(messages, **options, **more)

    usage, seen = {"include_usage": True}, []
    with serving(tmp_path, folder) as server:
        for ask in (plain, streamed):
            first = ask(HELLO, tool_choice="required").choices[0]
            (call,) = first.message.tool_calls
            assert (call.function.name, call.function.arguments) == ("f", '{"city": "Oslo"}')
            assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
            assert set(first.message.reasoning_content) == {"a"}

            result = {"role": "tool", "tool_call_id": call.id, "content": "ash"}
            second = ask([*HELLO, first.message.to_dict(), result])
            (last,) = second.choices
            assert (last.finish_reason, last.message.tool_calls) == ("stop", None)
            assert set(last.message.reasoning_content) == {"a"}
            assert set(last.message.content) == {"a", "f"}

            asked = turn("", [{"city": "Oslo"}], first.message.reasoning_content)
            expected = Chat(model, tools=offered, messages=[*HELLO, asked, result])
            assert first.message.reasoning_content in expected.prompt
            assert second.usage.prompt_tokens == len(expected.request.prompts[0].tokens)
            seen.append((first.message.reasoning_content, last.message.content))
    assert seen[0] == seen[1]
