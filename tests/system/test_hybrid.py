"""Recurrent and windowed state through real workers. Expected values come from transformers."""

import json
import os
import signal
import string
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from types import SimpleNamespace

import numpy as np
import openai
import pytest

import lahar
from lahar import BufferKind, LaharError, Model
from lahar.protocol.steps import PAGE_TOKENS
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.sizing import place_to_fit
from support import reference
from support.commands import PATIENCE_S, eventually, free_address, no_process_left
from support.models import read_safetensors, write_safetensors
from support.reference import LOGIT_TOLERANCE, random_prompt
from support.servers import serving
from support.workers import offer

pytestmark = pytest.mark.full

# It keeps only the reasoning that has followed the user's last message.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n\n"
)
# The cache resumes where a page ends, and a few tokens before the end of a prompt.
LITTLE = PAGE_TOKENS + 8


@pytest.fixture(autouse=True, scope="module")
def _no_process_is_left():
    """Once for all tests, since one leaves its server a restarted worker."""
    with no_process_left():
        yield


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    from support.families import family_folder

    @cache
    def folder(family, nan_in=None):
        window = {"sliding_window": 80} if family == "gemma3" else {}
        sizes = {"max_position_embeddings": 8192, "tie_word_embeddings": False}
        folder = family_folder(tmp_path_factory.mktemp(family), family, **sizes, **window)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        if nan_in:
            weights = {n: w.copy() for n, w in read_safetensors(folder / "model.safetensors")}
            (name,) = (name for name in weights if nan_in in name)
            weights[name][0, 0] = np.nan
            write_safetensors(folder / "model.safetensors", weights)
        return folder

    return folder


@pytest.fixture(scope="module", params=["cpu", "auto"])
def client(request):
    with lahar.local_cluster(2, device=request.param) as address, lahar.connect(address) as client:
        yield client


@pytest.fixture(scope="module", params=["qwen3.5", "gemma3"])
def served(request, folder_of, tmp_path_factory):
    """With the default sizes of its pools."""
    folder, address = folder_of(request.param), free_address()
    flags = ["--listen", address, "--placement=spread"]
    with (
        serving(tmp_path_factory.mktemp("server"), folder, *flags) as server,
        lahar.connect(address, timeout_s=PATIENCE_S) as client,
    ):
        yield SimpleNamespace(folder=folder, server=server, client=client)


def load(client, folder, **room):
    model = Model(folder)
    graph = model.graph.copy()
    graph.output(graph.apply("top_logprobs", "logits", "next_token", count=0))
    program = client.load(graph, weights=model.weights, **room)
    assert len(program.stages) == 2
    return program


class Answer:
    """A greedy generation. Its log-probabilities show wrong state even where its tokens do not."""

    def __init__(self, program, prompt, max_tokens, **options):
        self.prompt, self.tokens, self.logprobs = prompt, [], []
        self.generation = program.generate(prompt, max_tokens=max_tokens, logprobs=0, **options)

    def read(self, count=None):
        for token in islice(self.generation, count):
            self.tokens.append(token)
            self.logprobs.append(self.generation.logprobs.chosen)
        return self

    def check(self, folder):
        """It may part from an undisturbed run only where rounding decides."""
        logits = reference.logits(folder, self.prompt + self.tokens[:-1])[len(self.prompt) - 1 :]
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        chosen = expected[np.arange(len(self.tokens)), self.tokens]
        np.testing.assert_allclose(self.logprobs, chosen, atol=LOGIT_TOLERANCE)
        np.testing.assert_allclose(chosen, expected.max(axis=1), atol=LOGIT_TOLERANCE)
        return self


def check_continuation(program, folder, tokens):
    """Returns how much of them the cache held."""
    return (
        Answer(program, tokens + random_prompt(9), 4).read().check(folder).generation.cached_tokens
    )


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("qwen3.5_moe", marks=pytest.mark.slow)])
def test_neither_chunks_nor_company_change_the_logits(client, folder_of, family):
    folder = folder_of(family)
    tokens = reference.clear_prompt(folder, 70)
    expected = reference.logits(folder, tokens)
    with load(client, folder, context=128, sequences=4, step_tokens=70) as program:
        for ends in ([70], [1, 2, 3, 69, 70], [5, 64, 65, 70], [33, 35, 70]):
            for start, end in zip([0, *ends], ends, strict=False):
                (row,) = program.step({"tokens": tokens[start:end]})["logits"]
                np.testing.assert_allclose(row, expected[end - 1], atol=LOGIT_TOLERANCE)
            program.reset()
        strangers = [program.generate(random_prompt(n, n), max_tokens=12) for n in (2, 41)]
        answers = [Answer(program, tokens[:end], 1) for end in (50, 1, 63, 3, 70, 30, 66)]
        for answer in answers:
            answer.read().check(folder)
        assert [len(list(stranger)) for stranger in strangers] == [12, 12]


