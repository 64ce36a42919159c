import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph

ROWS = ("tokens", 8)


@pytest.fixture
def graph():
    graph = Graph()
    graph.output(graph.apply("softmax", graph.input("x", ROWS), name="y"))
    graph.state("cache", 8)
    graph.validate()
    return graph


def wire(graph, op, inputs, output=None):
    node = graph.add_node(op, "wired")
    graph.set_inputs(node, inputs)
    if output:
        graph.set_output(node, output)


def sample_twice(graph):
    logits = graph.apply("select_rows", "y")
    graph.apply("sample", logits)
    graph.apply("sample", logits)


def share_state_with_the_host(graph):
    graph.apply("kv_cache_write", "x", "cache")
    graph.apply("flash_attn", "x", "cache", "cache", head_dim=8, domain="cpu_host")


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda g: g.add_node("tq_attention", "tq"), r"'tq'.*takes \(queries, keys"),
        (lambda g: wire(g, "add", ["x"]), r"takes \(a, b\), not 1 inputs"),
        (lambda g: wire(g, "copy", ["x"]), "needs one output"),
        (lambda g: wire(g, "copy", ["x"], g.add_buffer("z", "output", (8,))), "does not fit 'z'"),
        (lambda g: wire(g, "copy", ["x"], g.input("z", ROWS)), "cannot write to the input"),
        (lambda g: wire(g, "copy", ["x"], "y"), "both write to 'y'"),
        (lambda g: wire(g, "kv_cache_write", ["x", "cache"], g.state("z", 8)), "works in place"),
        (lambda g: g.add_buffer("z", "output", ROWS), "no node writes to 'z'"),
        (lambda g: g.apply("copy", g.add_buffer("z", "activation", ROWS)), "no node writes to 'z'"),
        (lambda g: g.set_exec_domain(0, "gpu_transfer"), "only a copy"),
        (sample_twice, "only one sample node"),
        (share_state_with_the_host, "both on the host and on the GPU"),
    ],
)
def test_a_graph_that_cannot_run_is_refused(graph, mistake, complaint):
    mistake(graph)
    with pytest.raises(GraphError, match=complaint):
        graph.validate()
    graph.analyze()


def test_a_graph_needs_an_output():
    with pytest.raises(GraphError, match="no output"):
        Graph().validate()


def test_all_three_domains_can_mix(graph):
    moved = graph.apply("copy", "y", domain="gpu_transfer")
    graph.output(graph.apply("add", moved, "x", domain="cpu_host"))
    graph.validate()
