"""Results do not depend on where a graph is cut, or on what else is running."""

import numpy as np
import pytest

import lahar
from lahar import Graph, Model, Sampling
from support import reference
from support.graphs import check_serves
from support.models import tiny_checkpoint
from support.reference import LOGIT_TOLERANCE, random_prompt


@pytest.fixture(scope="module")
def two_workers():
    with lahar.local_cluster(2) as address, lahar.connect(address) as client:
        yield client


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((1, "auto"), marks=pytest.mark.slow),
        (2, "auto"),
        pytest.param((3, "auto"), marks=pytest.mark.slow),
        (1, "cpu"),
        (5, "cpu"),
    ],
    ids=str,
)
def cluster(request):
    """Five workers on three layers put the embedding and the head on their own."""
    workers, device = request.param
    with lahar.local_cluster(workers, device=device) as address, lahar.connect(address) as client:
        yield client, workers


def stepped_logits(program, tokens, prefilled):
    parts = [tokens[:prefilled], *([token] for token in tokens[prefilled:])]
    return np.concatenate([program.step({"tokens": part})["logits"] for part in parts])


def test_logits_equal_those_of_transformers(cluster, tiny_folder):
    (client, workers), model, tokens = cluster, Model(tiny_folder), random_prompt(66)
    with client.load(model.graph, weights=model.weights, context=128) as program:
        assert len(program.stages) == workers
        found = stepped_logits(program, tokens, 62)
    np.testing.assert_allclose(
        found, reference.logits(tiny_folder, tokens)[61:], atol=LOGIT_TOLERANCE
    )


def test_streams_that_outnumber_the_pages_get_the_tokens_of_running_alone(cluster, tiny_folder):
    (client, _), model = cluster, Model(tiny_folder)
    prompts = [random_prompt(length, length) for length in (1, 2, 9, 30, 55, 58, 60, 63, 64, 70)]
    greedy = [reference.greedy(tiny_folder, prompt, 12) for prompt in prompts]
    assert sum(map(len, greedy)) > 90
    room = {"context": 128, "sequences": 3, "step_tokens": 32}
    events = []
    with client.load(
        model.graph, weights=model.weights, on_timing=events.append, **room
    ) as program:

        def draw(seed):
            sampling = Sampling(temperature=0.9, top_k=40, seed=seed)
            return program.generate(prompts[seed], max_tokens=12, sampling=sampling)

        alone = [list(draw(seed)) for seed in (2, 6)]
        abandoned = program.generate(prompts[5])
        together = [draw(2), *(program.generate(p, max_tokens=12) for p in prompts), draw(6)]
        next(abandoned)
        abandoned.close()
        first, *rest, last = map(list, together)
    assert [first, last] == alone
    assert [tokens[: len(known)] for tokens, known in zip(rest, greedy, strict=True)] == greedy
    assert max(event.sequences for event in events if event.event == "step") > 2


def test_three_domains_and_a_skip_connection(cluster):
    check_serves(cluster[0])


def test_a_cut_after_any_node_gives_the_same_logits(two_workers, tmp_path):
    folder, tokens = (
        tiny_checkpoint(tmp_path, num_hidden_layers=1, tie_word_embeddings=True),
        random_prompt(4),
    )
    model, expected = Model(folder), reference.logits(folder, tokens)[2:]
    graph, uncut = model.graph, []
    order = graph.topological_order()
    for cut in range(1, len(order)):
        for place, node in enumerate(order):
            graph.set_layer_index(node, int(place >= cut))
        with two_workers.load(graph, weights=model.weights, context=4) as program:
            if program.stages[0].batches != (tuple(order[:cut]),) or len(program.stages) < 2:
                uncut.append(graph.nodes[order[cut]].name)
            found = stepped_logits(program, tokens, 3)
        np.testing.assert_allclose(found, expected, atol=LOGIT_TOLERANCE, err_msg=f"cut {cut}")
    # Only a KV cache's writer and reader stay together.
    assert uncut == ["blk.0.k_write", "blk.0.attn"]


@pytest.mark.parametrize("rows", [1, 40])
def test_values_beyond_f16_cross_the_wire(two_workers, rows):
    graph = Graph()
    x = graph.input("x", ("tokens", 32))
    large = graph.apply("matmul", x, graph.weight("up", 2 * np.eye(32)), layer=0)
    graph.output(
        graph.apply("matmul", large, graph.weight("again", 4 * np.eye(32)), name="y", layer=1)
    )
    values = np.tile(np.linspace(-34353, 1e6, 32), (rows, 1))
    with two_workers.load(graph) as program:
        assert len(program.stages) == 2
        np.testing.assert_allclose(program.step({"x": values})["y"], 8 * values, rtol=1e-3)


@pytest.mark.parametrize(
    "declare", [lambda g: g.add_dependency(1, 0), lambda g: g.set_host_sync(0)]
)
def test_a_stage_waits_for_one_whose_result_it_does_not_read(two_workers, declare):
    graph, events = Graph(), []
    x = graph.input("x", ("tokens", 512))
    graph.output(graph.apply("matmul", x, graph.weight("w", np.ones((512, 512))), layer=0))
    graph.output(graph.apply("copy", graph.input("small", (1,)), layer=1, domain="cpu_host"))
    declare(graph)
    two_workers.submit(graph, {"x": np.ones((8, 512)), "small": [1]}, on_timing=events.append)
    slow, quick = events[-1].stages
    assert slow.finished_ns <= quick.started_ns
    assert slow.sent_bytes == 0
