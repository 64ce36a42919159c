"""The served model, through the ZeroMQ client. Expected values come from transformers."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import trio

import lahar
from lahar import GraphError, LaharError, Sampling
from lahar.local import open_cluster, worker_configs
from lahar.protocol import system
from lahar.protocol.client.asynchronous import connect_service
from lahar.protocol.shortcut import Shortcut
from lahar.scheduler.config import SchedulerConfig
from lahar.server.served_models import load_served

NEAR_TIE = 0.05
VOCABULARY = 272


@pytest.fixture(scope="module")
def reference(tiny_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)

    def logits(prompt, tokens):
        """Those from which each of `tokens` was drawn."""
        with torch.no_grad():
            return (
                model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :].numpy()
            )

    return logits


@asynccontextmanager
async def serving(folder, device="cpu", workers=2, max_memory=None, **room):
    configs = worker_configs(workers, device=device, max_memory=max_memory)
    async with open_cluster(configs) as scheduler, connect_service(scheduler.address) as client:
        program = await load_served(scheduler, client, lahar.Model(folder), SchedulerConfig(**room))
        yield scheduler.address, SimpleNamespace(client=client, program=program)


async def collect(generation):
    return [token async for token in generation]


def assert_greedy(logits, tokens):
    chosen = logits[np.arange(len(tokens)), tokens]
    assert (logits.max(1) - chosen).max() < NEAR_TIE


def mask_of(ids):
    return np.packbits(np.isin(np.arange(288), ids), bitorder="little").view(np.int32)


async def idle_status(client):
    with trio.fail_after(60):
        while True:
            status = (await client.status()).serving
            if not (status.running or status.waiting or status.kv_tokens_used):
                return status
            await trio.sleep(0.01)


@pytest.mark.parametrize(
    ("device", "kv_tokens"), [pytest.param("auto", None, marks=pytest.mark.slow), ("cpu", 384)]
)
async def test_sixteen_requests_give_what_each_gives_alone(
    tiny_folder, reference, device, kv_tokens
):
    rng = np.random.default_rng(0)
    shared = rng.integers(4, VOCABULARY, 140).tolist()
    prompts = [
        shared[: 70 * (n % 3)] + rng.integers(4, VOCABULARY, rng.integers(1, 60)).tolist()
        for n in range(16)
    ]
    async with serving(tiny_folder, device, kv_tokens=kv_tokens) as (_, served):
        await collect(served.program.generate(shared, max_tokens=1))
        generations = [
            served.program.generate(p, max_tokens=20 + 4 * n) for n, p in enumerate(prompts)
        ]
        answers = [await collect(generation) for generation in generations]
        status = await idle_status(served.client)
    assert [len(tokens) for tokens in answers] == [20 + 4 * n for n in range(16)]
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert_greedy(reference(prompt, tokens), tokens)
    assert {64, 128} <= {generation.cached_tokens for generation in generations}
    assert (status.preemptions > 0) == bool(kv_tokens)


@pytest.mark.parametrize("device", [pytest.param("auto", marks=pytest.mark.slow), "cpu"])
async def test_penalties_biases_masks_and_logprobs_share_steps(tiny_folder, reference, device):
    prompt, bias = [5, 6, 7], {9: 7.0, 200: 6.0, 271: -100.0}
    steered = Sampling(presence_penalty=1.5, frequency_penalty=0.5, logit_bias=bias)
    masks = [range(n % 7, VOCABULARY, 7) for n in range(20)]
    async with serving(tiny_folder, device) as (_, served):
        program = served.program
        penalised = program.generate(prompt, max_tokens=20, sampling=steered)
        plain = program.generate(prompt, max_tokens=20)
        masked = program.generate(prompt, max_tokens=20, logprobs=5, mask=mask_of(masks[0]))
        plain_tokens, penalised_tokens = await collect(plain), await collect(penalised)
        masked_tokens, logprobs = [], []
        async for token in masked:
            masked_tokens.append(token)
            logprobs.append(masked.logprobs)
            masked.allow(mask_of(masks[len(masked_tokens) % 20]))
    assert plain.logprobs is None
    assert_greedy(reference(prompt, plain_tokens), plain_tokens)

    logits = reference(prompt, penalised_tokens)
    logits[:, list(bias)] += list(bias.values())
    for at, row in enumerate(logits):
        counts = np.bincount(penalised_tokens[:at], minlength=VOCABULARY)
        row -= 1.5 * (counts > 0) + 0.5 * counts
    assert_greedy(logits, penalised_tokens)
    assert len(set(penalised_tokens)) < 20

    expected = torch.log_softmax(torch.tensor(reference(prompt, masked_tokens)), -1).numpy()
    for row, token, found in zip(expected, masked_tokens, logprobs, strict=True):
        ids, values = zip(*found.top, strict=True)
        np.testing.assert_allclose([found.chosen, *values], row[[token, *ids]], atol=NEAR_TIE)
        np.testing.assert_allclose(values, np.sort(row)[:-6:-1], atol=NEAR_TIE)
    is_allowed = np.array([np.isin(np.arange(VOCABULARY), mask) for mask in masks])
    assert_greedy(np.where(is_allowed, expected, -np.inf), masked_tokens)


async def test_other_clients_share_the_engine_and_its_cache(tiny_folder):
    prompt = list(range(4, 104))
    async with serving(tiny_folder, workers=1) as (address, served):
        expected = await collect(served.program.generate(prompt, max_tokens=5))
        async with lahar.connect_async(address) as client:
            with await client.attach() as program:
                generation = program.generate(prompt, max_tokens=5)
                assert (await collect(generation), generation.cached_tokens) == (expected, 64)
                with pytest.raises(LaharError, match="only generates"):
                    await program.step({"tokens": [1]})
                await anext(program.generate(prompt, mask=mask_of([8])))
            await idle_status(client)
            await anext((await client.attach()).generate(prompt, mask=mask_of([8])))
        await idle_status(served.client)

        async with lahar.connect_async(address) as client:
            program = await client.attach()
            await anext(held := program.generate(prompt, mask=mask_of([8])))
            served.program.close()
            with pytest.raises(LaharError, match="closed"):
                await anext(held)
            assert program.lost
            with pytest.raises(LaharError, match="serves no model"):
                await client.attach()


async def test_bad_settings_end_that_request_alone(tiny_folder):
    async with serving(tiny_folder, workers=1) as (_, served):
        for options, complaint in [
            ({"sampling": Sampling(logit_bias={VOCABULARY: 1})}, "ids end at 271"),
            ({"logprobs": 21}, "count 21"),
            ({"mask": mask_of([280])}, "allows no token"),
            ({"mask": [0.5]}, "int32"),
        ]:
            with pytest.raises(GraphError, match=complaint):
                await anext(served.program.generate([5], **options))
        generation = served.program.generate([5], mask=mask_of([8]))
        assert await anext(generation) == 8
        generation.allow(mask_of([]))
        with pytest.raises(GraphError, match="allows no token"):
            await anext(generation)
        await idle_status(served.client)


async def test_stepping_a_program_empties_its_prefix_cache(tiny_folder):
    model, prompt = lahar.Model(tiny_folder), list(range(4, 104))
    async with (
        open_cluster(worker_configs(1, device="cpu")) as scheduler,
        lahar.connect_async(scheduler.address) as client,
    ):
        program = await client.load(model.graph, weights=model.weights, context=128)
        expected = await collect(program.generate(prompt, max_tokens=8))
        await program.step({"tokens": [9] * 128})
        await program.reset()
        assert await collect(program.generate(prompt, max_tokens=8)) == expected


@pytest.mark.skipif(not system.HAS_UNIX_SOCKETS, reason="the shortcut is a Unix socket")
async def test_steps_and_their_reports_skip_zeromq_on_own_workers(tiny_folder, monkeypatch):
    sent, received, (send, poll) = [], [], (Shortcut.send, Shortcut.poll)
    monkeypatch.setattr(Shortcut, "send", lambda *args: sent.append(send(*args)) or sent[-1])
    monkeypatch.setattr(Shortcut, "poll", lambda it: received.append(poll(it)) or received[-1])
    async with serving(tiny_folder) as (_, served):
        await collect(served.program.generate([5, 6, 7], max_tokens=4, speculate=False))
    # Four steps, on two stages.
    assert sent == [True] * 8
    assert len([*filter(None, received)]) == 8
