"""The Responses and Messages APIs, through the official clients and their strict types."""

import json

import anthropic
import openai
import pydantic
import pytest

from support.models import tokenizer_of
from support.servers import HELLO, script, serving, thinking_checkpoint

KEY = "sesame"
ORIGIN = "http://localhost:3000"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
each_way = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("apis")
    folder = thinking_checkpoint(home / "tiny", context=1024)
    flags = f"--api-key={KEY}", f"--cors-origin={ORIGIN}/"
    with serving(home, folder, *flags, key=KEY) as server:
        strict = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        url = f"http://127.0.0.1:{server.port}"
        with (
            openai.OpenAI(base_url=url, http_client=direct(openai), **strict) as server.openai,
            anthropic.Anthropic(base_url=url, http_client=direct(anthropic), **strict) as claude,
        ):
            server.claude, server.folder = claude, folder
            server.thinks = script(folder, "a", "</think>", "f", "<|im_end|>")
            server.thinks["logit_bias"] |= {"1": -100}
            yield server


def direct(sdk):
    return sdk.DefaultHttpxClient(trust_env=False)


def respond(server, is_streamed, **fields):
    fields = {"model": "any", "extra_body": server.thinks} | fields
    if not is_streamed:
        return server.openai.responses.create(**fields)
    events = list(server.openai.responses.create(stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for item in response.output:
        own = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(own) == (getattr(item, "arguments", None) or item.content[0].text)
    return response


def message(server, is_streamed, messages=HELLO, **fields):
    usual = {"model": "any", "max_tokens": 200, "messages": messages, "extra_body": server.thinks}
    if not is_streamed:
        return server.claude.messages.create(**usual | fields)
    with server.claude.messages.stream(**usual | fields) as stream:
        return stream.get_final_message()


def prompt_tokens(server, messages, **fields):
    return server.chat(messages, max_tokens=1, **fields).usage.prompt_tokens


def chat_history(reasoning):
    call = {"id": "c", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    return [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "ash"},
    ]


CHAT_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]


@each_way
def test_a_tool_loop_in_responses(server, is_streamed):
    tools = [{"type": "function", "name": "f", "parameters": CITY, "strict": True}]
    usual = {"instructions": "Be brief.", "tools": tools, "parallel_tool_calls": False}
    first = respond(server, is_streamed, input="hello", tool_choice="required", **usual)
    thought, call = first.output
    assert (first.status, set(thought.content[0].text)) == ("completed", {"a"})
    assert (call.type, call.name, call.arguments) == ("function_call", "f", '{"city": "Oslo"}')
    assert first.usage.output_tokens_details.reasoning_tokens == len(thought.content[0].text)
    assert server.openai.responses.retrieve(first.id) == first

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "ash"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    expected = prompt_tokens(server, chat_history(thought.content[0].text), tools=CHAT_TOOLS)
    for history in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*HELLO, *first.output, result]},
        {"input": [*HELLO, *references, result]},
    ):
        second = respond(server, is_streamed, **history, **usual)
        assert [item.type for item in second.output] == ["reasoning", "message"]
        assert (second.usage.input_tokens, "f" in second.output_text) == (expected, True)


def test_a_function_in_a_namespace(server):
    member = {"type": "function", "name": "f", "parameters": CITY}
    tools = [{"type": "namespace", "name": "maps", "description": "", "tools": [member]}]
    usual = {"tools": tools, "parallel_tool_calls": False, "tool_choice": "required"}
    first = respond(server, True, input="hello", **usual)
    assert (first.output[-1].namespace, first.output[-1].name) == ("maps", "f")
    second = respond(server, False, input="more", previous_response_id=first.id, **usual)
    assert second.usage.input_tokens > first.usage.input_tokens + len('"maps.f"')


@each_way
def test_a_response_that_is_cut_is_incomplete(server, is_streamed):
    cut = respond(server, is_streamed, input="hello", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.status, item.content[0].text) for item in cut.output] == [("incomplete", "aaa")]


class Answer(pydantic.BaseModel):
    is_hot: bool


def test_structured_output_through_each_clients_own_helper(server):
    asked = {"model": "any", "extra_body": {"think": False}}
    with server.openai.responses.stream(input="hello", text_format=Answer, **asked) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Answer)
    parsed = server.claude.messages.parse(
        messages=HELLO, max_tokens=50, output_format=Answer, **asked
    )
    assert isinstance(parsed.parsed_output, Answer)


def test_a_response_that_is_not_stored_cannot_be_continued(server):
    deleted = respond(server, False, input="hello", max_output_tokens=1)
    server.openai.responses.delete(deleted.id)
    for gone in (deleted, respond(server, False, input="hi", max_output_tokens=1, store=False)):
        with pytest.raises(openai.NotFoundError, match=gone.id) as refusal:
            respond(server, False, input="more", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


@each_way
def test_a_tool_loop_in_messages(server, is_streamed):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1"}
    usual = {"tools": [{"name": "f", "input_schema": CITY}]}
    usual["system"] = [billing, {"type": "text", "text": "Be brief."}]
    first = message(server, is_streamed, tool_choice={"type": "tool", "name": "f"}, **usual)
    thought, call = first.content
    assert (first.stop_reason, set(thought.thinking)) == ("tool_use", {"a"})
    assert (call.name, call.input, bool(thought.signature)) == ("f", {"city": "Oslo"}, True)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "ash"}
    history = [*HELLO, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    second = message(server, is_streamed, history, **usual)
    assert [block.type for block in second.content] == ["thinking", "text"]
    assert (second.stop_reason, second.usage.cache_read_input_tokens > 0) == ("end_turn", True)
    counted = server.claude.messages.count_tokens(model="any", messages=history, **usual)
    expected = prompt_tokens(server, chat_history(thought.thinking), tools=CHAT_TOOLS)
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == expected
    assert counted.input_tokens == expected


@each_way
def test_how_a_message_stops(server, is_streamed):
    plain = {"thinking": {"type": "disabled"}, "extra_body": script(server.folder, "a", "f")}
    cut = message(server, is_streamed, max_tokens=2, **plain)
    assert (cut.stop_reason, cut.content[0].text, cut.usage.output_tokens) == (
        "max_tokens",
        "aa",
        2,
    )
    stopped = message(server, is_streamed, stop_sequences=["x", "af"], **plain)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "af")


