"""Both clients, against a scheduler with two NumPy workers."""

import hashlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import lahar
from lahar import Graph, GraphError, LaharError, Model, Sampling
from support import reference
from support.commands import PATIENCE_S, eventually, free_address
from support.graphs import X, check_mixed, check_serves, mixed_graph
from support.reference import LOGIT_TOLERANCE, random_prompt

PROMPT = random_prompt(10)
ENDLESS = 10**6


@pytest.fixture(scope="module")
def address():
    with lahar.local_cluster(2, device="cpu") as address:
        yield address


@pytest.fixture(scope="module")
def model(tiny_folder):
    return Model(tiny_folder)


@pytest.fixture
def client(address):
    with lahar.connect(address) as client:
        eventually(lambda: not client.status().graphs)
        yield client


@pytest.fixture
def program(client, model):
    return client.load(model.graph, weights=model.weights, context=64, step_tokens=16)


@pytest.fixture(scope="module")
def expected(tiny_folder):
    tokens = reference.greedy(tiny_folder, PROMPT, 8)
    assert len(tokens) == 8
    return tokens


def test_submit_takes_lists_and_any_number_of_rows(client):
    for x in (X[:1], np.tile(X, (200, 1))):
        check_mixed(client.submit(mixed_graph(), {"x": x.tolist()}), x)
    assert client.status().graphs == ()


def test_status_shows_what_is_loaded(client, program):
    status = client.status()
    assert status.graphs == ("tiny",)
    assert [(w.name, w.device) for w in status.workers] == [
        ("worker-0", "cpu"),
        ("worker-1", "cpu"),
    ]
    assert [w.layers for w in status.workers] == [stage.layers for stage in program.stages]
    assert all(0 < w.used_bytes < w.memory_bytes for w in status.workers)
    program.close()
    assert [(w.used_bytes, w.layers) for w in client.status().workers] == [(0, None)] * 2


def test_steps_continue_a_sequence_until_it_is_reset(program, tiny_folder):
    logits = reference.logits(tiny_folder, PROMPT)
    for _ in range(2):
        assert program.step({"tokens": PROMPT[:4]}, sampled=0)["logits"].shape == (0, 272)
        assert program.step({"tokens": PROMPT[4:6]}, outputs=[]) == {}
        found = program.step({"tokens": PROMPT[6:]}, outputs=["logits"], sampled=3)
        assert list(found) == ["logits"]
        np.testing.assert_allclose(found["logits"], logits[7:], atol=LOGIT_TOLERANCE)
        program.reset()


def test_a_generation_ends_at_its_length_its_stop_token_or_the_context(program, expected):
    generation = program.generate(np.array(PROMPT), max_tokens=8)
    assert (list(generation), generation.finish_reason) == (expected, "length")
    generation = program.generate(PROMPT, stop_tokens={expected[2]})
    assert (list(generation), generation.finish_reason) == (expected[:3], "stop")
    assert list(generation) == []
    assert len(list(program.generate(PROMPT))) == 64 - len(PROMPT)


def test_tokens_that_arrived_together_are_read_one_at_a_time(program, expected):
    late, closed = (program.generate(PROMPT, max_tokens=8, prediction=expected) for _ in range(2))
    eventually(lambda: late.received == closed.received == 8)
    assert [(token, late.predicted_tokens, late.finish_reason) for token in late] == [
        (token, count, "length" if count == 8 else None) for count, token in enumerate(expected, 1)
    ]
    assert next(closed) == expected[0]
    closed.close()
    assert not list(closed)


def test_threads_that_share_a_generation_stop_only_at_its_end(program):
    def read(generation):
        tokens = list(generation)
        assert generation.received == 50
        return tokens

    whole, shared = list(program.generate(PROMPT, max_tokens=50)), []
    with ThreadPoolExecutor(4) as threads:
        for tokens in threads.map(read, 4 * [program.generate(PROMPT, max_tokens=50)]):
            shared += tokens
    assert sorted(shared) == sorted(whole)


