"""The ops of a mixture of experts: routing, and each way to multiply by a stack."""

import numpy as np
import pytest

from lahar.worker import executor
from support.gpu import (
    F16,
    F32,
    MATRIX_TYPES,
    RandomGraph,
    assert_close,
    compare,
    compare_variants,
    diagonal,
    groups_of,
    narrowed,
    run_steps,
    slow,
)

EXPERTS, ROUTES = 6, 3
MATVECS = {"float_gpu": (["f16", "bf16"], 264), "int8_gpu": (["q4_0", "q8_0"], 736)}


def gate(graph, tokens, types, rows, columns, over="chosen"):
    """Adds a norm, a router and moe_gate. Its input rounds to int8 exactly."""
    x, gain = graph.input("x", ("tokens", columns)), graph.gain("gain", columns)
    normed = graph.apply("rms_norm_mul", x, gain, name="norm")
    router = graph.matrix("router.w", "f32", EXPERTS, columns)
    logits = graph.apply("dmmv", normed, router, name="router")
    routes = graph.apply("softmax_topk", logits, count=ROUTES, over=over, name="routes")
    stacks = [
        graph.matrix(name, type, rows, columns, experts=EXPERTS)
        for name, type in zip(("gate.w", "up.w"), (types[0], types[-1]), strict=True)
    ]
    graph.output(routes)
    graph.output(graph.apply("moe_gate", normed, routes, *stacks, name="hidden"))
    exact = graph.int8_exact(tokens, columns + -columns % 32)[:, :columns]
    return {"x": exact / np.frombuffer(graph.inline_weights["gain"], np.float32)}


def gather(graph, tokens, type, rows, columns):
    """Adds moe_gather and a residual. The routes are given: uneven, repeated and out of range."""
    x = graph.input("routed", ("tokens", ROUTES, columns))
    routes = graph.input("given", ("tokens", ROUTES, 2))
    residual = graph.input("residual", ("tokens", rows))
    down = graph.matrix("down.w", type, rows, columns, experts=EXPERTS)
    gathered = graph.apply("moe_gather", x, routes, down, name="down")
    graph.output(graph.apply("add", residual, gathered, name="y"))
    ids = graph.rng.choice([-3, 0, 2, 2, 2, 2, 4, 1e12], (tokens, ROUTES))
    exact = graph.int8_exact(tokens * ROUTES, columns + -columns % 32)[:, :columns]
    return {
        "routed": exact.reshape(tokens, ROUTES, columns),
        "given": np.stack([ids, graph.normal(tokens, ROUTES)], -1, dtype=np.float32),
        "residual": graph.normal(tokens, rows),
    }


def both(tokens, types, rows, columns, **options):
    graph = RandomGraph()
    inputs = gate(graph, tokens, types, rows, columns, **options)
    return graph, [(tokens, inputs | gather(graph, tokens, types[-1], rows, columns))]


def kernels_of(job):
    return [dispatch.kernel.partition(".")[0] for dispatch in job.dispatches]


@pytest.mark.parametrize("over", ["chosen", "all"])
def test_a_block_gives_what_transformers_does(float_gpu, over):
    # These take seconds to import, which test_subgroups.py's processes would pay too.
    import torch
    from transformers.models.qwen2_moe import Qwen2MoeConfig, modeling_qwen2_moe

    graph, width, ffn = RandomGraph(), 24, 20
    inputs = gate(graph, 9, ["f32"], ffn, width, over)
    down = graph.matrix("down.w", "f32", width, ffn, experts=EXPERTS)
    graph.output(graph.apply("moe_gather", "hidden", "routes", down, name="y"))
    graph.output("norm")
    (job,) = compare(float_gpu, graph, [(9, inputs)], F32)

    sizes = {"hidden_size": width, "moe_intermediate_size": ffn, "num_experts": EXPERTS}
    config = Qwen2MoeConfig(**sizes, num_experts_per_tok=ROUTES, norm_topk_prob=over == "chosen")
    config._experts_implementation = "eager"
    block = modeling_qwen2_moe.Qwen2MoeSparseMoeBlock(config).requires_grad_(False)
    router, gates, ups, downs = (
        torch.tensor(graph.values_of(graph.buffers[f"{name}.w"]))
        for name in ("router", "gate", "up", "down")
    )
    block.shared_expert.down_proj.weight.zero_()
    block.gate.weight.copy_(router)
    block.experts.gate_up_proj.copy_(torch.cat([gates, ups], 1))
    block.experts.down_proj.copy_(downs)
    assert_close(job.values["y"], block(torch.tensor(job.values["norm"])[None])[0].numpy(), F32)


