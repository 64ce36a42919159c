"""When a stream's text is written."""

import json
from contextlib import contextmanager

import trio

from lahar.models import Model
from lahar.protocol.logs import stderr_logger
from lahar.server.completions import Completions
from lahar.server.jobs import Planner
from lahar.server.metrics import Metrics
from lahar.server.replies import CompletionReply


class Pausing:
    """An engine, its program and its generation. It pauses before the last of its tokens."""

    context, cached_tokens, received = 64, 0, 0
    finish_reason = logprobs = None

    def __init__(self, model, text):
        self.model, self.resumed = model, trio.Event()
        self._tokens = [model.tokenizer.encode(char, add_special=False)[0] for char in text]

    def program(self):
        return self

    @contextmanager
    def generate(self, *_, **__):
        yield self

    admitted = generate

    def __aiter__(self):
        return self

    async def __anext__(self):
        if len(self._tokens) == 1:
            await self.resumed.wait()
            self.finish_reason = "length"
        return self._tokens.pop(0)


async def test_text_is_not_held_for_a_token_that_is_slow_to_come(folder, autojump_clock):
    engine, texts = Pausing(Model(folder), "1234"), []
    threads, plan = trio.CapacityLimiter(1), Planner(engine.model).completion
    endpoint = Completions(plan, CompletionReply, engine, threads, Metrics(), stderr_logger())
    begun = trio.Event()

    async def send(message):
        begun.set()
        for event in message.get("body", b"").decode().split("data: ")[1:]:
            if event.startswith("{"):
                texts.append(json.loads(event)["choices"][0]["text"])

    async with trio.open_nursery() as nursery:
        nursery.start_soon(endpoint, {"body": b'{"prompt": "a", "stream": true}'}, None, send)
        await begun.wait()
        await trio.sleep(0.6)
        in_the_pause = "".join(texts)
        engine.resumed.set()
    assert (in_the_pause, texts) == ("123", list("1234"))
