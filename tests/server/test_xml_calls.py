"""Calls in Qwen3-Coder's XML: their parser, and the grammar that holds them to a schema."""

import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar.models import Model
from lahar.models.formats.parameters import ToolSignature
from lahar.models.formats.qwen_coder import QwenCoderParser
from lahar.server.errors import ApiError
from support.answers import Chat, total
from support.servers import calling_checkpoint
from support.texts import cut

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Anything."},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "is_on": {"type": "boolean"},
        "way": {"anyOf": [{"type": "string", "enum": ["north", "7"]}, {"type": "null"}]},
        "größe": {"$ref": "#/$defs/size"},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["1", "true", "</parameter></function>"]}},
}
CUTS = st.lists(st.integers(0, 400))
NOISE = [*'<>"\\ \n1{火', "<tool_call>", "</tool_call>", "<function=", "</param", "true", "g"]
TEXTS = st.lists(st.sampled_from(NOISE), max_size=12).map("".join)
SIZES = st.sampled_from(["1", "true"])
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "note": st.none() | TEXTS,
        "count": st.integers(),
        "is_on": st.booleans(),
        "größe": SIZES,
        "sizes": st.lists(SIZES, max_size=2),
    },
)


def written(arguments):
    """As the model's template shows an earlier call."""
    values = {key: json.dumps(v) if isinstance(v, list) else v for key, v in arguments.items()}
    elements = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{''.join(elements)}</function>\n</tool_call>"


def read(parser, text, cuts=()):
    found = [*map(parser.push, cut(text, cuts)), parser.push("", is_last=True)]
    whole = total(found)
    assert [(call.number, call.name) for call in whole.calls] == [
        (number, "f") for number in range(parser.calls)
    ]
    return whole.text, [call.arguments for call in whole.calls]


def parser_of(schema=SCHEMA, only_one=False):
    return QwenCoderParser(
        {"f": ToolSignature(schema, is_held=False).spellings()}, only_one=only_one
    )


@given(st.sampled_from(["", "So: a < b"]), st.lists(ARGUMENTS, min_size=1, max_size=3), CUTS)
def test_written_calls_are_read_back_with_their_types(preface, calls, cuts):
    text = "\n".join([preface, *map(written, calls)])
    expected = [json.dumps(call, ensure_ascii=False) for call in calls]
    assert read(parser_of(), text, cuts) == (preface, expected)
    assert read(parser_of(only_one=True), text, cuts) == (preface, expected[:1])


@given(TEXTS, CUTS)
def test_what_calls_no_tool_stays_text(text, cuts):
    assert read(parser_of(), text, cuts) == (text, [])


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ("Look.\n\n<function=f>\n</function>\n</tool_call>\nDone.", "Look.Done.", "{}"),
        ("<function=f><parameter=count>1</parameter></function>", "", '{"count": 1}'),
        ("<function=f><parameter=text>\na</parameter>\n</tool_call>", "", '{"text": "a"}'),
        ("<function=f><parameter=text>\n</parameter>\n</function>", "", '{"text": ""}'),
        (
            "<function=f>\n<parameter=text>\na\n<parameter=count>\n2\n</function>",
            "",
            '{"text": "a", "count": 2}',
        ),
        (
            "<function=f><parameter=text>\nx = '</parameter>'\n</parameter></function>",
            "",
            """{"text": "x = '</parameter>'"}""",
        ),
        ("<function=f><parameter=count>NaN</parameter></function>", "", '{"count": "NaN"}'),
        ("<function=f><parameter=other>[1]</parameter></function>", "", '{"other": [1]}'),
        (
            "<function=f><parameter=text>\n<a>1</parameter>\n</parameter>\n</a>\n</parameter></function>",
            "",
            '{"text": "<a>1</parameter>\\n</parameter>\\n</a>"}',
        ),
        (
            "<function=f><parameter=count>\n1</parameter><parameter=text>2</parameter></function>",
            "",
            '{"count": 1, "text": "2"}',
        ),
        ("<function=f><parameter=text>\ncut\n</par", "", '{"text": "cut\\n</par'),
        ("<function=f><parameter=count>\n1", "", '{"count": 1'),
    ],
)
def test_what_models_write(text, content, arguments):
    assert read(parser_of(), text) == (content, [arguments])
    assert read(parser_of(), text, range(len(text))) == (content, [arguments])


@pytest.mark.parametrize("text", ["Write <function=f> to call it.", "Or <function=f>\n</fun"])
def test_a_function_that_is_only_mentioned_stays_text(text):
    assert read(parser_of(), text) == (text, [])


def test_a_call_ends_where_the_next_begins():
    first = written({"count": 1}).removesuffix("</function>\n</tool_call>")
    assert read(parser_of(), first + written({"count": 2})) == (
        "",
        ['{"count": 1}', '{"count": 2}'],
    )


@pytest.mark.parametrize("ending", ["", "\n</parameter>", "\n</parameter>\n"])
def test_a_model_that_ends_its_turn_within_a_call_has_closed_it(ending):
    parser = parser_of()
    _, (start,) = parser.push(f"<function=f>\n<parameter=text>\na{ending}")
    text, (rest,) = parser.push(parser.unwritten, is_last=True)
    assert (text, start.arguments + rest.arguments, parser.unwritten) == ("", '{"text": "a"}', "")


class Tree(pydantic.BaseModel):
    label: str
    branches: list["Tree"] = []