def test_a_final_assistant_message_is_continued(server):
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    text = "<|im_start|>user\nhello<|im_end|><|im_start|>assistant\nIt is"
    expected = server.complete(
        tokenizer_of(server.folder).encode(text, add_special_tokens=False).ids, temperature=0
    )
    greedy = {"max_tokens": 16, "extra_body": {"temperature": 0}}
    assert message(server, False, begun, **greedy).content[0].text == expected.choices[0].text
    greedy["extra_body"]["continue_final_message"] = True
    assert server.chat(begun, **greedy).choices[0].message.content == expected.choices[0].text
    assert prompt_tokens(server, begun) > expected.usage.prompt_tokens


PICTURE = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "image parts"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
        ({"messages": []}, "messages"),
    ],
)
def test_messages_are_refused_in_anthropics_shape(server, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
        message(server, False, **fields)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": "a" * 2000}, "input", "maximum context length is 1024 tokens"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input",
            "input_image",
        ),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"background": True}, "background", "not supported"),
    ],
)
def test_responses_are_refused_by_name(server, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        respond(server, False, **{"input": "hello"} | fields)
    assert refusal.value.param == param


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


CALL = {"type": "function_call", "call_id": "c", "name": "f"}
RESULT = {"type": "tool_result", "tool_use_id": "c"}
GROUP = {"type": "namespace", "name": "g", "tools": [{"name": "f", "strict": 5}]}


@pytest.mark.parametrize(
    ("path", "fields", "place"),
    [
        ("messages", {"system": 5}, "system"),
        ("messages", {"messages": [said("user", RESULT, PICTURE)]}, "messages.0.content"),
        (
            "messages",
            {"messages": [said("user", RESULT, RESULT | {"tool_use_id": 5})]},
            "messages.0.content.1.tool_use_id",
        ),
        (
            "messages",
            {"messages": [*HELLO, said("assistant", "a", {"type": "tool_use"})]},
            "messages.1.content.1.name",
        ),
        ("messages", {"tools": [{"name": "f", "input_schema": 5}]}, "tools.0.input_schema"),
        ("responses", {"instructions": 5}, "instructions"),
        ("responses", {"input": [CALL, CALL, said("nobody")]}, "input.2.role"),
        ("responses", {"input": [CALL, CALL | {"call_id": 5}]}, "input.1.call_id"),
        ("responses", {"tools": [GROUP, {"name": "f"}]}, "tools.0.tools.0.strict"),
        ("responses", {"input": [CALL | {"arguments": [1]}]}, "input.0.arguments.str"),
        ("responses", {"tools": [GROUP, 5]}, "tools.1"),
    ],
)
def test_an_error_names_the_place_in_the_request(server, path, fields, place):
    usual = {"system": "s", "instructions": "s", "messages": HELLO, "input": "a", "max_tokens": 1}
    status, text = server.request(f"/v1/{path}", json.dumps(usual | fields))
    assert (status, json.loads(text)["error"]["message"].split(":")[0]) == (400, place)


def test_each_client_needs_the_key_and_lists_the_model(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.claude.with_options(api_key="wrong").messages.create(
            model="any", max_tokens=1, messages=HELLO
        )
    assert refusal.value.body["error"]["type"] == "authentication_error"
    assert [model.id for model in server.claude.models.list()] == ["tiny"]
    assert [(m.id, m.max_model_len) for m in server.openai.models.list()] == [("tiny", 1024)]
    assert server.request("/v1/health", headers={})[0] == 200


def test_tokenize_and_detokenize(server):
    def post(path, **fields):
        status, text = server.request(path, json.dumps(fields))
        return json.loads(text) if status == 200 else status

    text, reference = "héllo<|im_end|>", tokenizer_of(server.folder)
    ids = reference.encode(text, add_special_tokens=False).ids
    assert post("/tokenize", content=text)["tokens"] == ids
    assert post("/v1/tokenize", prompt=text)["tokens"] == reference.encode(text).ids
    assert post("/tokenize", messages=HELLO)["count"] == prompt_tokens(server, HELLO)
    pieces = [each["piece"] for each in post("/tokenize", content="hé", with_pieces=True)["tokens"]]
    assert pieces == ["h", [0xC3], [0xA9]]
    assert post("/detokenize", tokens=ids) == {"content": text, "prompt": text}
    assert post("/detokenize", tokens=[10**6]) == post("/tokenize", content=5) == 400


def test_only_a_listed_origin_passes_its_preflight(server):
    def ask(method, origin, **headers):
        with direct(openai) as http:
            url = f"http://127.0.0.1:{server.port}/v1/models"
            reply = http.request(method, url, headers={"origin": origin, **headers})
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    preflight = {"access-control-request-method": "POST"}
    preflight["access-control-request-headers"] = "authorization, x-api-key"
    assert ask("OPTIONS", ORIGIN, **preflight) == (200, ORIGIN)
    assert ask("OPTIONS", "http://localhost:3001", **preflight) == (400, None)
    assert ask("GET", ORIGIN, authorization=f"Bearer {KEY}") == (200, ORIGIN)
    assert ask("GET", ORIGIN) == (401, ORIGIN)