@pytest.mark.parametrize(("width", "count"), [(1, 1), (13, 13), (128, 8), (1024, 32)])
def test_the_highest_logits_win_and_ties_go_to_the_lower_number(gpu, width, count):
    graph = RandomGraph()
    logits = graph.input("logits", ("tokens", width))
    graph.output(graph.apply("softmax_topk", logits, count=count, name="chosen"))
    graph.output(graph.apply("softmax_topk", logits, count=count, over="all", name="all"))
    values = (3 * graph.normal(5, width)).round()
    values[1] -= 1000
    values[2, ::2], values[2, 1::2] = -0.0, 0.0
    values[3, 1::2] = -np.inf
    (job,) = run_steps(gpu, graph, [(5, {"logits": values})])
    (expected,) = run_steps(None, graph, [(5, {"logits": values})])
    for name in ("chosen", "all"):
        assert_close(job.values[name][..., 0], expected.values[name][..., 0], 0)
        assert_close(job.values[name][..., 1], expected.values[name][..., 1], F32)
    assert job.values["all"][2, :, 0].tolist() == list(range(count))


def test_decoding_takes_three_dispatches(int8_gpu):
    types, columns = MATVECS["int8_gpu"]
    graph, steps = both(1, types, 37, columns, over="all")
    (job,) = compare(int8_gpu, graph, steps, F32)
    assert groups_of(graph, job) == [["norm", "router"], ["down", "y"], ["routes", "hidden"]]
    assert len(job.dispatches) == 3


@pytest.mark.parametrize(("device", "tokens"), [("float_gpu", 1), ("int8_gpu", 3)])
def test_matvec(request, device, tokens):
    types, columns = MATVECS[device]
    graph, steps = both(tokens, types, 37, columns, over="all")
    compare(request.getfixturevalue(device), graph, steps, F32)


# The other variants are those of a single matrix.
@pytest.mark.parametrize(
    ("device", "tokens"),
    [("int8_gpu", 1), slow("float_gpu", 1), *(slow(d, n) for d in MATVECS for n in (3, 13))],
)
def test_matvec_variants(request, device, tokens):
    types, columns = MATVECS[device]
    graph, steps = both(tokens, types, 37, columns, over="all")
    (job,) = compare_variants(request.getfixturevalue(device), graph, steps, F32)
    assert ("moe_sort" in kernels_of(job)) == (tokens > 2)


@pytest.mark.parametrize(("type", "columns"), [("f32", 13), ("mxfp4", 96)])
def test_odd_rows_and_quantised_ones_in_f32(float_gpu, type, columns):
    graph, steps = both(2, [type], 5, columns)
    compare(float_gpu, graph, steps, F32)


@pytest.mark.parametrize(("type", "tokens"), [slow("f16", 13), ("q5_0", 70)])
def test_tile_variants(tile_gpu, type, tokens):
    graph, steps = both(tokens, [type], 11 * tile_gpu.device.info.tile, 256)
    (job,) = compare_variants(tile_gpu, graph, steps, F16)
    assert kernels_of(job).count("matmul_tiles") == 2


@pytest.mark.parametrize("int8", [True, slow(False)])
def test_plain_tiles(float_gpu, int8):
    graph, steps = both(70, ["q5_0"], 37, 96)
    (job,) = compare(narrowed(float_gpu, -1, int8_dot=int8), graph, steps, F32)
    assert kernels_of(job).count("matmul_int8" if int8 else "matmul_float") == 2


@pytest.mark.parametrize("tokens", [7, 29, 300])
@pytest.mark.parametrize("types", [["q4_k"], ["q4_k", "q6_k"], ["iq4_nl"]], ids=str)
def test_fragment_variants(fragment_gpu, types, tokens):
    graph, steps = both(tokens, types, 77, 768)
    (job,) = compare_variants(fragment_gpu, graph, steps, F16)
    assert kernels_of(job).count("matmul_fragments") == 2


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 29])
@pytest.mark.parametrize("type", MATRIX_TYPES)
def test_each_type(gpu, type, tokens):
    graph, steps = both(tokens, [type], 48, 256)
    # A gated result is the product of two sums, each of which may be off by F16.
    compare(narrowed(gpu, int8_dot=True), graph, steps, 2 * F16)