@pytest.mark.parametrize(
    "schema",
    [
        Tree.model_json_schema(),
        {"additionalProperties": {"type": "string"}},
        {"properties": {"label": {"oneOf": [{"type": "string"}, {"type": "null"}]}}},
        {
            "properties": {"label": {"allOf": [{"$ref": "#/$defs/a"}]}},
            "$defs": {"a": {"const": "1"}},
        },
    ],
)
def test_a_string_that_looks_like_a_number_stays_a_string(schema):
    assert read(parser_of(schema), written({"label": 1})) == ("", ['{"label": "1"}'])


def test_a_definition_is_read_once_however_many_refer_to_it():
    class Counted(dict):
        reads = 0

        def items(self):
            self.reads += 1
            return super().items()

    shared = Counted(type="string")
    properties = {str(number): {"$ref": "#/$defs/a"} for number in range(50)}
    signature = ToolSignature(
        {"properties": properties, "$defs": {"a": shared}}, is_held=False
    ).spellings()
    assert (signature["49"].is_text, shared.reads) == (True, 1)


def test_a_string_is_passed_on_as_it_comes():
    parser = parser_of()
    _, (first,) = parser.push('<tool_call>\n<function=f>\n<parameter=text>\nsay "a')
    _, (second,) = parser.push('"')
    assert (first.arguments, second.arguments) == ('{"text": "say \\"a', '\\"')


@pytest.mark.parametrize(
    "odd", [True, 7, {"type": [{}]}, {"enum": 1}, {"$ref": "#/properties/a"}, {"anyOf": []}]
)
def test_an_odd_schema_still_gives_json(odd):
    _, (arguments,) = read(parser_of({"properties": {"a": odd}}), written({"a": "[" * 9999}))
    assert json.loads(arguments) == {"a": "[" * 9999}


@pytest.fixture(scope="module", params=[True, False], ids=["special", "added"])
def model(request, tmp_path_factory):
    folder = calling_checkpoint(tmp_path_factory.mktemp("xml"), "xml")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"][-2:]:
        token["special"] = request.param
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return Model(folder)


def task_for(model, schema=SCHEMA, strict=True, **fields):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    return Chat(model, tools=[tool], **fields)


@pytest.mark.parametrize("seed", range(12))
def test_any_path_through_the_grammar_fits_the_schema(model, seed):
    task = task_for(model, tool_choice="required", parallel_tool_calls=False)
    draw, text, end = random.Random(seed), "", "\n</parameter>\n"

    decoder = model.tokenizer.stream(showing=task.request.shown)

    def write(token):
        task.advance(token)
        return decoder.push(token)

    while not task.mask.finish_reason:
        allowed = np.unpackbits(task.mask.allowed.view(np.uint8), bitorder="little")
        text += write(int(draw.choice(np.flatnonzero(allowed))))
        # Chance alone would never close a free text.
        if draw.random() < 0.3 and task.fork().takes(end):
            text += "".join(map(write, model.tokenizer.encode(end, add_special=False)))
    content, (arguments,) = read(task.parser, text)
    assert not content
    jsonschema.validate(json.loads(arguments), SCHEMA)


def test_a_strict_call_is_held_without_its_opener_too(model):
    for count, fits in [(3, True), (0, False)]:
        call = written({"text": 'a "b"\n', "note": "null", "count": count})
        assert task_for(model).takes(call) == fits
        assert task_for(model).takes(call.replace("<tool_call>", "Look.", 1)) == fits


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (Tree.model_json_schema(), {"label": "a", "branches": [{"label": "b"}]}, {"branches": []}),
        ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "x"}),
        ({"properties": {"way": SCHEMA["properties"]["way"]}}, {"way": "7"}, {"way": "south"}),
        ({"properties": {"a": {"type": "string"}}}, {"a": "<b>1</parameter>\n</b>"}, {"b": "1"}),
    ],
)
def test_a_strict_call_is_written_as_the_template_teaches(model, schema, right, wrong):
    task = task_for(model, schema)
    assert task.takes(written(right))
    assert read(task.parser, written(right)) == ("", [json.dumps(right)])
    assert not task_for(model, schema).takes(written(wrong))


def test_a_json_answer_holds_no_calls(model):
    answer = json.dumps({"a": "<function=f><parameter=count>x</parameter></function>"})
    task = task_for(model, response_format={"type": "json_object"})
    assert task.takes(answer)
    assert read(task.parser, answer) == (answer, [])


def test_a_function_that_is_not_strict_takes_any_parameters(model):
    task = task_for(model, strict=False, response_format={"type": "json_object"})
    assert task.takes(written({"other": "x", "count": 0}))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"oneOf": []}, "'oneOf'"),
        ({"anyOf": [{}]}, "'anyOf' at their top level"),
        ({"required": ["missing"]}, "required property 'missing'"),
        ({"required": [], "properties": {"a>b": {}}}, "names have no >"),
        ({"required": [], "properties": {"a": {"$ref": "#"}}}, "must point into"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, change, reason):
    with pytest.raises(ApiError, match=reason):
        task_for(model, SCHEMA | change)
    assert task_for(model, SCHEMA | change, strict=False).mask is None


def test_definitions_may_not_multiply_without_bound(model):
    properties = {str(number): {} for number in range(1000)}
    with pytest.raises(ApiError, match="limit of 16 MiB"):
        task_for(model, {"properties": properties, "$defs": {"a": {"const": "a" * 20_000}}})
