"""Requests that are too much, and clients that leave or stall."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import psutil
import pytest

from lahar.server.sandboxes import MAX_PREPARING
from support import costly
from support.commands import eventually, front_end_processes
from support.servers import ENDLESS, HELLO

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LONG = {"prompt": "hello", "max_tokens": 30_000, **ENDLESS}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def refusal(server, path, body, headers=None):
    status, text = server.request(path, body, headers)
    error = json.loads(text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return status, error


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (
            TEXT,
            {"prompt": [5] * 32768},
            "32,768 tokens, which leaves no room in the limit of 32,768",
        ),
        (TEXT, {"prompt": "l" * 131_072}, "limit of 32,768 tokens"),
        (CHAT, {"messages": [{"role": "user", "content": "l" * 2**22}]}, "limit of 32,768 tokens"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [280]}, "from 0 to 279"),
        (TEXT, {"prompt": [-1]}, "from 0 to 279"),
        (TEXT, {"prompt": [1, "a"]}, "a list of token ids"),
        (TEXT, {"prompt": None}, "required"),
        (TEXT, {"n": 129}, "less than or equal to 128"),
        (TEXT, {"n": 41}, "limit of 40 (max_queue)"),
        (TEXT, {"n": 2, "prompt": ["a"] * 65}, "limit of 128"),
        (TEXT, {"max_tokens": 0}, "greater than or equal to 1"),
        (TEXT, {"temperature": "hot"}, "valid number"),
        (TEXT, {"logit_bias": {"280": 1}}, "from 0 to 279"),
        (TEXT, {"logit_bias": dict.fromkeys(range(1025), "bad")}, "limit of 1,024"),
        (TEXT, {"logprobs": 21}, "20"),
        (TEXT, {"stop": ["a"] * 33}, "at most 32"),
        (TEXT, {"suffix": "end"}, "not supported"),
        (TEXT, {"best_of": 3}, "not supported"),
        (CHAT, {"mirostat": 2}, "not supported"),
        (CHAT, {"repetition_penalty": 0}, "greater than"),
        (CHAT, {"min_tokens": 9, "max_tokens": 8}, "more than max_tokens"),
        (CHAT, {"stop_token_ids": [280]}, "from 0 to 279"),
        (CHAT, {"logit_bias": [5]}, "holds pairs"),
        (CHAT, {"continue_final_message": True}, "the assistant's"),
        (CHAT, {"messages": []}, "at least 1"),
        (CHAT, {"messages": [IMAGE]}, "only parts such as"),
        (CHAT, {"messages": [{"role": "user", "text": "hello"}]}, "needs content"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"tool_choice": "required"}, "not in tools"),
        (CHAT, {"tool_choice": "any"}, '"required"'),
        (CHAT, schema({"type": "rock"}), "Invalid type: rock"),
        (CHAT, costly.held_to({"type": "array", "uniqueItems": True}), "uniqueItems"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(server, path, fields, cause):
    status, error = refusal(server, path, json.dumps({"prompt": "a", "messages": HELLO} | fields))
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == next(iter(fields))
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, b" " * (8 * 2**20 + 1), 413, "limit of 8 MiB"),
        (TEXT, [b" " * 2**20] * 12, 413, "limit of 8 MiB"),
        (TEXT, b"[" * 10**6, 400, "limit of 64 levels"),
        (TEXT, b'{"a":' * 65 + b"1" + b"}" * 65, 400, "limit of 64 levels"),
        (TEXT, b"{", 400, "not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (TEXT, b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (TEXT, b"[]", 400, "JSON object"),
        (TEXT, None, 405, "no GET /v1/completions"),
        ("/v2/chat/completions", b"{}", 404, CHAT),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_a_bad_body_or_route(server, path, body, status, cause):
    found, error = refusal(server, path, body)
    assert found == status
    assert cause in error["message"]


def test_what_changes_nothing_is_ignored(server):
    idle = {"repetition_penalty": 1.0, "top_k": -1, "stop": None, "tools": None, "novelty": [1]}
    options = {"seed": 1, "max_tokens": 8}
    plain = server.chat(**options)
    assert server.chat(user="me", store=False, extra_body=idle, **options).choices == plain.choices
    halves = json.dumps({"messages": [{"role": "user", "content": "\ud83c"}], **options})
    assert server.request(CHAT, halves)[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_without_a_key_web_pages_are_refused(server, headers, status):
    assert server.request(TEXT, '{"prompt": "a", "max_tokens": 1}', headers)[0] == status


def test_a_full_queue_gives_503_until_there_is_room(server):
    with server.post_without_reading(n=40, **LONG):
        eventually(lambda: server.sequences() == 40)
        with pytest.raises(openai.InternalServerError, match="limit of 40 sequences") as refused:
            server.complete()
        assert (refused.value.status_code, refused.value.code) == (503, "queue_full")
    server.wait_until_idle()
    assert server.complete(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_that_request_alone(server, stream):
    before = server.metrics()
    options = {"temperature": 0, "logit_bias": {"70": 100}, "extra_body": ENDLESS}
    with server.complete(stream=True, max_tokens=30_000, **options) as other:
        with server.post_without_reading(stream=stream, n=2, **LONG):
            eventually(lambda: server.sequences() == 3)
        eventually(lambda: server.sequences() == 1)
        assert [chunk.choices[0].text for chunk in islice(other, 200)] == ["c"] * 200
        assert server.sequences() == 1
    server.wait_until_idle()
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    assert grown["lahar_requests_total/cancelled"] == 2
    assert grown["lahar_completion_tokens_total"] < 30_000


def test_a_client_that_stops_reading_stalls_nobody(server):
    before = server.metrics()["lahar_requests_total/completed"]
    with server.post_without_reading(stream=True, n=16, logprobs=20, **LONG | {"max_tokens": 200}):
        eventually(server.sequences)
        assert server.complete(max_tokens=50, extra_body=ENDLESS).usage.completion_tokens == 50
        server.wait_until_idle()
        assert server.complete(max_tokens=50, extra_body=ENDLESS).usage.completion_tokens == 50
        # Its tokens are all generated, and its answer is still stuck.
        assert server.metrics()["lahar_requests_total/completed"] == before + 2


@pytest.mark.full
def test_memory_is_flat_over_2000_requests(server):
    def ask(number):
        fields = {"max_tokens": 2, "stream": number % 2 == 0, "n": 0 if number % 10 == 9 else 1}
        if number % 25 == 0:
            fields |= schema({"const": number})
        body = {"messages": [{"role": "user", "content": str(number)}], **fields}
        return server.request(CHAT, json.dumps(body))[0]

    def resident_after(numbers):
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(ask, numbers)) == [400 if n % 10 == 9 else 200 for n in numbers]
        return [process.memory_info().rss for process in processes]

    parent = psutil.Process(server.process.pid)
    front_end = front_end_processes(parent.pid)[0]
    processes, files = [parent, *parent.children()], front_end.num_fds()
    # A KV page becomes resident at its first use, with 2 MiB around it. How many the requests use
    # at once depends on their timing, so first use more than they can.
    crowd = {"prompt": ["hello"] * 32, "max_tokens": 40, **ENDLESS}
    assert server.request(TEXT, json.dumps(crowd))[0] == 200
    warm, later = resident_after(range(500)), resident_after(range(500, 2500))
    print([(after - before) / 2**20 for before, after in zip(warm, later, strict=True)])
    assert max(after - before for before, after in zip(warm, later, strict=True)) < 4 * 2**20
    eventually(lambda: front_end.num_fds() <= files + MAX_PREPARING)
