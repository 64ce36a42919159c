import gguf
import numpy as np
import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph, OpCost, TensorType
from lahar.protocol.graph.cache_signatures import CACHE_SIGNATURES
from lahar.protocol.graph.signatures import SIGNATURES

ROWS = ("tokens", 32)

# op, operands, parameters, result, then bytes read, written and of weights, and flops for a token.
CASES = [
    ("matmul", "x w", {}, ("f32", ("tokens", 10)), (128, 40, 640, 640)),
    ("matmul", "cube w", {}, ("f32", (2, 3, 10)), (768, 240, 640, 3840)),
    ("matmul", "x fixed", {}, ("f32", ("tokens", 2)), (384, 8, 0, 128)),
    ("dmmv", "x q8", {}, ("f32", ("tokens", 10)), (128, 40, 340, 640)),
    ("embed", "ids q8", {}, ("f32", ROWS), (4, 128, 34, 0)),
    ("rms_norm_mul", "x gain", {"eps": 0}, ("f32", ROWS), (128, 128, 128, 160)),
    ("rms_norm_mul", "x frequencies", {}, ("f32", ROWS), (128, 128, 16, 160)),
    ("softmax_topk", "x", {"count": 3}, ("f32", ("tokens", 3, 2)), (128, 24, 0, 160)),
    ("moe_gate", "x routes stack stack", {}, ("f32", ("tokens", 3, 10)), (152, 120, 2040, 3840)),
    ("moe_gather", "routed routes stack", {}, ("f32", ("tokens", 10)), (408, 40, 1020, 1920)),
    ("swiglu", "x x", {}, ("f32", ROWS), (256, 128, 0, 192)),
    ("geglu", "x x", {}, ("f32", ROWS), (256, 128, 0, 320)),
    ("sigmoid_mul", "x x", {}, ("f32", ROWS), (256, 128, 0, 160)),
    ("add", "x gain", {}, ("f32", ROWS), (128, 128, 128, 32)),
    ("mul", "x one", {}, ("f32", ROWS), (128, 128, 4, 32)),
    ("soft_cap", "x", {"cap": 30}, ("f32", ROWS), (128, 128, 0, 160)),
    ("slice", "x", {"start": 8, "count": 4}, ("f32", ("tokens", 4)), (16, 16, 0, 0)),
    ("head_matmul", "x by_head", {}, ("f32", ("tokens", 48)), (128, 192, 960, 640)),
    ("sigmoid_topk", "x gain gain", {"count": 3}, ("f32", ("tokens", 3, 2)), (128, 24, 256, 160)),
    (
        "moe_gather",
        "routed routes stack biases",
        {},
        ("f32", ("tokens", 10)),
        (408, 40, 1140, 1920),
    ),
    (
        "flash_attn",
        "x k k",
        {"head_dim": 16, "value_dim": 8},
        ("f32", ("tokens", 16)),
        (3328, 64, 0, 12800),
    ),
    ("causal_conv", "x recent taps", {}, ("f32", ROWS), (512, 512, 512, 416)),
    (
        "gated_delta",
        "x gates memory pair pair",
        {"key_heads": 1, "key_dim": 8},
        ("f32", ("tokens", 16)),
        (656, 576, 16, 896),
    ),
    ("copy", "ids", {}, ("i32", ("tokens",)), (4, 4, 0, 0)),
    ("softmax", "x", {}, ("f32", ROWS), (128, 128, 0, 160)),
    ("rope", "x frequencies", {"style": "pairs"}, ("f32", ROWS), (128, 128, 16, 96)),
    ("kv_cache_write", "narrow k", {}, ("f16", ("slots", 16)), (64, 32, 0, 0)),
    ("flash_attn", "x k v", {"head_dim": 8}, ("f32", ROWS), (6528, 128, 0, 12800)),
    ("select_rows", "x", {}, ("f32", ("sampled", 32)), (128, 128, 0, 0)),
    ("sample", "logits", {}, ("i32", ("sampled",)), (40, 4, 0, 10)),
    ("top_logprobs", "logits chosen", {"count": 2}, ("f32", ("sampled", 3, 2)), (44, 24, 0, 50)),
    ("draft_tokens", "chosen x", {}, ("i32", ("tokens",)), (132, 4, 0, 0)),
    ("draft_loop", "logits logits", {}, ("i32", ("sampled", 7)), (80, 28, 0, 10)),
    ("elementwise", "cube gain", {"function": "mul"}, ("f32", (2, 3, 32)), (768, 768, 128, 192)),
    ("elementwise", "x one", {"function": "less"}, ("i32", ROWS), (128, 128, 4, 32)),
    ("reshape", "cube", {"shape": (6, 32)}, ("f32", (6, 32)), (0, 0, 0, 0)),
    ("transpose", "cube", {"order": (2, 0, 1)}, ("f32", (32, 2, 3)), (768, 768, 0, 0)),
    (
        "strided_slice",
        "fixed",
        {"starts": (0, 31), "counts": (2, 32), "steps": (1, -1)},
        ("f32", (2, 32)),
        (256, 256, 0, 0),
    ),
    ("expand", "fixed", {"shape": (3, 1, 1)}, ("f32", (3, 2, 32)), (256, 768, 0, 0)),
    ("concat", "x narrow", {"axis": 1}, ("f32", ("tokens", 48)), (192, 192, 0, 0)),
    ("pad", "fixed one", {"before": (1, 0), "after": (0, 2)}, ("f32", (3, 34)), (256, 408, 4, 0)),
    ("gather", "fixed ids", {"axis": 0}, ("f32", ROWS), (132, 128, 0, 0)),
    ("arange", "step", {"shape": (5,)}, ("i32", (5,)), (0, 20, 4, 0)),
    ("reduce", "cube", {"function": "argmax", "axis": 1}, ("i32", (2, 1, 32)), (768, 256, 0, 192)),
    ("layer_norm", "x gain gain", {}, ("f32", ROWS), (128, 128, 256, 256)),
    ("self_attention", "texts texts texts step", {}, ("f32", (1, 3, 2, 8)), (576, 192, 4, 576)),
    ("batched_matmul", "cube taps", {}, ("f32", (2, 3, 4)), (768, 96, 512, 1536)),
    (
        "conv",
        "cube filters",
        {"strides": (2,), "dilations": (1,), "pads": (1, 1)},
        ("f32", (2, 5, 16)),
        (768, 640, 180, 2880),
    ),
    (
        "pool",
        "cube",
        {"window": (2,), "strides": (2,), "dilations": (1,), "pads": (0, 0)},
        ("f32", (2, 3, 16)),
        (768, 384, 0, 192),
    ),
]


