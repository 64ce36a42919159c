"""Whatever the server answers, in any call format and API, it takes back as history."""

import json
from functools import cache, partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.models import Model
from lahar.server.apis import completions, messages, response_requests, responses
from lahar.server.apis.response_store import ResponseStore
from lahar.server.choices import Choice
from lahar.server.launch import ModelCard
from support import formats, servers
from support.answers import Chat
from support.models import tiny_checkpoint
from support.servers import HELLO

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "n": {"type": "integer"}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
CALLS = [{"n": 1, "port": 'Ob"\u706b'}, {"port": "b"}]
# As real templates do.
FUSSY = (
    "{% for m in messages if m.role == 'assistant' %}"
    "{% if not (m.content or m.tool_calls) %}{{ raise_exception('empty') }}{% endif %}"
    "{% if (m.tool_calls or []) | length > 1 %}{{ raise_exception('several') }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{% set _ = c.function.arguments.items() %}{% endfor %}"
    "{% endfor %}"
)
NAMES = [*formats.FAMILIES, *servers.FAMILIES, "prompted", "fussy"]


def chat_history(reply):
    return {"messages": [*HELLO, reply["choices"][0]["message"], *HELLO]}


def response_history(reply):
    return {"input": [*HELLO, *reply["output"], *HELLO]}


def message_history(reply):
    return {"messages": [*HELLO, {"role": "assistant", "content": reply["content"]}, *HELLO]}


APIS = [
    (completions.prepare_chat, completions.ChatReply, {"function": FUNCTION}, chat_history),
    (
        response_requests.prepare_response,
        partial(responses.ResponseReply, ResponseStore()),
        FUNCTION,
        response_history,
    ),
    (
        messages.prepare_message,
        messages.MessageReply,
        {"name": "f", "input_schema": SCHEMA},
        message_history,
    ),
]


@pytest.fixture(scope="module")
def written_by(tmp_path_factory):
    @cache
    def written(name):
        """The model, its card, and an answer with two calls, as its template writes it."""
        folder = tmp_path_factory.mktemp("history")
        if name in formats.FAMILIES:
            formats.checkpoint(folder, name)
        elif name == "prompted":
            tiny_checkpoint(folder)
        else:
            servers.calling_checkpoint(folder, name.replace("fussy", "hermes"))
        turn = formats.turn("Look.", CALLS) | {"role": "assistant"}
        asked = {"tools": [{"function": FUNCTION}]}
        first, longer = (
            Chat(Model(folder), **asked, messages=each).full_prompt
            for each in (HELLO, [*HELLO, turn])
        )
        if name == "fussy":
            path = folder / "chat_template.jinja"
            path.write_text(FUSSY + path.read_text())
        model = Model(folder)
        return model, ModelCard.of(model), longer[len(first.rstrip()) :].split("<|im_end|>")[0]

    return written


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(share=st.floats(0, 1), ends_turn=st.booleans())
def test_a_reply_that_is_cut_anywhere_goes_back(written_by, name, share, ends_turn):
    model, card, text = written_by(name)
    tokens = model.tokenizer.encode(text, add_special=False)
    tokens = [*tokens[: max(1, round(share * len(tokens)))], *[1] * ends_turn]
    for prepare, new_reply, tool, history in APIS:
        request = Chat(model, prepare, input=HELLO, tools=[tool]).request
        choice, reply = Choice(0, request, model.tokenizer, None, 0), new_reply(card, request)
        for count, token in enumerate(tokens, 1):
            finish = None if count < len(tokens) else "stop" if ends_turn else "length"
            reply.gather(choice, [delta := choice.answer.read(token, None, finish)])
            if delta.finish_reason:
                break
        answer = json.loads("".join(reply.whole([choice])))
        again = Chat(model, prepare, tools=[tool], **history(answer))
        assert again.prompt.count("hello") == 2
