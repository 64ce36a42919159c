"""Weights in the host's memory give the results of resident ones, through any size of cache."""

import numpy as np
import pytest

from lahar import LaharError
from lahar.protocol.offload import Offload
from lahar.worker.gpu import store
from lahar.worker.kernels.tuning import Tuner
from support.gpu import (
    F32,
    RandomGraph,
    assert_same_outputs,
    load,
    narrowed,
    run_of,
    run_steps,
    slow,
)

EXPERTS, ROUTES = 12, 2


def mixture(type, width, ffn, biased=False):
    """Its routes are an input. Returns the graph, and the names of its experts' weights."""
    graph = RandomGraph()
    x, routes = graph.input("x", ("tokens", width)), graph.input("routes", ("tokens", ROUTES, 2))
    shapes = {"gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)}
    stacks = [graph.matrix(n, type, *shape, experts=EXPERTS) for n, shape in shapes.items()]
    biases = [
        graph.weight(f"{name}.b", graph.normal(EXPERTS, rows))
        for name, (rows, _) in shapes.items()
        if biased
    ]
    hidden = graph.apply("moe_gate", x, routes, *stacks[:2], *biases[:2])
    graph.output(graph.apply("moe_gather", hidden, routes, stacks[2], *biases[2:], name="y"))
    return graph, [weight.name for weight in (*stacks, *biases)]


def trace(graph, token_counts):
    """Low experts are the likeliest, so that some are used again."""
    for tokens in token_counts:
        ids = np.minimum(graph.rng.geometric(0.25, (tokens, ROUTES)) - 1, EXPERTS - 1)
        routes = np.stack([ids, graph.normal(tokens, ROUTES)], -1, dtype=np.float32)
        yield tokens, {"x": graph.normal(tokens, graph.buffers["x"].width), "routes": routes}


def offloaded_steps(gpu, graph, steps, offload):
    with load(gpu, graph, offload=offload) as loaded:
        return [loaded.step([run_of(tokens)], inputs) for tokens, inputs in steps]


def lru_model(steps, slots):
    """Each step's hits and misses. One whose routes could outnumber the slots evicts none."""
    held, last_use = np.full(slots, -1), np.zeros(slots)
    for now, (tokens, inputs) in enumerate(steps, 1):
        used = np.unique(inputs["routes"][..., 0])
        missing = np.setdiff1d(used, held)
        yield len(used) - len(missing), len(missing)
        if min(ROUTES << (tokens - 1).bit_length(), EXPERTS) <= slots:
            last_use[np.isin(held, used)] = now
            victims = np.argsort(last_use, kind="stable")[: len(missing)]
            held[victims], last_use[victims] = missing, now


@pytest.mark.parametrize("slots", [ROUTES, 9, slow(3), slow(5), slow(EXPERTS)])
def test_the_device_evicts_as_a_model_of_lru_does(float_gpu, slots):
    graph, names = mixture("f16", 16, 8)
    steps = list(trace(graph, graph.rng.choice([1, 1, 1, 3, 7], 150).tolist()))
    jobs = offloaded_steps(float_gpu, graph, steps, Offload(slots=dict.fromkeys(names, slots)))
    assert_same_outputs(jobs, run_steps(None, graph, steps), F32)
    assert [(job.expert_hits, job.expert_misses) for job in jobs] == list(lru_model(steps, slots))
    assert all(job.fetched_bytes == job.expert_misses * 3 * 16 * 8 * 2 for job in jobs)
    assert min(sum(job.expert_hits for job in jobs), sum(job.expert_misses for job in jobs)) > 10


@pytest.mark.parametrize(
    ("device", "type", "width", "ffn", "max_binding_bytes"),
    [
        ("int8_gpu", "q4_0", 64, 32, 2**27),
        ("float_gpu", "f16", 7, 9, 1200),
        slow("tile_gpu", "q8_0", 64, 64, 2**27),
    ],
    ids=["quantised", "sliced and of an odd size", "tiles"],
)
def test_cached_experts_give_the_results_of_resident_ones(
    request, device, type, width, ffn, max_binding_bytes
):
    gpu = narrowed(request.getfixturevalue(device), max_binding_bytes=max_binding_bytes)
    graph, names = mixture(type, width, ffn, biased=True)
    steps = list(trace(graph, [1, 1, 1, 13, 1]))
    jobs = offloaded_steps(gpu, graph, steps, Offload(slots=dict.fromkeys(names, 3)))
    assert_same_outputs(jobs, run_steps(gpu, graph, steps), F32)


def dense():
    graph = RandomGraph()
    table = graph.matrix("table", "q8_0", 50, 32)
    x = graph.apply("embed", graph.input("tokens", ("tokens",), "i32"), table)
    gate, up = (graph.apply("matmul", x, graph.matrix(n, "f16", 40, 32)) for n in ("gate", "up"))
    graph.output(graph.apply("swiglu", gate, up))
    return graph, [(3, {"tokens": np.array([4, 49, 0], np.int32)})]


def test_a_matrix_is_copied_for_each_step_and_a_table_is_read_in_place(float_gpu):
    graph, steps = dense()
    (job,) = offloaded_steps(float_gpu, graph, steps, Offload(weights=("table", "up")))
    assert_same_outputs([job], run_steps(None, graph, steps), F32)
    assert job.fetched_bytes == 40 * 32 * 2


def test_a_host_that_refuses_the_memory_is_named_and_the_device_serves_on(float_gpu, monkeypatch):
    graph, steps = dense()
    monkeypatch.setattr(store, "free_host_bytes", lambda: 100)
    with pytest.raises(LaharError, match=r"host refused 2,560 bytes.*lower max_host_memory"):
        offloaded_steps(float_gpu, graph, steps, Offload(weights=("up",)))
    assert_same_outputs(run_steps(float_gpu, graph, steps), run_steps(None, graph, steps), F32)


def test_tuning_leaves_the_cache_of_experts_whole(float_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path))
    graph, names = mixture("f16", 16, 8)
    steps = list(trace(graph, [1] * EXPERTS))
    for first, (_, inputs) in enumerate(steps, 1):
        inputs["routes"][..., 0] = np.arange(first, first + ROUTES) % EXPERTS
    tuning = narrowed(float_gpu)
    tuning.tuner = Tuner(tuning.device.info)
    tuning.tuner.measures = True
    jobs = offloaded_steps(tuning, graph, steps, Offload(slots=dict.fromkeys(names, EXPERTS)))
    assert tuning.tuner.timings_ns
    assert_same_outputs(jobs, run_steps(None, graph, steps), F32)
