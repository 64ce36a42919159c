import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph


def graph_of(*waits_for):
    graph = Graph()
    for node in range(len(waits_for)):
        graph.add_node("add", f"n{node}")
    for node, waits in enumerate(waits_for):
        for dependency in waits:
            graph.add_dependency(node, dependency)
    return graph


def test_ready_nodes_queue_first_in_first_out():
    # Always taking the lowest ready id would give 1, 0, 2, 3, 4.
    assert graph_of([1], [], [1], [], [3, 0]).topological_order() == [1, 3, 0, 2, 4]


def test_declared_dependencies_come_first_and_count_once():
    graph = Graph()
    x = graph.input("x", (4,))
    a, b = graph.apply("copy", x), graph.apply("copy", x)
    graph.apply("add", a, b)
    graph.add_dependency(2, 1)
    graph.add_dependency(2, 1)
    assert graph.dependencies() == [[], [], [1, 0]]


def test_a_producer_may_be_added_after_its_consumer():
    graph = Graph()
    graph.apply("copy", graph.add_buffer("late", "activation", (4,)))
    producer = graph.add_node("copy", "producer")
    graph.set_output(producer, "late")
    assert graph.topological_order() == [1, 0]


def test_readers_and_writers_of_state_keep_their_order():
    graph = Graph()
    x, cache = graph.input("x", ("tokens", 8)), graph.state("cache", 8)
    for _ in range(2):
        graph.apply("flash_attn", x, cache, cache, head_dim=8)
        graph.apply("kv_cache_write", x, cache)
    assert graph.dependencies() == [[], [0], [1], [1, 2]]


@pytest.mark.parametrize("question", [Graph.topological_order, Graph.validate, Graph.analyze])
def test_the_error_names_the_cycle_and_not_what_hangs_off_it(question):
    with pytest.raises(GraphError) as error:
        question(graph_of([3], [4, 3], [1], [2], []))
    assert str(error.value) == "the graph has a cycle: 'n1' -> 'n2' -> 'n3' -> 'n1'"


def test_a_node_that_waits_for_itself_is_a_cycle():
    with pytest.raises(GraphError, match="'n0' -> 'n0'"):
        graph_of([0]).topological_order()


def test_a_long_cycle_is_abridged():
    with pytest.raises(GraphError, match=r"-> \.\.\. ->") as error:
        graph_of(*([(node - 1) % 2000] for node in range(2000))).topological_order()
    assert len(str(error.value)) < 300
