"""Each parameter, through the official client."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support import reference
from support.models import tokenizer_of
from support.servers import ENDLESS, HELLO
from support.tools import ROOT

PROMPT = reference.random_prompt(12)
CHAT_TEXT = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tokenizer_of(folder)


@pytest.fixture(scope="module")
def favour(tokenizer):
    return lambda letters, bias=100: {str(tokenizer.token_to_id(c)): bias for c in letters}


def text_of(server, prompt=PROMPT, max_tokens=24, extra=None, **options):
    answer = server.complete(
        prompt, max_tokens=max_tokens, extra_body=ENDLESS | (extra or {}), **options
    )
    return answer.choices[0].text


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def test_greedy_answers_equal_transformers(server, folder, tokenizer):
    expected = reference.greedy(folder, PROMPT, 12)
    assert len(expected) > 4
    assert text_of(server, PROMPT, len(expected), temperature=0) == tokenizer.decode(expected)

    prompt = tokenizer.encode(CHAT_TEXT).ids
    expected = reference.greedy(folder, prompt, 12)
    assert len(expected) > 4
    answer = server.chat(temperature=0, max_tokens=len(expected), extra_body=ENDLESS)
    ChatCompletion.model_validate(answer.to_dict())
    assert answer.choices[0].message.content == tokenizer.decode(expected)
    assert (answer.model, answer.choices[0].finish_reason) == ("tiny", "length")
    assert answer.usage.prompt_tokens == len(prompt)
    assert answer.usage.total_tokens == len(prompt) + len(expected)


def test_a_stream_joins_to_the_plain_answer_and_ends_with_usage(server):
    options = {"seed": 1, "n": 2, "max_tokens": 40, "extra_body": ENDLESS}
    plain = server.chat(**options)
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **options)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (last.choices, last.usage) == ([], plain.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for whole in plain.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == whole.index]
        assert "".join(c.delta.content or "" for c in own) == whole.message.content
        assert [c.delta.role for c in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [c.finish_reason for c in own] == [*[None] * (len(own) - 1), "length"]


def test_characters_that_span_tokens_are_streamed_whole(server):
    text = "🌋火山 é👩‍🔬"
    forced = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": text}}}
    plain = server.chat(response_format=forced)
    pieces = [
        c.choices[0].delta.content or "" for c in server.chat(response_format=forced, stream=True)
    ]
    assert plain.usage.completion_tokens >= len(text.encode())
    assert "".join(pieces) == plain.choices[0].message.content == f'"{text}"'


def test_bytes_that_are_not_utf8_are_the_same_when_streamed(server):
    options = {"seed": 3, "max_tokens": 100, "extra_body": ENDLESS}
    plain = server.complete(**options).choices[0].text
    assert "\ufffd" in plain
    assert "".join(c.choices[0].text for c in server.complete(stream=True, **options)) == plain


def test_a_prompt_may_be_text_or_ids_or_several(server, tokenizer):
    ids = [tokenizer.encode(text).ids for text in ("one", "the other")]
    options = {"seed": 5, "n": 2, "extra_body": ENDLESS}
    alone = [c.text for prompt in ids for c in server.complete(prompt, **options).choices]
    for prompts in (ids, ["one", "the other"]):
        answer = server.complete(prompts, **options)
        assert [(c.index, c.text) for c in answer.choices] == list(enumerate(alone))
        assert answer.usage.prompt_tokens == sum(map(len, ids))
        assert answer.usage.completion_tokens == 4 * 16
    assert server.complete("one", echo=True, **options).choices[0].text == "one" + alone[0]


def test_content_may_be_parts(server):
    parts = [{"type": "text", "text": "be"}, {"type": "text", "text": "brief"}]
    answers = [
        server.chat([{"role": role, "content": content}, *HELLO], seed=1, max_tokens=12)
        for role, content in (("developer", parts), ("system", "be\nbrief"))
    ]
    assert answers[0].choices == answers[1].choices
    assert answers[0].usage == answers[1].usage


def test_seeds(server):
    assert text_of(server, seed=-7) == text_of(server, seed=-7) != text_of(server, seed=8)
    assert text_of(server) != text_of(server)
    answers = [server.complete(seed=seed, n=3, extra_body=ENDLESS) for seed in (1, 2)]
    assert len({choice.text for answer in answers for choice in answer.choices}) == 6


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_likeliest(server, narrow):
    greedy = text_of(server, temperature=0)
    assert text_of(server, seed=1, extra=narrow) == greedy != text_of(server, seed=1)


def test_bias_and_penalties(server, favour):
    assert text_of(server, logit_bias=favour("a")) == "a" * 24
    options = {"temperature": 0, "logit_bias": favour("abcdefgh")}
    free = Counter(text_of(server, max_tokens=48, **options))
    taxed = Counter(text_of(server, max_tokens=48, frequency_penalty=2, **options))
    assert max(taxed.values()) < max(free.values())
    lured, repelled = (text_of(server, presence_penalty=p, **options) for p in (-2, 2))
    assert len(set(lured)) < len(set(repelled))


def test_what_ends_an_answer(server):
    def ending(**options):
        answer = server.chat(logit_bias={"3": 100}, **options)
        choice = answer.choices[0]
        return choice.finish_reason, answer.usage.completion_tokens, choice.message.content

    assert ending() == ("stop", 1, "")
    assert ending(max_tokens=5, extra_body=ENDLESS) == ("length", 5, "")
    assert ending(max_tokens=5, max_completion_tokens=3, extra_body=ENDLESS) == ("length", 3, "")


def test_a_stop_string_is_found_across_tokens_and_never_shown(server, favour):
    options = {"seed": 2, "temperature": 3, "max_tokens": 60, "logit_bias": favour("abcd")}
    text = server.complete(**options).choices[0].text
    stop = text[20:25]
    expected = text[: text.index(stop)]
    answer = server.complete(stop=["never", stop], **options)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected, "stop")
    assert answer.usage.completion_tokens == len(expected + stop)
    assert (
        "".join(c.choices[0].text for c in server.complete(stop=stop, stream=True, **options))
        == expected
    )
    assert server.complete(stop=text[-3:] + "!", **options).choices[0].text == text


def test_logprobs_equal_transformers(server, folder, tokenizer, favour):
    options = {"logprobs": True, "top_logprobs": 5, "max_tokens": 4, "logit_bias": favour("q")}
    scores = server.chat(**options).choices[0].logprobs.content
    prompt, q = tokenizer.encode(CHAT_TEXT).ids, tokenizer.token_to_id("q")
    rows = reference.logits(folder, [*prompt, q, q, q])[-4:]
    for score, row in zip(scores, map(log_softmax, rows), strict=True):
        assert (score.token, score.bytes) == ("q", [ord("q")])
        found = [score.logprob, *(other.logprob for other in score.top_logprobs)]
        expected = [row[q], *np.sort(row)[:-6:-1]]
        assert found == pytest.approx(expected, abs=reference.LOGIT_TOLERANCE)
    streamed = [c.choices[0].logprobs for c in server.chat(stream=True, **options)]
    assert [score for each in streamed if each for score in each.content] == scores

    old = server.complete(prompt, logprobs=2, max_tokens=4, logit_bias=favour("q"))
    old = old.choices[0].logprobs
    assert (old.tokens, old.text_offset) == (["q"] * 4, [0, 1, 2, 3])
    assert old.token_logprobs == [score.logprob for score in scores]
    for top, score in zip(old.top_logprobs, scores, strict=True):
        assert top == {each.token: each.logprob for each in (*score.top_logprobs[:2], score)}


def test_usage_counts_cached_tokens(server):
    prompt = reference.random_prompt(200, seed=9)
    usages = [server.complete(prompt, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 192]


class Vent(pydantic.BaseModel):
    kind: Literal["fissure", "cone"]
    is_open: bool


class Volcano(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[A-Z][a-z]{2,6}$")
    height: int = pydantic.Field(ge=0, le=9000)
    vents: list[Vent] = pydantic.Field(min_length=1, max_length=2)


def test_a_schema_is_obeyed_beside_a_free_answer(server):
    with ThreadPoolExecutor() as pool:
        free = pool.submit(text_of, server, max_tokens=60, seed=1)
        answer = server.client.chat.completions.parse(
            model="any", messages=HELLO, response_format=Volcano, n=3, seed=1
        )
    assert free.result() == text_of(server, max_tokens=60, seed=1)
    assert len({choice.message.content for choice in answer.choices}) == 3
    for choice in answer.choices:
        assert (type(choice.message.parsed), choice.finish_reason) == (Volcano, "stop")
        jsonschema.validate(json.loads(choice.message.content), Volcano.model_json_schema())


def test_json_mode_gives_an_object_and_a_number_can_end(server, favour):
    options = {"seed": 1, "max_tokens": 200, "logit_bias": favour('}"', 8)}
    answer = server.chat(response_format={"type": "json_object"}, **options)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    number = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "integer"}}}
    choice = server.chat(response_format=number, seed=1, logit_bias={"1": 100}).choices[0]
    assert (type(json.loads(choice.message.content)), choice.finish_reason) == (int, "stop")


def test_models_status_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    for name in ("tiny", "any/name"):
        assert server.client.models.retrieve(name) == server.client.models.list().data[0]
    status = server.status()
    assert (status["model"], status["ready"], status["context"]) == ("tiny", True, 32768)
    assert [(w["name"], w["device"], w["layers"]) for w in status["workers"]] == [
        ("worker-0", "cpu", [0, 0]),
        ("worker-1", "cpu", [1, 1]),
    ]
    before = server.metrics()
    text_of(server, max_tokens=5)
    assert server.request("/v1/completions", "{}")[0] == 400
    after = server.metrics()
    expected = {
        "lahar_requests_total/completed": 1,
        "lahar_requests_total/refused": 1,
        "lahar_prompt_tokens_total": len(PROMPT),
        "lahar_completion_tokens_total": 5,
        "lahar_time_to_first_token_seconds_count": 1,
        "lahar_time_per_token_seconds_count": 1,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert (after["lahar_ready"], after["lahar_workers"], after["lahar_kv_tokens"]) == (1, 2, 2**17)
    manual = (ROOT / "docs" / "serving.md").read_text()
    names = {re.sub(r"(_bucket|_count|_sum)?(/.*)?$", "", name) for name in after}
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_echo_gives_the_logprobs_of_the_prompt(server, folder):
    """It is longer than a step's rows, and its start is in the prefix cache."""
    text = "héllo wor" * 20
    ids = tokenizer_of(folder).encode(text).ids
    server.complete(text, max_tokens=1)
    options = {"echo": True, "logprobs": 1, "temperature": 0, "extra_body": ENDLESS}
    (choice,) = server.complete(text, max_tokens=2, **options).choices
    found, logits = choice.logprobs, reference.logits(folder, ids).astype(float)
    expected = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    assert (choice.text[: len(text)], len(found.tokens)) == (text, len(ids) + 2)
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(
        found.token_logprobs[1 : len(ids)], expected[range(len(ids) - 1), ids[1:]], atol=0.02
    )
    assert (found.text_offset[:2], found.text_offset[len(ids)]) == ([0, 0], len(text))
    alone = server.complete(text, max_tokens=0, **options)
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (text, 0)
    assert alone.choices[0].logprobs.tokens == found.tokens[: len(ids)]