@pytest.mark.parametrize(("types", "tokens"), diagonal([["q8_0"], ["f16", "q8_0"]], [3, 1]))
def test_stacks_past_the_binding_limit_are_sliced(float_gpu, monkeypatch, types, tokens):
    # Pieces that end within an expert, and within a slice.
    monkeypatch.setattr(executor, "PIECE_BYTES", 1000)
    graph, steps = both(tokens, types, 80, 64)
    (job,) = compare(narrowed(float_gpu, max_binding_bytes=2**14), graph, steps, F32)
    assert sum(dispatch.kernel.endswith("moe_gather") for dispatch in job.dispatches) == 3


def test_a_norm_that_is_also_the_logits_is_kept(gpu):
    graph = RandomGraph()
    x = graph.apply("rms_norm_mul", graph.input("x", ("tokens", 8)), graph.gain("gain", 8))
    stack = graph.matrix("w", "f32", 8, 8, experts=8)
    graph.output(graph.apply("moe_gate", x, graph.apply("softmax_topk", x, count=2), stack, stack))
    compare(gpu, graph, [(1, {"x": graph.normal(1, 8)})], F32)


def test_rows_that_are_not_tokens_can_be_routed(gpu):
    graph = RandomGraph()
    stack = graph.matrix("w", "f32", 8, 8, experts=EXPERTS)
    inputs = {"fixed": graph.normal(2, 5, 8), "one": graph.normal(8)}
    for name, values in inputs.items():
        x = graph.input(name, values.shape)
        # There are more logits than experts, so the last expert takes the rest.
        routes = graph.apply("softmax_topk", x, count=2)
        hidden = graph.apply("moe_gate", x, routes, stack, stack)
        graph.output(graph.apply("moe_gather", hidden, routes, stack))
    compare(gpu, graph, [(1, inputs)], F32)


@pytest.mark.parametrize(
    ("device", "types", "tokens", "activation", "tolerance"),
    [
        ("float_gpu", ["f16", "f16"], 1, "clamped_swiglu", F32),
        ("float_gpu", ["q8_0", "f16"], 9, "clamped_swiglu", F32),
        ("float_gpu", ["iq3_s", "iq2_s"], 2, "geglu", F32),
        ("tile_gpu", ["mxfp4", "mxfp4"], 23, "clamped_swiglu", 3 * F16),
        ("fragment_gpu", ["iq2_xxs", "iq2_xxs"], 23, "geglu", 3 * F16),
    ],
)
def test_biased_experts_behind_a_sigmoid_router(
    request, device, types, tokens, activation, tolerance
):
    graph = RandomGraph()
    x, logits = graph.input("x", ("tokens", 256)), graph.input("logits", ("tokens", EXPERTS))
    vectors = [graph.gain(name, EXPERTS) for name in ("choice", "scales")]
    routes = graph.apply("sigmoid_topk", logits, *vectors, count=ROUTES)
    gate, up, down = (
        (
            graph.matrix(name, type, 256, 256, experts=EXPERTS),
            graph.weight(f"{name}.b", graph.normal(EXPERTS, 256)),
        )
        for name, type in zip(("gate", "up", "down"), (*types, types[0]), strict=True)
    )
    weights = gate[0], up[0], gate[1], up[1]
    hidden = graph.apply("moe_gate", x, routes, *weights, activation=activation, limit=1.5)
    graph.output(graph.apply("add", x, graph.apply("moe_gather", hidden, routes, *down)))
    inputs = {"x": graph.normal(tokens, 256), "logits": graph.normal(tokens, EXPERTS)}
    compare(request.getfixturevalue(device), graph, [(tokens, inputs)], tolerance)


def test_groups_of_experts_and_scales(gpu):
    graph = RandomGraph()
    logits, vector = graph.input("logits", ("tokens", 24)), graph.gain("vector", 24)
    graph.output(graph.apply("softmax_topk", logits, vector, count=5))
    for renormalise in (0, 1):
        choice = {"groups": 4, "active_groups": 2, "renormalise": renormalise}
        graph.output(graph.apply("sigmoid_topk", logits, vector, count=5, **choice))
    compare(gpu, graph, [(7, {"logits": graph.normal(7, 24)})], F32)
