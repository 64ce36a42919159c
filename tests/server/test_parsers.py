"""Stop strings and tool calls, however the text is cut into tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar.models.formats import (
    CallFormat,
    DeepSeek,
    DeepSeekFenced,
    Hermes,
    Llama,
    Mistral,
    MistralNamed,
    format_of,
)
from lahar.models.formats.json_calls import JsonCallParser
from lahar.server.stops import StopFilter
from support.answers import total
from support.texts import cut

HERMES, LLAMA, MISTRAL, MISTRAL_NAMED = Hermes(""), Llama(""), Mistral(""), MistralNamed("")
FORMATS = [HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, DeepSeek(""), DeepSeekFenced("")]
TAGS = sorted({tag for format in FORMATS for tag in format.tags})
CUTS = st.lists(st.integers(0, 300))
NOISE = [*TAGS, *'{}[]",:\\ \n;<', '"name"', '"arguments"', "x", "<tool"]
VALUES = st.recursive(
    st.none() | st.integers() | st.lists(st.sampled_from([*NOISE, "火"]), max_size=3).map("".join),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["name", "arguments", "}"]), VALUES).map(json.dumps)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "g.h"]), ARGUMENTS), min_size=1, max_size=3)


def parse(format, text, cuts=(), only_one=False):
    parser = JsonCallParser(format, {"f", "g.h"}, only_one=only_one)
    found = [*map(parser.push, cut(text, cuts)), parser.push("", is_last=True)]
    whole = total(found)
    assert [call.number for call in whole.calls] == list(range(parser.calls))
    return whole.text, [(call.name, call.arguments) for call in whole.calls]


@given(
    st.text("ab", max_size=20), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), CUTS
)
def test_text_ends_before_the_first_stop_and_is_held_no_longer_than_needed(text, stops, cuts):
    filter, seen, shown = StopFilter(stops), "", ""
    for piece in cut(text, [at % 21 for at in cuts]):
        seen, shown = seen + piece, shown + filter.push(piece)
        if filter.matched:
            break
        doubtful = (at for at in range(len(seen)) if any(s.startswith(seen[at:]) for s in stops))
        assert shown == seen[: next(doubtful, None)]
    ends = (
        text[: end - len(stop)]
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if text[:end].endswith(stop)
    )
    assert shown + filter.flush() == next(ends, text)
    assert bool(filter.matched) == any(stop in text for stop in stops)


@given(st.sampled_from(FORMATS), st.sampled_from(["", "So: a < b", "{x} [1]"]), CALLS, CUTS)
def test_written_calls_are_read_back(format, preface, calls, cuts):
    written = [format.call.replace("NAME", n).replace("ARGUMENTS", a) for n, a in calls]
    body = (format.separator or "; ").join(written)
    text = f"{preface}\n{format.opener}{format.start}{body}{format.end}"
    assert parse(format, text, cuts) == (preface, calls)
    assert parse(format, text, cuts, only_one=True) == (preface, calls[:1])


@given(st.sampled_from(FORMATS), st.lists(st.sampled_from(NOISE), max_size=40).map("".join), CUTS)
def test_what_calls_no_tool_stays_text(format, text, cuts):
    assert parse(format, text, cuts) == (text, [])


@pytest.mark.parametrize(
    ("format", "text", "content", "arguments"),
    [
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", ['{"a": 1}']),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}', "", ['{"a":1}']),
        (
            HERMES,
            'A<tool_call>{"name":"f"}</tool_call>\nB <tool_call>{"name":"f"}',
            "AB",
            ["{}"] * 2,
        ),
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": "cut', "", ['{"a": "cut']),
        (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        (HERMES, '{"name": "f", "arguments": {}}', None, []),
        (LLAMA, ' {"type": "function", "name": "f", "parameters": {"a": 1}}', "", ['{"a": 1}']),
        (LLAMA, '{"name": "Ada", "age": 36}', None, []),
        (LLAMA, 'Write {"name": "f", "parameters": {}}', None, []),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1b2c3d4e"}]', "", ["{}"]),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", ['{"a": 1}']),
    ],
)
def test_what_models_write(format, text, content, arguments):
    expected = text if content is None else content, [("f", each) for each in arguments]
    assert parse(format, text) == parse(format, text, range(len(text))) == expected


def test_arguments_are_passed_on_as_they_come():
    parser = JsonCallParser(HERMES, {"f"}, only_one=False)
    _, (first,) = parser.push('<tool_call>{"name": "f", "arguments": {"a"')
    _, (second,) = parser.push(": 1")
    assert (first.name, first.arguments, second.name, second.arguments) == (
        "f",
        '{"a"',
        None,
        ": 1",
    )


def test_templates_with_other_formats_have_none():
    for template in ("<tool_call>{{ name }}<arg_key>", "<|start_header_id|>{{ role }}"):
        assert not isinstance(format_of(template), CallFormat)
