import pytest

from lahar import Graph, GraphError
from lahar.protocol.graph.drafter import without_drafter

WIDTH = 32


def drafting(change=None):
    """A model of one norm, whose drafter adds its state to the next token's embedding."""
    graph = Graph()
    table = graph.stored_weight("table", (10, WIDTH), "f16", "0" * 64)
    x = graph.apply("embed", graph.input("tokens", ("tokens",), "i32"), table, name="x")
    logits = graph.apply("dmmv", graph.apply("select_rows", x), table)
    drawn = graph.output(graph.apply("sample", logits))
    hidden = graph.apply("copy", x, name="hidden")
    following = graph.apply("draft_tokens", drawn, hidden)
    own = graph.apply("embed", following, table, layer=1 if change == "layer" else None)
    state = graph.apply("select_rows", graph.apply("add", own, x if change == "reads" else hidden))
    guesses = graph.apply("dmmv", state, table)
    if change != "no end":
        graph.output(graph.apply("draft_loop", guesses, guesses if change == "width" else state))
    return graph


def test_a_drafter_is_all_that_follows_from_its_hidden_state():
    (graph := drafting()).validate()
    others, drafter = without_drafter(graph.nodes)
    assert [node.op for node in others] == ["embed", "select_rows", "dmmv", "sample", "copy"]
    assert [node.op for node in drafter.body] == ["embed", "add", "select_rows", "dmmv"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("no end", "ends with one draft_loop"),
        ("width", "as wide as 'hidden'"),
        ("reads", "is in a drafter, and so cannot read"),
        ("layer", "one domain and one layer"),
    ],
)
def test_a_drafter_that_could_not_loop_is_refused(change, reason):
    with pytest.raises(GraphError, match=reason):
        drafting(change).validate()