@pytest.fixture
def graph():
    graph = Graph()
    graph.set_assumed_decode_seq_len(100)
    graph.input("x", ROWS)
    graph.input("narrow", ("tokens", 16))
    graph.input("scalars", ("tokens",))
    graph.input("fixed", (2, 32))
    graph.input("cube", (2, 3, 32))
    graph.input("texts", (1, 3, 2, 8))
    graph.input("ids", ("tokens",), "i32")
    graph.weight("w", np.ones((10, 32), np.float16))
    graph.stored_weight("q8", (10, 32), "q8_0", "0" * 64)
    graph.input("routes", ("tokens", 3, 2))
    graph.input("routed", ("tokens", 3, 32))
    graph.stored_weight("stack", (8, 10, 32), "q8_0", "1" * 64)
    graph.stored_weight("crowd", (1025, 10, 32), "q8_0", "2" * 64)
    graph.weight("gain", np.ones(32))
    graph.weight("frequencies", np.ones(4))
    graph.weight("one", np.ones(1))
    graph.weight("by_head", np.ones((4, 10, 6)))
    graph.weight("biases", np.ones((8, 10)))
    graph.weight("taps", np.ones((32, 4)))
    graph.weight("pair", np.ones(2))
    graph.weight("filters", np.ones((5, 3, 3)))
    graph.weight("step", [1], as_i32=True)
    graph.input("gates", ("tokens", 4))
    graph.recurrent_state("recent", 96)
    graph.recurrent_state("memory", 128)
    graph.state("k", 16)
    graph.state("v", 16)
    graph.state("wide", 64)
    graph.add_buffer("logits", "activation", ("sampled", 10))
    graph.add_buffer("chosen", "activation", ("sampled",), "i32")
    return graph


@pytest.mark.parametrize(("op", "operands", "params", "result", "cost"), CASES)
def test_shapes_and_costs(graph, op, operands, params, result, cost):
    found = graph.apply(op, *operands.split(), **params)
    assert (found.type, found.shape) == result
    assert graph.cost(0) == OpCost(**dict(zip(OpCost.model_fields, cost, strict=True)))


def test_every_runnable_op_has_a_case():
    assert {op for op, *_ in CASES} | set(CACHE_SIGNATURES) == set(SIGNATURES)


def test_more_tokens_read_the_same_weights(graph):
    graph.apply("matmul", "x", "w")
    cost = graph.cost(0, {"tokens": 5, "sampled": 1, "slots": 5})
    assert cost == OpCost(read_bytes=640, write_bytes=200, weight_bytes=640, flops=3200)


@pytest.mark.parametrize(("tokens", "experts"), [(2, 6), (3, 8), (500, 8)])
def test_tokens_read_only_the_experts_that_they_can_reach(graph, tokens, experts):
    graph.apply("moe_gather", "routed", "routes", "stack")
    cost = graph.cost(0, {"tokens": tokens, "sampled": 1, "slots": 5})
    assert (cost.weight_bytes, cost.flops) == (340 * experts, 1920 * tokens)