def test_a_seed_fixes_the_draws(program):
    first, again, other = (
        list(program.generate(PROMPT, sampling=Sampling(temperature=1, seed=seed)))
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_closing_a_generation_cancels_it_and_no_other(client, model, expected):
    program = client.load(model.graph, weights=model.weights, context=ENDLESS)
    with program.generate([5]) as endless:
        next(endless)
        other = program.generate(PROMPT, max_tokens=8)
        with pytest.raises(LaharError, match="is generating"):
            program.step({"tokens": PROMPT})
    assert (list(endless), list(other)) == ([], expected)
    assert program.step({"tokens": PROMPT})["next_token"].tolist() == expected[:1]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda p: p.step(), "input 'tokens' .* is missing"),
        (lambda p: p.step({"ids": [1]}), "no input named 'ids'; it has 'tokens'"),
        (lambda p: p.step({"tokens": []}), r"needs int32 \[1\], not int32 \[0\]"),
        (lambda p: p.step({"tokens": 5}), r"needs int32 \[1\], not int32 \[\]"),
        (lambda p: p.step({"tokens": [[1, 2]]}), r"not int32 \[1, 2\]"),
        (lambda p: p.step({"tokens": [[1], [1, 2]]}), "equally long"),
        (lambda p: p.step({"tokens": [1.5]}), "whole numbers"),
        (lambda p: p.step({"tokens": [2**32]}), "whole numbers"),
        (lambda p: p.step({"tokens": "hello"}), "real numbers"),
        (lambda p: p.step({"tokens": [-1]}), "id -1 .* 0 to 271"),
        (lambda p: p.step({"tokens": [1] * 17}), "at most 16 tokens"),
        (lambda p: p.step({"tokens": [1]}, sampled=2), "at most 1 rows"),
        (lambda p: p.step({"tokens": [1]}, sampled=-1), "sampled"),
        (lambda p: p.step({"tokens": [1]}, outputs=["embed"]), "no output named 'embed'"),
        (lambda p: list(p.generate([])), "prompt is empty"),
        (lambda p: list(p.generate("123")), "list of ids"),
        (lambda p: list(p.generate([272])), "id 272"),
        (lambda p: list(p.generate([1] * 64)), "no room in a context of 64"),
        (lambda p: list(p.generate([1], max_tokens=0)), "max_tokens"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_program_as_it_was(program, expected, call, reason):
    with pytest.raises(LaharError, match=reason):
        call(program)
    assert program.step({"tokens": PROMPT})["next_token"].tolist() == expected[:1]


def test_a_full_context_needs_a_reset(program, expected):
    for _ in range(4):
        program.step({"tokens": [1] * 16})
    with pytest.raises(GraphError, match="65 tokens do not fit the context of 64"):
        program.step({"tokens": [1]})
    with pytest.raises(LaharError, match="reset it before generating"):
        next(program.generate(PROMPT))
    program.reset()
    assert next(program.generate(PROMPT)) == expected[0]


def test_only_a_language_model_generates(client):
    with pytest.raises(GraphError, match="needs a sample node"):
        next(client.load(mixed_graph()).generate([1]))


def test_stored_weights_must_be_the_right_bytes(client):
    matrix = np.arange(6, dtype=np.float32).reshape(3, 2).T
    digest, graph = hashlib.sha256(matrix.tobytes()).hexdigest(), Graph()
    weight = graph.stored_weight("w", (2, 3), "f32", digest)
    graph.output(graph.apply("matmul", graph.input("x", (3,)), weight, name="y"))
    for weights, reason in [
        ({}, "weight 'w' were not supplied"),
        ({digest: bytes(8)}, "8 bytes do not fit"),
        ({digest: bytes(24)}, "do not match its sha256"),
    ]:
        with pytest.raises(LaharError, match=reason):
            client.submit(graph, {"x": [1, 1, 1]}, weights=weights)
    assert client.submit(graph, {"x": [1, 1, 1]}, weights={digest: matrix})["y"].tolist() == [6, 9]


def test_a_weight_larger_than_the_credit_streams_in_pieces(client):
    table, graph = np.arange(40 * 2**20, dtype=np.float32).reshape(-1, 1024), Graph()
    ids = graph.input("ids", ("tokens",), "i32")
    graph.output(graph.apply("embed", ids, graph.weight("table", table), name="rows"))
    progress = []
    program = client.load(graph, on_progress=lambda *sizes: progress.append(sizes))
    assert progress == [(32 * 2**20 * piece, table.nbytes) for piece in range(1, 6)]
    assert np.array_equal(program.step({"ids": range(0, 40960, 999)})["rows"], table[::999])


def test_timing_events_come_before_the_result(client):
    events = []
    client.submit(mixed_graph(), {"x": X}, on_timing=events.append)
    assert list(map(type, events)) == [
        lahar.Placed,
        lahar.Recorded,
        lahar.Recorded,
        lahar.StepTimed,
    ]
    assert (events[-1].phase, events[-1].tokens) == ("graph", 5)


def test_a_callbacks_error_reaches_the_caller(address):
    def on_timing(event):
        if event.event == "step":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), lahar.connect(address) as client:
        client.submit(mixed_graph(), {"x": X}, on_timing=on_timing)


