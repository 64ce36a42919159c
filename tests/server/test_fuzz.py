"""Random schemas, tools and bodies. LAHAR_FUZZ_SECONDS makes it run for that long."""

import copy
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

import pytest

from support import costly
from support.commands import front_end_processes, memory_cap
from support.servers import calling_checkpoint, serving

FAMILIES = ["hermes", "xml"]
SECONDS = float(os.environ.get("LAHAR_FUZZ_SECONDS", 0)) / len(FAMILIES)
SCALARS = [None, True, False, 0, -1, 1, 2, 7, 2**31, 2**64, 10**400, 0.5, -1e308, 1e-320]
TEXTS = ["", "a", "é", "\ud83c", "\0", "\n", '"', "\\", "#", "<tool_call>", "</think>", "a" * 5000]
PATTERNS = ["a*", "(", "(a|b)*c{3}", "(a{99}){99}", r"\p{L}+", "(?=a)b", r"(a)\1", "[^\\s\\S]"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object", "rock"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/none", "a", "#/$defs/a/items"]


def anything(draw, depth=3):
    match draw.randrange(4 if depth else 2):
        case 0:
            return draw.choice(SCALARS)
        case 1:
            return draw.choice(TEXTS)
        case 2:
            return [anything(draw, depth - 1) for _ in range(draw.randrange(4))]
    return {draw.choice(TEXTS): anything(draw, depth - 1) for _ in range(draw.randrange(4))}


def schema(draw, depth=4):
    def one():
        return schema(draw, depth - 1) if depth else draw.choice([True, False, {}])

    def several():
        return [one() for _ in range(draw.randrange(4))]

    def named():
        return {name: one() for name in draw.sample(["a", "b", "c>", ""], draw.randrange(4))}

    def size():
        return draw.choice([0, 1, 3, 1000, 10**6, 2**63, 0.1, -5])

    makers = {
        "type": lambda: draw.choice([*TYPES, draw.sample(TYPES, 2)]),
        "$ref": lambda: draw.choice(REFERENCES),
        "pattern": lambda: draw.choice(PATTERNS),
        "format": lambda: draw.choice(["date", "email", "uuid", "path"]),
        "required": lambda: draw.sample(["a", "b", "z"], draw.randrange(3)),
        "const": lambda: anything(draw),
        "enum": lambda: [anything(draw) for _ in range(draw.randrange(4))],
        "uniqueItems": lambda: True,
        **dict.fromkeys(["properties", "$defs", "patternProperties"], named),
        **dict.fromkeys(["items", "additionalProperties", "not", "propertyNames"], one),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength", "minProperties"], size),
        **dict.fromkeys(["minimum", "exclusiveMaximum", "multipleOf"], size),
    }
    if draw.random() < 0.003:
        return costly.chain(draw.choice([50, 500, 3000]), lambda next: {"items": next})
    return {key: makers[key]() for key in draw.sample(list(makers), draw.randrange(4))}


def request(draw):
    """The path, and the fields."""
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(anything(draw))}}
    fields = {
        "prompt": draw.choice(["a", [5, 6], ["a", "b"]]),
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": draw.choice(TEXTS)}]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
        ],
        "stream": draw.random() < 0.3,
        "seed": draw.randrange(99),
        "n": draw.choice([1, 1, 2]),
        "stop": draw.sample(TEXTS[:-1], 2),
        "logit_bias": {"70": 2},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    if draw.random() < 0.5:
        fields |= costly.held_to(schema(draw), strict=draw.random() < 0.5)
    if draw.random() < 0.5:
        fields |= costly.calling({"properties": {"a": schema(draw)}} | schema(draw, 1))
        fields["tool_choice"] = draw.choice(["auto", "required", {"function": {"name": "f"}}])
    return draw.choice(["/v1/chat/completions"] * 3 + ["/v1/completions"]), fields


def damaged(draw, value):
    """With one part, at any depth, replaced."""
    if not (isinstance(value, dict | list) and value) or draw.random() < 0.15:
        return anything(draw)
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = copy.copy(value)
    value[key] = damaged(draw, value[key])
    return value


def body(seed):
    path, fields = request(draw := random.Random(seed))
    for _ in range(draw.choice([0, 0, 1, 2])):
        fields = damaged(draw, fields)
    limited = fields | {"max_tokens": 8} if isinstance(fields, dict) else fields
    data = bytearray(json.dumps(limited).encode())
    if draw.random() < 0.05:
        data[draw.randrange(len(data))] = draw.choice(b'\0\xff{}[]"\\')
    return path, bytes(data)


@pytest.mark.timeout(SECONDS + 180)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_request_is_answered_or_refused(tmp_path, family):
    folder = calling_checkpoint(tmp_path / "tiny", family, context=512)
    with serving(tmp_path, folder, prefix=memory_cap()) as server, ThreadPoolExecutor(4) as pool:
        front_end, end = front_end_processes(server.process.pid)[0], time.monotonic() + SECONDS

        def ask(seed):
            status, text = server.request(*body(seed))
            assert status in (200, 400), (seed, text)
            assert "server_error" not in text, (seed, text)
            return status

        rounds = takewhile(lambda n: not n or time.monotonic() < end, count())
        statuses = [s for n in rounds for s in pool.map(ask, range(200 * n, 200 * n + 200))]
        print(f"{len(statuses):,} requests, of which {statuses.count(200):,} were answered")
        assert set(statuses) == {200, 400}
        assert front_end.is_running()
        server.wait_until_idle()