def test_min_tokens_holds_back_the_end(server):
    eager = {"logit_bias": {"3": 100}, "temperature": 0}
    assert server.complete(**eager).usage.completion_tokens == 1
    assert server.complete(**eager, extra_body={"min_tokens": 5}).usage.completion_tokens == 6


def test_a_repetition_penalty_gives_the_tokens_of_transformers(server, folder):
    ids = tokenizer_of(folder).encode("hello").ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(
        torch.tensor([ids]), max_new_tokens=24, repetition_penalty=1.7, eos_token_id=-1
    )[0, len(ids) :].tolist()
    ours = server.complete(
        max_tokens=24, temperature=0, extra_body=ENDLESS | {"repetition_penalty": 1.7}
    )
    assert ours.choices[0].text == tokenizer_of(folder).decode(theirs)


def test_a_prediction_is_counted_and_changes_nothing(server, favour):
    options = {"max_tokens": 60, "logit_bias": favour("ABCDEFGHIJ", 30), "seed": 1}
    text = server.chat(**options).choices[0].message.content
    guess = {"type": "content", "content": f"{text[:30]}!{text[31:]}"}
    drafted = server.metrics()["lahar_drafted_tokens_total"]
    guessed = server.chat(prediction=guess, **options)
    details = guessed.usage.completion_tokens_details
    assert guessed.choices[0].message.content == text
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (59, 1)
    assert server.metrics()["lahar_drafted_tokens_total"] > drafted
