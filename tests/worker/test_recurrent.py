"""The ops on recurrent state, against NumPy. The families' tests check NumPy's own."""

import numpy as np
import pytest

from lahar.protocol.steps import Save
from lahar.worker.kernels.tuning import Tuner
from support.gpu import (
    F32,
    RandomGraph,
    assert_close,
    assert_same_outputs,
    compare_variants,
    narrowed,
    run_of,
    run_steps,
    slow,
)


def delta_net(key_heads=2, key_dim=16, value_heads=4, value_dim=24, taps=4, pairing="tiled"):
    graph, width = RandomGraph(), 2 * key_heads * key_dim + value_heads * value_dim
    recent = graph.recurrent_state("recent", (taps - 1) * width)
    x, taps = graph.input("x", ("tokens", width)), graph.weight("taps", graph.normal(width, taps))
    qkv = graph.output(graph.apply("causal_conv", x, recent, taps, name="qkv"))
    operands = [
        graph.input("gates", ("tokens", 2 * value_heads)),
        graph.recurrent_state("memory", key_dim * value_heads * value_dim),
        graph.weight("rates", -np.geomspace(0.01, 4, value_heads)),
        graph.weight("biases", np.linspace(-6, 1, value_heads)),
    ]
    heads = {"key_heads": key_heads, "key_dim": key_dim, "pairing": pairing}
    graph.output(graph.apply("gated_delta", qkv, *operands, name="y", **heads))
    return graph


def step(graph, *runs):
    """Each run is its position, its count, its source, and the slot to save to by length."""
    made = [
        run_of(count, at, source=source, saves=tuple(map(Save._make, saves.items())), sampled=1)
        for at, count, source, saves in runs
    ]
    tokens = sum(run.count for run in made)
    return made, {n: graph.normal(tokens, graph.buffers[n].width) for n in ("x", "gates")}


def mixed_steps(graph):
    """Prompts with a snapshot, decodes, a resumed snapshot, and a draft that is rolled back."""
    return [
        step(graph, (0, 70, None, {64: 7, 70: 0}), (0, 1, None, {1: 1}), (0, 2, None, {2: 2})),
        step(graph, (70, 1, 0, {71: 0}), (1, 1, 1, {2: 1}), (64, 1, 7, {65: 3})),
        step(graph, (2, 5, 2, {3: 4, 4: 5, 6: 6, 7: 2}), (2, 3, 1, {5: 1}), (64, 19, 7, {83: 3})),
        step(graph, (4, 1, 5, {5: 2}), (6, 1, 6, {7: 6}), (5, 1, 1, {6: 1}), (83, 1, 3, {84: 3})),
    ]


@pytest.mark.parametrize(
    "shape",
    [
        (),
        (1, 40, 3, 8, 2, "grouped"),
        slow((2, 128, 6, 128, 4, "grouped")),
        slow((1, 256, 1, 256, 8)),
    ],
    ids=str,
)
def test_every_variant_on_mixed_steps(gpu, shape):
    graph = delta_net(*shape)
    compare_variants(gpu, graph, mixed_steps(graph), 5 * F32)


def test_tokens_give_the_same_however_they_are_cut():
    graph = delta_net()
    runs, inputs = step(graph, (0, 20, None, {20: 0}))
    (whole,) = run_steps(None, graph, [(runs, inputs)])
    cut = [
        (
            step(graph, (a, b - a, 0 if a else None, {b: 0}))[0],
            {n: x[a:b] for n, x in inputs.items()},
        )
        for a, b in [(0, 1), (1, 3), (3, 19), (19, 20)]
    ]
    parts = [each.values["y"] for each in run_steps(None, graph, cut)]
    assert_close(np.concatenate(parts), whole.values["y"], F32)


def test_tuning_leaves_live_state_alone(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path))
    tuning, graph = narrowed(gpu), delta_net(value_dim=32, key_dim=32)
    tuning.tuner = Tuner(gpu.device.info)
    tuning.tuner.measures = True
    steps = mixed_steps(graph)
    assert_same_outputs(run_steps(tuning, graph, steps), run_steps(None, graph, steps), 5 * F32)
    assert sum(problem.startswith("gated_delta") for problem in tuning.tuner.timings_ns) >= 3