@pytest.mark.parametrize(
    ("op", "operands", "params", "complaint"),
    [
        ("matmul", "narrow w", {}, "equally long"),
        ("matmul", "x x", {}, "fixed-size matrix"),
        ("matmul", "ids w", {}, "x must be f32"),
        ("matmul", "x w", {"bias": 1}, "unknown parameter 'bias'"),
        ("embed", "x w", {}, "ids must be i32"),
        ("add", "x narrow", {}, "must have the shape of"),
        ("add", "gain x", {}, "must have the shape of"),
        ("softmax", "scalars", {}, "fixed last dimension"),
        ("rms_norm_mul", "narrow gain", {}, "as long as a row"),
        ("rms_norm_mul", "x gain", {"eps": -1.0}, "negative"),
        ("rms_norm_mul", "x gain", {"eps": 10**400}, "too large"),
        ("rms_norm_mul", "x gain", {"eps": float("nan")}, "finite"),
        ("rms_norm_mul", "x gain", {"eps": "small"}, "of type float"),
        ("rope", "x gain", {}, "one entry for each pair"),
        ("rope", "fixed frequencies", {}, "must be shaped"),
        ("rope", "x frequencies", {"style": "neox"}, "'halves' or 'pairs'"),
        ("kv_cache_write", "x k", {}, "equally long"),
        ("kv_cache_write", "x w", {}, "must be state"),
        ("flash_attn", "x k v", {}, "head_dim must be a multiple of 8"),
        ("flash_attn", "x k v", {"head_dim": 584}, "at most 576"),
        ("flash_attn", "x k v", {"head_dim": 8, "value_dim": 16}, "at most head_dim"),
        ("flash_attn", "x k v gain", {"head_dim": 8}, "one entry for each head"),
        ("rms_norm_mul", "x frequencies", {"head_dim": 2}, "fit in each of its heads"),
        ("rms_norm_mul", "x frequencies", {"head_dim": -4}, "fit in each of its heads"),
        ("rope", "x frequencies", {"head_dim": 16, "offset": 10}, "each pair that turns"),
        ("rope", "x frequencies", {"head_dim": 16, "offset": 1}, "must be even"),
        ("head_matmul", "x w", {}, "shaped .heads, rows, columns"),
        ("head_matmul", "narrow by_head", {}, "4 heads of at least 6"),
        ("soft_cap", "x", {"cap": 0}, "cannot be below"),
        ("slice", "x", {"start": 30, "count": 3}, "some columns"),
        ("slice", "x", {}, "some columns"),
        ("softmax_topk", "x one", {"count": 2}, "one entry for each expert"),
        ("sigmoid_topk", "x gain", {"count": 2, "groups": 5}, "equal groups"),
        ("sigmoid_topk", "x gain", {"count": 2, "groups": 0}, "from 1 to groups"),
        ("sigmoid_topk", "x gain", {"count": 5, "groups": 8}, "the active groups hold"),
        ("moe_gate", "x routes stack stack biases", {}, r"up\[, gate_bias, up_bias\]\), not 5"),
        ("moe_gate", "x routes stack stack", {"activation": "relu"}, "'swiglu' or 'geglu'"),
        ("moe_gather", "routed routes stack gain", {}, "an entry for each row"),
        ("flash_attn", "x k v", {"head_dim": 32}, "whole heads"),
        ("flash_attn", "x k wide", {"head_dim": 8}, "one shape"),
        ("flash_attn", "x wide wide", {"head_dim": 8}, "whole groups"),
        ("sample", "x", {}, "see select_rows"),
        ("top_logprobs", "logits chosen", {"count": 11}, "within a row"),
        ("embed", "ids w", {"scale": 1e39}, "too large"),
        ("softmax_topk", "x", {}, "count is from 1 to 32"),
        ("softmax_topk", "narrow", {"count": 17}, "within a row"),
        ("softmax_topk", "x", {"count": 2, "over": "some"}, "'chosen' or 'all'"),
        ("moe_gate", "x x stack stack", {}, "see softmax_topk"),
        ("moe_gate", "x routes w w", {}, "shaped .experts, rows, columns"),
        ("moe_gate", "x routes stack w", {}, "one shape"),
        ("moe_gate", "narrow routes stack stack", {}, "equally long"),
        ("moe_gate", "fixed routes stack stack", {}, "routes for each row"),
        ("moe_gather", "x routes stack", {}, "a row for each route"),
        ("moe_gather", "routed routes cube", {}, "must be a weight"),
        ("moe_gather", "routed routes crowd", {}, "more than 1,024 experts"),
    ],
)
def test_misfits_are_named(graph, op, operands, params, complaint):
    with pytest.raises(GraphError, match=f"node 'culprit'.*{complaint}"):
        graph.apply(op, *operands.split(), name="culprit", **params)


@pytest.mark.parametrize("type_", TensorType)
def test_block_sizes_are_ggufs(type_):
    expected = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_.name]]
    assert (type_.block_elements, type_.block_bytes) == expected
