import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from lahar.protocol.graph import Graph
from support.tools import need


@pytest.fixture(autouse=True)
def _graphviz():
    need(shutil.which("dot"), "Graphviz is not installed")


def render(graph, folder, format_):
    graph.write_dot(folder / "graph.dot")
    done = subprocess.run(
        ["dot", f"-T{format_}", folder / "graph.dot"], capture_output=True, check=True
    )
    return done.stdout


def test_names_stay_text(tmp_path):
    plain = ['"]; a -> b; //', "ends in \\", "\\N \\l", "<b>bold</b>", "&lt; & {a|b}", "größe"]
    shown = {name: name for name in plain} | {"two\nlines": "two\\nlines", "\x1b\0": "\\x1b\\x00"}
    graph = Graph('the "graph" \\G')
    for name in shown:
        graph.add_node("add", name)
    svg = ElementTree.fromstring(render(graph, tmp_path, "svg"))
    assert len(svg.findall(".//{*}g[@class='node']")) == len(shown)
    assert {graph.name, *shown.values()} <= {text.text for text in svg.findall(".//{*}text")}


def test_layers_are_clusters_and_the_critical_path_is_marked(tmp_path):
    graph = Graph()
    x = graph.input("x", (4,))
    first = graph.apply("copy", x, layer=0)
    second = graph.apply("copy", first, layer=1)
    graph.apply("copy", x, layer=1)
    graph.apply("add", first, second)

    drawn = json.loads(render(graph, tmp_path, "json0"))
    names = [item["name"] for item in drawn["objects"]]
    clusters = {
        item["label"]: {names[node] for node in item["nodes"]}
        for item in drawn["objects"]
        if "nodes" in item
    }
    assert clusters == {"layer 0": {"n0"}, "layer 1": {"n1", "n2"}}
    assert {item["name"] for item in drawn["objects"] if "penwidth" in item} == {"n0", "n1", "n3"}
    marked = {(names[x["tail"]], names[x["head"]]): "penwidth" in x for x in drawn["edges"]}
    assert marked == {("n0", "n1"): True, ("n1", "n3"): True, ("n0", "n3"): False}


def test_an_empty_graph_renders(tmp_path):
    assert b"<svg" in render(Graph(), tmp_path, "svg")
