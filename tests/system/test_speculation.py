"""Guesses change no token, wherever they come from and whatever befalls their sequence."""

import os
import signal
from contextlib import contextmanager
from itertools import islice, pairwise

import numpy as np
import pytest

import lahar
from lahar import Model, Sampling, StepTimed
from lahar.protocol.messages import Route
from lahar.protocol.steps import PAGE_TOKENS
from lahar.scheduler.planning import stages
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.report import measure
from lahar.scheduler.serving.speculation.pace import Depth, Pace
from support.commands import PATIENCE_S, eventually, free_address
from support.divergence import TEXT
from support.models import SMOLLM2, read_safetensors, write_safetensors
from support.mtp import mtp_gguf, random_mtp, steps_at_depth
from support.reference import random_prompt
from support.servers import serving

SAMPLINGS = [Sampling(), Sampling(temperature=0.8, seed=3, repetition_penalty=1.2, top_k=50)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A folder with an MTP block, and its reference."""
    folder = tmp_path_factory.mktemp("mtp")
    return folder, random_mtp(folder)


@pytest.fixture
def eager(monkeypatch):
    """Three guesses wherever there is room. By the clock, few would be worthwhile on a CPU."""

    def depth(self, acceptance, load, by_model=False):
        return Depth(1 + min(3, load.most_guesses)) if acceptance.first else Depth()

    monkeypatch.setattr(Pace, "depth", depth)


@contextmanager
def on_vulkan(model, **room):
    with (
        lahar.local_cluster(1) as address,
        lahar.connect(address) as client,
        client.load(model.graph, weights=model.weights, **room) as program,
    ):
        yield program


def flawed(tokens):
    return [9 if at % 10 == 7 else token for at, token in enumerate(tokens)]


def steps_of(events):
    return [event for event in events if isinstance(event, StepTimed)]


@pytest.mark.parametrize(
    ("family", "form"), [("qwen3.5", "folder"), ("qwen3.5", "gguf"), ("qwen3.5_moe", "folder")]
)
def test_an_mtp_block_guesses_as_transformers_layers_do(tmp_path, family, form):
    """The prompt takes two steps, and the answer crosses the end of a page."""
    reference = random_mtp(tmp_path, family)
    model = Model(
        mtp_gguf(tmp_path, tmp_path / "m.gguf") if form == "gguf" else tmp_path, drafts=True
    )
    *drafts, _ = steps_at_depth(model, random_prompt(PAGE_TOKENS - 8), 20, depth=3)
    agreeing = [guesses == reference.guesses(tokens, len(guesses)) for tokens, guesses in drafts]
    assert {len(guesses) for _, guesses in drafts} == {1, 2, 3}
    # The KV cache is rounded to f16, which may decide a near tie.
    assert sum(agreeing) >= len(drafts) - 1 > 15


def test_a_model_runs_without_an_mtp_block_that_is_incomplete(tmp_path):
    random_mtp(tmp_path)
    weights = {n: w.copy() for n, w in read_safetensors(tmp_path / "model.safetensors")}
    assert Model(tmp_path, drafts=True).drafts
    del weights["mtp.norm.weight"]
    write_safetensors(tmp_path / "model.safetensors", weights)
    assert not Model(tmp_path, drafts=True).drafts


def test_vulkan_drafts_as_numpy_does(hybrid):
    """The first steps of each sequence always draft, to measure the cost and the acceptance."""
    model, prompt, events = Model(hybrid[0], drafts=True), random_prompt(7), []
    *_, (expected, _) = steps_at_depth(model, prompt, 4, depth=1)
    with on_vulkan(model, context=64, on_timing=events.append) as program:
        assert list(program.generate(prompt, max_tokens=4)) == expected[len(prompt) :]
    assert [step.stages[0].draft_ns > 0 for step in steps_of(events)[:3]] == [True] * 3


@pytest.mark.parametrize("streams", [1, 3])
def test_a_gpu_checks_guesses_that_the_scheduler_has_not_seen(hybrid, eager, streams):
    """A guess shares its draw's noise, so at these temperatures some are right and some wrong.

    The answers cross the end of a page, where the drafter makes fewer guesses than were asked for.
    """
    model, events = Model(hybrid[0], drafts=True), []
    room = {"context": 128, "sequences": 3, "on_timing": events.append}
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 1}
    asked = [
        (random_prompt(PAGE_TOKENS - 12 - n, n), Sampling(temperature=3 + n, seed=n, **penalties))
        for n in range(streams)
    ]
    with on_vulkan(model, **room) as program:

        def answers(**how):
            begun = [program.generate(p, max_tokens=40, sampling=s, **how) for p, s in asked]
            return [*map(list, begun)]

        assert answers(speculate=False) == answers()
    steps, measurements = steps_of(events), Measurements()
    assert sum(step.committed for step in steps) == 2 * 40 * streams
    early = [b for a, b in pairwise(steps) if b.drafted and b.issued_ns < a.returned_ns[0]]
    assert 0 < sum(step.accepted for step in early) < sum(step.drafted for step in early)
    # The drafter has to go on from the last guess that was right.
    assert any(a.accepted and b.accepted for a, b in pairwise(early) if b.step == a.step + 1)
    for event in events:
        measurements.add(event)
    gaps = measure(model.graph, measurements).phases["decode"].gaps
    assert abs(gaps.unexplained_ns_per_gap) < 0.05 * gaps.mean_ns


def test_the_steps_of_a_prompt_add_up_while_a_gpu_drafts(hybrid):
    model, measurements = Model(hybrid[0], drafts=True), Measurements()
    room = {"context": 256, "step_tokens": 16, "on_timing": measurements.add}
    with on_vulkan(model, **room) as program:
        for seed in range(3):
            list(program.generate(random_prompt(240, seed), max_tokens=1))
    gaps = measure(model.graph, measurements).phases["prefill"].gaps
    assert gaps.explained == gaps.count > 10


def test_a_client_that_owes_a_mask_holds_up_no_stream_that_drafts(hybrid, eager):
    model = Model(hybrid[0], drafts=True)
    anything = np.full(-(-model.vocabulary_size // 32), -1, np.int32)
    with on_vulkan(model, context=256, sequences=2) as program:
        other = program.generate(random_prompt(20), max_tokens=200)
        quiet = program.generate(random_prompt(9), max_tokens=50, mask=anything)
        next(quiet)
        quiet.allow(anything)
        next(quiet)
        eventually(lambda: other.received == 200)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_hybrid_gives_the_same_tokens_through_preemption(hybrid, eager, workers):
    """The first steps of all three fit the pool, and their answers do not."""
    model, events = Model(hybrid[0], drafts=True), []
    room = {"context": 192, "sequences": 2, "on_timing": events.append}
    asked = [(random_prompt(50 + n, n), SAMPLINGS[n % 2]) for n in range(3)]
    with (
        lahar.local_cluster(workers, device="cpu") as address,
        lahar.connect(address) as client,
        client.load(model.graph, weights=model.weights, **room) as program,
    ):

        def start(prompt, sampling, **how):
            return program.generate(prompt, max_tokens=100, sampling=sampling, **how)

        plain = [list(start(*each, speculate=False)) for each in asked]
        assert not any(step.drafted or step.stages[-1].draft_ns for step in steps_of(events))
        guessed = [(*each, flawed(tokens)) for each, tokens in zip(asked, plain, strict=True)]
        assert [list(start(*each, prediction=guess)) for *each, guess in guessed] == plain
        assert [*map(list, [start(*each, prediction=guess) for *each, guess in guessed])] == plain
    steps, measurements = steps_of(events), Measurements()
    assert sum(step.committed for step in steps) == 9 * 100
    for event in events:
        measurements.add(event)
    decode = measure(model.graph, measurements).phases["decode"]
    assert decode.drafted_tokens == decode.accepted_tokens + decode.wasted_tokens
    assert min(decode.accepted_tokens, decode.wasted_tokens) > 0
    assert abs(decode.gaps.unexplained_ns_per_gap) < 0.05 * decode.gaps.mean_ns


def test_guesses_outlive_a_worker(hybrid, tmp_path):
    address, prompt = free_address(), random_prompt(30)
    with (
        serving(tmp_path, hybrid[0], "--listen", address, "--placement=spread") as server,
        lahar.connect(address, timeout_s=PATIENCE_S) as client,
        client.attach() as program,
    ):
        asked = {"max_tokens": 300, "sampling": SAMPLINGS[1]}
        plain = list(program.generate(prompt, speculate=False, **asked))
        generation = program.generate(prompt, prediction=flawed(plain), **asked)
        begun = list(islice(generation, 20))
        os.kill(client.status().workers[1].pid, signal.SIGKILL)
        assert generation.received < 300
        assert [*begun, *generation] == plain
        assert server.metrics()["lahar_accepted_tokens_total"] > 0


@pytest.mark.hub
@pytest.mark.parametrize("workers", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_smollm2_gives_the_same_tokens(eager, workers):
    model, events = Model(SMOLLM2), []
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "What is a volcano?"}])
    with (
        lahar.local_cluster(workers, device="cpu") as address,
        lahar.connect(address) as client,
        client.load(
            model.graph, weights=model.weights, context=128, on_timing=events.append
        ) as program,
    ):
        for sampling in SAMPLINGS:
            asked = {"max_tokens": 24, "sampling": sampling}
            plain = list(program.generate(prompt, speculate=False, **asked))
            assert list(program.generate(prompt, prediction=flawed(plain), **asked)) == plain
    assert sum(step.drafted for step in steps_of(events)) > 0


@pytest.mark.hub
def test_activations_in_16_bits_halve_a_link_and_keep_the_predictions(monkeypatch):
    """The route is planned as for a slow link."""
    model, sent, logprobs = Model(SMOLLM2), [], []
    tokens = {"tokens": model.tokenizer.encode(" ".join(TEXT.read_text().split()))[:64]}
    with lahar.local_cluster(2, device="cpu") as address, lahar.connect(address) as client:
        for least in (None, 1):
            monkeypatch.setattr(
                stages, "Route", lambda least=least, **f: Route(**f | {"narrow_from_bytes": least})
            )
            events = []
            with client.load(
                model.graph, weights=model.weights, context=64, on_timing=events.append
            ) as program:
                logits = program.step(tokens, outputs=["logits"], sampled=64)["logits"]
            logprobs.append(logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True))
            sent.append(steps_of(events)[0].stages[0].sent_bytes)
    whole, narrow = logprobs
    print(divergence := (np.exp(whole) * (whole - narrow)).sum(1).mean())
    assert 0 < divergence < 0.0005
    assert sent[1] < 0.51 * sent[0]
