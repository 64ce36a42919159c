import numpy as np
import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import BufferKind, Edge, Graph, HardwareInfo, OpCost, OpType, TensorType

MATRIX = np.arange(32).reshape(8, 4)


def test_the_short_and_the_long_way_write_the_same_graph():
    short = Graph("layer")
    x = short.input("x", ("tokens", 4))
    y = short.apply("matmul", x, short.weight("w", MATRIX), name="y", layer=3)
    short.output(short.apply("softmax", y, name="p", domain="cpu_host"))

    long = Graph("layer")
    long.input("x", ("tokens", 4))
    long.weight("w", MATRIX)
    long.add_buffer("y", "activation", ("tokens", 8))
    long.add_buffer("p", "output", ("tokens", 8))
    matmul = long.add_node(OpType.MATMUL, "y")
    long.set_inputs(matmul, ["x", "w"])
    long.set_output(matmul, "y")
    long.set_layer_index(matmul, 3)
    softmax = long.add_node(OpType.SOFTMAX, "p")
    long.set_inputs(softmax, ["y"])
    long.set_output(softmax, "p")
    long.set_exec_domain(softmax, "cpu_host")

    long.validate()
    assert long.nodes == short.nodes
    assert long.buffers == short.buffers
    assert long.edges() == [Edge(from_id=0, to_id=1)]


def test_setters_change_what_analysis_sees():
    graph = Graph()
    node = graph.add_node("moe_gate", "gate")
    graph.set_workgroups(node, 2, 3)
    graph.set_threads_per_workgroup(node, 128)
    graph.set_cost_estimate(node, 1, 2, 3, 4)
    graph.set_host_sync(node)
    graph.set_note(node, "router")
    graph.set_assumed_decode_seq_len(99)
    graph.set_hardware_context(HardwareInfo(bandwidth_gbps=10))

    analysis = graph.analyze()
    (found,) = analysis.nodes
    assert (found.workgroups, found.total_workgroups) == ((2, 3, 1), 6)
    assert (found.read_bytes, found.write_bytes, found.weight_bytes, found.flops) == (1, 2, 3, 4)
    assert (found.threads_per_workgroup, found.requires_host_sync) == (128, True)
    assert found.note == "router"
    assert (analysis.assumed_decode_seq_len, analysis.hardware.bandwidth_gbps) == (99, 10)


def test_unnamed_nodes_are_named_after_their_op():
    graph = Graph()
    graph.apply("copy", graph.apply(OpType.SOFTMAX, graph.input("x", (4,))))
    assert [node.name for node in graph.nodes] == ["softmax_0", "copy_1"]
    assert (graph.node_id("copy_1"), graph.node_count()) == (1, 2)


@pytest.mark.parametrize(
    ("given", "stored"), [("float16", "f16"), ("float64", "f32"), ("int64", "f32"), (">f4", "f32")]
)
def test_a_weight_is_stored_little_endian_in_row_order(given, stored):
    graph = Graph()
    weight = graph.weight("w", MATRIX.astype(given).T)
    assert (weight.kind, weight.type, weight.shape) == (BufferKind.WEIGHT, stored, (4, 8))
    dtype = "<f2" if weight.type is TensorType.F16 else "<f4"
    assert np.array_equal(np.frombuffer(graph.inline_weights["w"], dtype), MATRIX.T.ravel())


def test_numpy_scalars_are_parameters_too():
    graph = Graph()
    cache = graph.state("cache", 8)
    graph.apply("flash_attn", graph.input("q", ("tokens", 8)), cache, cache, head_dim=np.int64(8))
    assert type(graph.nodes[0].params["head_dim"]) is int


def test_a_node_without_fitting_buffers_costs_nothing():
    graph = Graph()
    bare, misfit = graph.add_node("add", "bare"), graph.add_node("add", "misfit")
    graph.set_output(misfit, graph.add_buffer("y", "activation", (4,)))
    assert graph.cost(bare) == graph.cost(misfit) == OpCost()
    assert graph.workgroups(bare) == (1, 1, 1)