def test_steps_that_ran_past_a_stop_token_leave_nothing_behind(served):
    """The stops lie on both sides of a page's end."""
    prompt, folder = random_prompt(2 * PAGE_TOKENS - 5, 1), served.folder
    with load(served.client, folder, context=256) as program:
        whole = Answer(program, prompt, 10).read().check(folder).tokens
    assert len(set(whole[:7])) == 7
    for stop in whole[3:7]:
        with load(served.client, folder, context=256) as program:
            tokens = Answer(program, prompt, 40, stop_tokens=[stop]).read().tokens
            assert tokens == whole[: whole.index(stop) + 1]
            assert check_continuation(program, folder, prompt + tokens) >= PAGE_TOKENS
            check_continuation(program, folder, prompt + whole)


def test_a_stop_string_leaves_nothing_behind(served):
    prompt, tokenizer = random_prompt(2 * PAGE_TOKENS - 6, 2), Model(served.folder).tokenizer
    options = {"max_tokens": 40, "temperature": 0, "logit_bias": capitals(served)}
    whole = served.server.complete(prompt, **options).choices[0].text
    (choice,) = served.server.complete(prompt, stop=whole[3:6], **options).choices
    assert (choice.text, choice.finish_reason) == (whole.partition(whole[3:6])[0], "stop")
    with served.client.attach() as program:
        for text in (choice.text, whole):
            tokens = prompt + tokenizer.encode(text, add_special=False)
            assert check_continuation(program, served.folder, tokens) >= PAGE_TOKENS


def test_cancelled_requests_disturb_neither_their_neighbours_nor_their_repeats(served):
    with load(served.client, served.folder, context=512, sequences=3, step_tokens=48) as program:
        neighbour = Answer(program, random_prompt(30, 3), 50)
        for read in (0, 1, 7):
            cancelled = Answer(program, random_prompt(3 * PAGE_TOKENS - 4, read), 200).read(read)
            neighbour.read(2)
            cancelled.generation.close()
            check_continuation(program, served.folder, cancelled.prompt + cancelled.tokens)
        assert len(neighbour.read().check(served.folder).tokens) == 50


def test_preempted_requests_go_on_alike(served):
    """The first steps of all three fit the pool, and their answers do not."""
    events = []
    room = {"context": 192, "sequences": 2, "on_timing": events.append}
    with load(served.client, served.folder, **room) as program:
        answers = [Answer(program, random_prompt(50 + n, n), 110) for n in range(3)]
        for answer in answers:
            assert len(answer.read().check(served.folder).tokens) == 110
    computed = sum(event.tokens for event in events if isinstance(event, lahar.StepTimed))
    assert computed > sum(len(answer.prompt + answer.tokens) for answer in answers)


def test_branches_of_one_prompt_resume_from_the_cache(served):
    trunk = random_prompt(6 * PAGE_TOKENS + 20, 4)
    with served.client.attach() as program:
        cached = [
            check_continuation(program, served.folder, trunk[:length] + random_prompt(70, n))
            for n, length in enumerate([404, 404, 200, 200, 404])
        ]
    assert (cached[0], *cached[3:]) == (0, 3 * PAGE_TOKENS, 6 * PAGE_TOKENS)


def capitals(served):
    """A bias towards text that a tokenizer turns back into the same tokens."""
    ids = Model(served.folder).tokenizer.encode(string.ascii_uppercase, add_special=False)
    return dict.fromkeys(map(str, ids), 100)


def words(count, seed):
    return "".join(np.random.default_rng(seed).choice(list(string.ascii_uppercase), count))


def think(served, messages, max_tokens):
    """The usage, and the reasoning, which a random model never ends."""
    options = {"max_tokens": max_tokens, "temperature": 0, "logit_bias": capitals(served)}
    reply = served.server.chat(messages, **options)
    reasoning = reply.choices[0].message.reasoning_content
    assert len(reasoning) == max_tokens
    return reply.usage, {"role": "assistant", "reasoning_content": reasoning}


