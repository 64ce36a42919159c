"""One enormous word, which is a tokenizer's worst case."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.servers import ENDLESS


def test_it_is_refused_and_another_stream_goes_on(server):
    def refusal(letter):
        with pytest.raises(openai.BadRequestError) as error:
            server.complete(letter * 131_072)
        return error.value.message

    options = {"seed": 1, "extra_body": ENDLESS}
    with (
        ThreadPoolExecutor() as pool,
        server.complete(stream=True, max_tokens=30_000, **options) as stream,
    ):
        refusals, text = [pool.submit(refusal, letter) for letter in "l \n"], ""
        while len(text) < 8 or not all(each.done() for each in refusals):
            text += next(stream).choices[0].text
    for each, tokens in zip(refusals, ["65,537", "65,537", "131,073"], strict=True):
        assert f"the prompt has {tokens} tokens" in each.result()
    assert text.startswith(
        server.complete(max_tokens=3, **options).choices[0].text.rstrip("\ufffd")
    )
