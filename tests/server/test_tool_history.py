"""Tool loops as agents send them, through small templates that are as strict as published ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar.models import Model
from lahar.models.formats.results import in_call_order, one_call_each
from support.answers import Chat
from support.formats import FAMILIES, checkpoint, each_call
from support.servers import HELLO

THANKS = {"role": "user", "content": "thanks"}
ANSWER = {"role": "assistant", "content": "noon"}


def calling(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "tool_calls": calls}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": id.upper()}


def model_with(folder, family, body):
    """The template has the family's signs, in a comment, and shows that it takes tools."""
    signs = "{# " + "".join(FAMILIES[family].tags) + " #}"
    signs += "{{ tools[0].function.description if tools }}"
    (checkpoint(folder, family) / "chat_template.jinja").write_text(signs + body)
    return Model(folder)


def each_turn(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def gemma(folder, mention=""):
    responses = "{% for r in m.tool_responses %}{{ r.name }}={{ r.response }} {% endfor %}"
    turn = "({{ m.role }} " + each_call("{{ f.name }} ") + responses + "{{ m.content }})"
    return model_with(folder, "gemma", each_turn(turn) + "{# " + mention + " #}")


@given(order=st.permutations("abcd"), again=st.permutations("abc"))
def test_results_take_the_order_of_their_own_calls(order, again):
    def loop(first, second):
        rounds = [calling(*"abc"), *map(result, first), calling(*"cba"), *map(result, second)]
        return [*HELLO, THANKS, *rounds]

    assert in_call_order(loop(order, again)) == loop("abcd", "cba")


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        ("xyz", {"B": {"tool_call_id": "y"}, "A": {}, "C": {"tool_call_id": "w"}}),
        (
            "xyx",
            {"A": {"tool_call_id": "x"}, "C": {"tool_call_id": "x"}, "B": {"tool_call_id": "y"}},
        ),
        ([""] * 3, {name.upper(): {"tool_call_id": "", "name": name} for name in "cab"}),
        ([""] * 3, {text: {} for text in "ABC"}),
    ],
)
@pytest.mark.parametrize("are_apart", [False, True])
def test_a_result_finds_its_call_by_id_name_or_place(ids, results, are_apart):
    calls = [{"id": id, "function": {"name": name}} for id, name in zip(ids, "abc", strict=True)]
    lists = [[call] for call in calls] if are_apart else [calls]
    messages = [{"role": "assistant", "tool_calls": each} for each in lists]
    messages += [{"role": "tool", "content": text} | fields for text, fields in results.items()]

    def spelt(messages):
        return "".join(
            m.get("content") or "".join(call["function"]["name"] for call in m["tool_calls"])
            for m in messages
        )

    assert spelt(in_call_order(messages)) == "abcABC"
    assert spelt(one_call_each(messages)) == "aAbBcC"


def test_a_late_result_goes_back_to_its_call():
    a, b = calling("a"), calling("b")
    late = [a, THANKS, b, result("b"), result("a")]
    assert in_call_order(late) == [a, result("a"), THANKS, b, result("b")]


def test_text_between_a_call_and_its_result_joins_the_call():
    joined = calling("a") | ANSWER
    assert in_call_order([calling("a"), ANSWER, result("a")]) == [joined, result("a")]


def test_the_template_gets_results_in_that_order(tmp_path):
    model = model_with(tmp_path, "glm", each_turn("{{ m.content }} "))
    chat = Chat(model, messages=[*HELLO, calling("a", "b"), result("b"), result("a")])
    assert chat.prompt.split() == ["hello", "A", "B"]


@pytest.mark.parametrize(
    ("mention", "messages", "expected"),
    [
        ("", [calling("a", "b"), result("b"), result("a")], "(assistant a b a=A b=B )"),
        ("", [calling("a", "b"), *map(result, "xyz")], "(assistant a b a=X b=Y b=Z )"),
        ("", [calling("a"), result("a"), ANSWER, *HELLO], "(assistant a a=A noon)(user hello)"),
        ("", [calling("a"), result("a"), ANSWER], "(assistant a a=A )(assistant noon)"),
        ("tool_call_id", [calling("a"), result("a"), ANSWER], "(assistant a a=A )(assistant noon)"),
        ("", [result("a")], "(user A)"),
    ],
)
def test_gemma_gets_results_within_their_calls_message(tmp_path, mention, messages, expected):
    model = gemma(tmp_path, mention)
    assert Chat(model, messages=[*HELLO, *messages]).prompt == "(user hello)" + expected


def test_gemma_continues_an_answer_within_the_turn_of_its_results(tmp_path):
    messages = [*HELLO, calling("a"), result("a"), ANSWER]
    chat = Chat(gemma(tmp_path), messages=messages, continue_final_message=True)
    assert chat.prompt == "(user hello)(assistant a a=A noon"


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"enum": [1, 2], "default": 1}, "1"),
        ({"enum": ["a", None], "default": None}, "null"),
        ({"oneOf": [{"type": "array"}], "default": ["火"]}, '["火"]'),
        ({"enum": ["a"], "default": "a"}, "a"),
        ({"type": "integer", "default": 1}, "1"),
    ],
)
def test_harmony_shows_any_default(tmp_path, schema, shown):
    body = (
        "{% set x = tools[0].function.parameters.properties.x %}"
        "{{ '=' + (x.default if x.enum or x.oneOf else x.default | tojson) }}"
    )
    function = {"name": "f", "parameters": {"properties": {"x": schema, "y": True}}}
    chat = Chat(model_with(tmp_path, "harmony", body), tools=[{"function": function}])
    assert chat.prompt == "=" + shown


@pytest.mark.parametrize("results", [[], [result("a")]])
def test_a_user_may_interrupt_a_tool_loop(tmp_path, results):
    body = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('out of turn') if m.role != loop.cycle('user', 'assistant') }}"
        "{% endfor %}" + each_turn("{{ m.content }} ")
    )
    messages = [*HELLO, calling("a"), *results, THANKS]
    chat = Chat(model_with(tmp_path, "glm", body), messages=messages)
    assert chat.prompt.split() == ["hello", *["A"] * len(results), "thanks"]