def cached(usage):
    return usage.prompt_tokens_details.cached_tokens


def test_a_chat_that_drops_earlier_reasoning_recomputes_little(served):
    messages, known = [{"role": "system", "content": words(300, 0)}], 0
    for turn in range(10):
        messages.append({"role": "user", "content": words(20 + 13 * turn, turn)})
        usage, message = think(served, messages, 12)
        assert known - LITTLE <= cached(usage) <= known
        messages.append(message | {"content": words(50, turn)})
        known = usage.prompt_tokens


def test_a_tool_loop_recomputes_little(served):
    messages, known = [{"role": "user", "content": words(300, 1)}], 0
    for turn in range(10):
        usage, message = think(served, messages, 40)
        assert known - PAGE_TOKENS <= cached(usage) <= known
        function = {"name": "read", "arguments": json.dumps({"page": turn})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "content": words(37 * turn, turn)}
        messages += [message | {"tool_calls": [call]}, result]
        known = usage.total_tokens


def test_ten_clients_compute_their_system_prompt_about_once(served):
    system = {"role": "system", "content": words(2000, 2)}
    chats = [[system, {"role": "user", "content": words(150, n)}] for n in range(10)]
    with ThreadPoolExecutor(10) as clients:
        usages = [usage for usage, _ in clients.map(lambda chat: think(served, chat, 4), chats)]
    assert sum(max(0, 2000 - cached(usage)) for usage in usages) <= 2000 + 9 * PAGE_TOKENS


def test_answers_outlive_a_worker(served):
    """One is killed between steps that are in flight, and the service starts another."""
    before = served.client.status().workers
    with served.client.attach() as program:
        answers = [Answer(program, random_prompt(50 + 70 * n, 5 + n), 120) for n in range(3)]
        answers[-1].read(5)
        os.kill(before[1].pid, signal.SIGKILL)
        assert all(answer.generation.received < 120 for answer in answers)
        for answer in answers:
            assert len(answer.read().check(served.folder).tokens) == 120
        check_continuation(program, served.folder, answers[0].prompt + answers[0].tokens)
    eventually(lambda: len({w.pid for w in [*before, *served.client.status().workers]}) == 3)


@pytest.mark.parametrize(
    "demand", [Demand(32_768, 1, None), Demand.served(32_768, 64, 32_768, is_fixed=True)]
)
def test_windows_take_a_quarter_of_the_memory_of_full_caches(tmp_path, demand):
    """Gemma 3 has windows of 1,024 tokens, in five layers of every six."""
    from support.families import family_folder

    sizes = {"sliding_window": 1024, "max_position_embeddings": 32_768}
    graph = Model(family_folder(tmp_path, "gemma3", **sizes)).graph
    limits = place_to_fit(graph, demand, Fleet([offer("a")], {}, {})).limits
    caches = [buffer for buffer in graph.buffers.values() if buffer.kind is BufferKind.STATE]
    held = sum(cache.nbytes(limits.extents_of(cache)) for cache in caches)
    layers, keys_and_values, width, f16 = 6, 2, 64, 2
    assert limits.context == 32_768
    assert held <= layers * keys_and_values * 32_768 * width * f16 / 4


def test_a_request_that_meets_a_nan_fails_alone(client, folder_of):
    """Only token 0 brings it in. Later requests get the pages and slots that it spoilt."""
    folder, sound = folder_of("qwen3.5", "embed_tokens"), folder_of("qwen3.5")
    with load(client, folder, context=128, sequences=4, step_tokens=70) as program:
        neighbour = Answer(program, random_prompt(20, 2), 12)
        for n in range(8):
            with pytest.raises(LaharError, match="finite"):
                next(program.generate([0, *random_prompt(68, n)]))
        for answer in [neighbour, *(Answer(program, random_prompt(n, n), 3) for n in (1, 9, 66))]:
            answer.read().check(sound)


def test_a_nan_in_the_head_gives_errors_and_never_text(folder_of, tmp_path):
    with serving(tmp_path, folder_of("qwen3.5", "lm_head")) as server:
        for temperature in (0, 1):
            with pytest.raises(openai.APIStatusError, match="finite") as refusal:
                server.complete(max_tokens=4, temperature=temperature)
            assert refusal.value.status_code >= 500
        texts = []
        with pytest.raises(openai.APIError, match="finite"):
            texts.extend(chunk.choices[0].text for chunk in server.complete(stream=True))
        assert not any(texts)
        server.wait_until_idle()
