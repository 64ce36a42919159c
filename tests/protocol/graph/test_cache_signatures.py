import numpy as np
import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph, OpCost

ROWS = ("tokens", 32)
WORDS = ("i32", ("slots", 3))


@pytest.fixture
def graph():
    graph = Graph()
    graph.set_assumed_decode_seq_len(100)
    graph.input("x", ROWS)
    graph.input("narrow", ("tokens", 16))
    graph.input("odd", ("tokens", 48))
    graph.input("at", ("tokens", 2), "i32")
    graph.input("fixed", (2, 3), "i32")
    graph.weight("p", np.eye(16))
    graph.weight("oblong", np.ones((8, 16)))
    graph.state("plain", 16)
    graph.state("recent", 16, window=64)
    graph.compressed_state("k", 16, 16)
    graph.compressed_state("v", 16, 16)
    graph.compressed_state("wide", 32, 16)
    return graph


# The last column is bytes read, written and of weights, and flops, for a token.
@pytest.mark.parametrize(
    ("op", "operands", "params", "result", "cost"),
    [
        ("kv_cache_read", "at plain", {}, ("f32", ("tokens", 2, 16)), (72, 128, 0, 0)),
        (
            "flash_attn",
            "x plain plain",
            {"head_dim": 8, "window": 10, "scale": 1},
            ("f32", ROWS),
            (768, 128, 0, 1280),
        ),
        ("tq_compress_keys", "narrow k p", {}, WORDS, (64, 12, 1024, 512)),
        ("tq_compress_values", "narrow v p", {}, WORDS, (64, 12, 1024, 512)),
        ("tq_attention", "x k v p", {}, ("f32", ROWS), (2528, 128, 1024, 13824)),
        ("tq_attention", "x k v p", {"window": 10}, ("f32", ROWS), (368, 128, 1024, 2304)),
        ("tq_decompress_values", "x p", {}, ("f32", ROWS), (128, 128, 1024, 1024)),
    ],
)
def test_shapes_and_costs(graph, op, operands, params, result, cost):
    found = graph.apply(op, *operands.split(), **params)
    assert (found.type, found.shape) == result
    assert graph.cost(0) == OpCost(**dict(zip(OpCost.model_fields, cost, strict=True)))


@pytest.mark.parametrize(
    ("op", "operands", "params", "complaint"),
    [
        ("kv_cache_read", "fixed plain", {}, "'tokens' as its first dimension"),
        ("kv_cache_read", "at recent", {}, "any position.*only the last 64.*without a window"),
        ("kv_cache_read", "at k", {}, "cache must be f16"),
        ("flash_attn", "x k v", {"head_dim": 16}, "keys must be f16"),
        ("flash_attn", "x plain plain", {"head_dim": 8, "window": -1}, "window is a number"),
        ("flash_attn", "x plain plain", {"head_dim": 8, "window": 2**31}, "window is a number"),
        ("flash_attn", "x plain plain", {"head_dim": 8, "scale": -1}, "scale cannot be negative"),
        ("flash_attn", "x plain plain", {"head_dim": 8, "scale": 10**400}, "too large"),
        ("tq_compress_keys", "narrow plain p", {}, "cache must be i32"),
        ("tq_compress_keys", "narrow fixed p", {}, "must be state"),
        ("tq_compress_keys", "x k p", {}, r"compressed_state\(name, 32, 16, bits=4\)"),
        ("tq_compress_keys", "narrow k p", {"bits": 5}, "bits must be one of 2, 3, 4"),
        ("tq_compress_values", "narrow v oblong", {}, "head_dim x head_dim"),
        ("tq_attention", "x k wide p", {}, "one shape"),
        ("tq_attention", "x k v p", {"bits": 2}, "whole heads of 16 at 2 bits"),
        ("tq_attention", "odd wide wide p", {}, "whole groups"),
    ],
)
def test_misfits_are_named(graph, op, operands, params, complaint):
    with pytest.raises(GraphError, match=f"node 'culprit'.*{complaint}"):
        graph.apply(op, *operands.split(), name="culprit", **params)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [((64, 48), "whole heads"), ((64, 0), "multiple of 8"), ((64, 64, 8), "bits must be")],
)
def test_a_compressed_cache_that_cannot_be_is_refused(graph, arguments, complaint):
    with pytest.raises(GraphError, match=f"buffer 'culprit'.*{complaint}"):
        graph.compressed_state("culprit", *arguments)


def test_a_cache_is_read_in_the_code_that_it_was_written_in(graph):
    """Heads of 16 take as many words at 3 bits as at 4."""
    graph.apply("tq_compress_keys", "narrow", "k", "p", bits=3)
    graph.output(graph.apply("tq_attention", "x", "k", "v", "p"))
    with pytest.raises(GraphError, match="state 'k' differ in bits"):
        graph.validate()


@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 256])
@pytest.mark.parametrize(("bits", "least"), [(4, 3.5), (3, 4.4), (2, 6.4)])
def test_how_much_smaller_a_compressed_cache_is(head_dim, bits, least):
    graph, width, slots = Graph(), 3 * head_dim, {"slots": 64}
    plain, compressed = graph.state("a", width), graph.compressed_state("b", width, head_dim, bits)
    assert least <= plain.nbytes(slots) / compressed.nbytes(slots) < 16 / bits
