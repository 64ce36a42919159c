"""When a stream's text is written."""

from contextlib import contextmanager

import trio

from lahar.models import Model
from lahar.server.choices import Choice
from lahar.server.launch import ModelCard
from lahar.server.preparing import Preparer
from lahar.server.schemas import CompletionRequest


class Pausing:
    """A program and its generation. It pauses before the last of its tokens."""

    context, cached_tokens, predicted_tokens, received = 64, 0, 0, 0
    finish_reason = logprobs = None

    def __init__(self, model, text):
        self.resumed = trio.Event()
        self._tokens = [model.tokenizer.encode(char, add_special=False)[0] for char in text]

    @contextmanager
    def generate(self, *_, **__):
        yield self

    def __aiter__(self):
        return self

    async def __anext__(self):
        if len(self._tokens) == 1:
            await self.resumed.wait()
            self.finish_reason = "length"
        return self._tokens.pop(0)


async def test_text_is_not_held_for_a_token_that_is_slow_to_come(folder, autojump_clock):
    model, texts = Model(folder), []
    program = Pausing(model, "1234")
    request = Preparer(ModelCard.of(model)).completion(
        CompletionRequest(prompt="a", stream=True), 64
    )
    choice = Choice(0, request, model.tokenizer, None, 0)

    async def emit(_, deltas):
        texts.extend(delta.text for delta in deltas)

    async with trio.open_nursery() as nursery:
        await nursery.start(choice.run, program, emit)
        nursery.start_soon(choice.emit_in_pauses, emit)
        await trio.sleep(0.6)
        in_the_pause = "".join(texts)
        program.resumed.set()
    assert (in_the_pause, texts) == ("123", list("1234"))