def test_what_is_closed_says_so(address, client):
    with lahar.connect(address) as leaving:
        with leaving.load(mixed_graph()) as closed:
            left_open = leaving.load(mixed_graph())
        with pytest.raises(LaharError, match="the program is closed"):
            closed.step({"x": X})
    for call in (leaving.status, left_open.reset):
        with pytest.raises(LaharError, match="the client is closed"):
            call()
    left_open.close()
    eventually(lambda: not client.status().graphs)


def test_a_client_holds_a_bounded_number_of_graphs(client):
    programs = [client.load(mixed_graph()) for _ in range(64)]
    with pytest.raises(LaharError, match="at most 64 graphs"):
        check_serves(client)
    programs[0].close()
    check_serves(client)


def test_many_clients_and_threads_at_once(address, client, model, expected):
    def work(scale):
        with lahar.connect(address) as own:
            generation = own.load(model.graph, weights=model.weights).generate(PROMPT, max_tokens=8)
            for sender in (own, client):
                check_mixed(sender.submit(mixed_graph(), {"x": X * scale}), X * scale)
            return list(generation)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [expected] * 6


def test_nobody_there():
    with pytest.raises(LaharError, match=r"no scheduler answered .* `lahar up`"):
        lahar.connect(free_address(), timeout_s=0.1).__enter__()


async def test_tasks_share_a_program(address):
    async def work(scale):
        check_mixed(await program.step({"x": X * scale}), X * scale)

    async with lahar.connect_async(address) as client:
        program = await client.load(mixed_graph())
        async with trio.open_nursery() as nursery:
            for scale in range(30):
                nursery.start_soon(work, scale / 10)


async def test_a_cancelled_load_leaves_nothing(address, client, model):
    async with lahar.connect_async(address) as other:
        with trio.CancelScope() as at_once:
            at_once.cancel()
            await other.load(model.graph, weights=model.weights)
        with trio.CancelScope() as midway:
            await other.load(
                model.graph, weights=model.weights, on_progress=lambda *_: midway.cancel()
            )
        assert at_once.cancelled_caught
        assert midway.cancelled_caught
        check_mixed(await other.submit(mixed_graph(), {"x": X}))
        assert (await other.status()).graphs == ()


async def test_closing_wakes_a_reader(address, model):
    async def read(generation):
        return [token async for token in generation]

    async with lahar.connect_async(address) as client:
        program = await client.load(model.graph, weights=model.weights, context=ENDLESS)
        with trio.fail_after(PATIENCE_S):
            async with trio.open_nursery() as nursery:
                with program.generate(PROMPT) as generation:
                    nursery.start_soon(read, generation)
                    await trio.sleep(0.05)
        generation = program.generate(PROMPT)
        program.close()
        with pytest.raises(LaharError, match="the program is closed"):
            await read(generation)


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


@pytest.fixture
def _interruptible():
    """SIGINT itself is ignored in a job that a shell runs in the background."""
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_while_waiting_for_a_token_loses_none(program, expected):
    anything = np.full(9, -1, np.int32)
    generation = program.generate(PROMPT, mask=anything)
    assert next(generation) == expected[0]
    threading.Timer(0.5, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        next(generation)
    for _ in range(2):
        received = generation.received
        generation.allow(anything)
        eventually(lambda before=received: generation.received > before)
    assert next(generation) == expected[1]
    assert next(generation) == expected[2]


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_undoes_a_load(client, model):
    reports = []

    def interrupt_once(*report):
        reports.append(report)
        if len(reports) == 1:
            ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        client.load(model.graph, weights=model.weights, on_progress=interrupt_once)
    eventually(lambda: not client.status().graphs)


def test_inputs_that_are_not_by_name(client):
    graph = mixed_graph()
    for inputs in (X, [X], {graph.buffers["x"]: X}):
        with pytest.raises(GraphError, match="dict of arrays by name"):
            client.submit(graph, inputs)


def test_every_sequence_has_a_row_in_a_step(client, model):
    program = client.load(model.graph, weights=model.weights, context=600, sequences=600)
    assert len(program.step({"tokens": [5] * 600}, sampled=600)["next_token"]) == 600


def test_a_model_in_place_of_its_graph_or_weights(client, model):
    for graph, weights in ((model, None), (model.graph, model)):
        with pytest.raises(GraphError, match=r"weights=model\.weights"):
            client.load(graph, weights=weights)