def test_inferred_workgroups_give_each_element_of_a_token_a_thread():
    graph = Graph()
    graph.set_assumed_decode_seq_len(1000)
    x = graph.input("x", ("tokens", 136))
    graph.apply("softmax", x)
    graph.apply("kv_cache_write", x, graph.state("cache", 136))
    assert graph.workgroups(0) == graph.workgroups(1) == (3, 1, 1)


def test_a_copy_changes_alone():
    graph = Graph()
    graph.apply("copy", graph.weight("w", MATRIX))
    copy = graph.copy()
    copy.set_note(0, "changed")
    copy.weight("v", MATRIX)
    assert graph.nodes[0].note is None
    assert (list(graph.inline_weights), list(copy.inline_weights)) == (["w"], ["w", "v"])


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda g: g.input("x", (4,)), "already has a buffer named 'x'"),
        (lambda g: g.input("", (4,)), "at least 1 character"),
        (lambda g: g.input("a", (0,)), "greater than 0"),
        (lambda g: g.input("a", ("a batch", 4)), "a batch"),
        (lambda g: g.input("a", (4, "tokens")), "only the first dimension"),
        (lambda g: g.input("a", ("sampled", 4)), "one row per token"),
        (lambda g: g.input("a", ("slots", 4)), "only state"),
        (lambda g: g.input("a", (4,), "f16"), "f32 or i32"),
        (lambda g: g.input("a", (1,) * 9), "at most 8"),
        (lambda g: g.weight("a", ["text"]), "real numbers"),
        (lambda g: g.weight("a", [[1, 2], [3]]), "equally long"),
        (lambda g: g.stored_weight("a", (2, 48), "q8_0", "0" * 64), "multiples of 32"),
        (lambda g: g.stored_weight("a", (2,), "f32", "../file"), "sha256"),
        (lambda g: g.add_buffer("a", "weight", (2,)), "have a sha256"),
        (lambda g: g.output("x"), "copy it first"),
        (lambda g: g.apply("fft", "x"), "'matmul'"),
        (lambda g: g.apply("copy", "nowhere"), "no buffer named 'nowhere'"),
        (lambda g: g.apply("copy", MATRIX), "not ndarray"),
        (lambda g: g.apply("copy", "x", name="x"), "already has a buffer"),
        (lambda g: g.apply("copy", "x", domain="tpu"), "gpu_compute"),
        (lambda g: g.node_id("nowhere"), "no node named"),
        (lambda g: g.set_note(-1, ""), "no node with id -1"),
        (lambda g: g.set_note("y", ""), "no node with id y"),
        (lambda g: g.add_dependency(0, 1), "no node with id 1"),
        (lambda g: g.set_workgroups(0, -1), "workgroups"),
        (lambda g: g.set_threads_per_workgroup(0, 0), "greater than 0"),
        (lambda g: g.set_cost_estimate(0, flops=-1), "cost.flops"),
        (lambda g: g.set_assumed_decode_seq_len(-1), "assumed_decode_seq_len"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_graph_as_it_was(mistake, complaint):
    graph = Graph()
    graph.apply("copy", graph.input("x", (4,)), name="y")
    before = graph.copy()
    with pytest.raises(GraphError, match=complaint):
        mistake(graph)
    assert (graph.nodes, graph.buffers) == (before.nodes, before.buffers)


def test_the_number_of_nodes_is_limited(monkeypatch):
    monkeypatch.setattr("lahar.protocol.graph.graph.MAX_NODES", 1)
    graph = Graph()
    graph.add_node("add", "first")
    with pytest.raises(GraphError, match="at most 1 nodes"):
        graph.add_node("add", "second")


def test_set_inputs_refuses_a_lone_buffer_or_name():
    graph = Graph()
    x, node = graph.input("x", (4,)), graph.add_node("add", "sum")
    for lone in (x, "xx"):
        with pytest.raises(GraphError, match="a list of buffers"):
            graph.set_inputs(node, lone)
