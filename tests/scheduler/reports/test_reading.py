import json

import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import HardwareInfo, document
from lahar.scheduler.reports import read_graph, write_reports

NODE = {"id": 0, "name": "a", "op": "add"}
REPORT = {"name": "g", "nodes": [NODE], "edges": []}


@pytest.fixture
def read(tmp_path):
    def read(content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "file.json").write_text(text)
        return read_graph(tmp_path / "file.json")

    return read


def test_a_saved_graph_opens_ready_to_run(run, tmp_path):
    run.graph.save(tmp_path / "graph.json")
    graph = read_graph(tmp_path / "graph.json")
    graph.validate()
    assert (graph.nodes, graph.inline_weights) == (run.graph.nodes, run.graph.inline_weights)


def test_a_report_gives_the_analysis_it_came_from(run, read):
    graph = run.graph
    graph.set_hardware_context(HardwareInfo(bandwidth_gbps=3, compute_units=2, wave_size=8))
    graph.set_assumed_decode_seq_len(50)
    graph.add_dependency(3, 1)
    graph.set_host_sync(1)
    graph.set_note(1, "noted")
    assert read(graph.analyze().to_json()).analyze() == graph.analyze()


def test_a_measured_report_opens(run, tmp_path):
    write_reports(tmp_path, run.graph, run.measurements())
    assert read_graph(tmp_path / "report.json").hardware.bandwidth_gbps == 100


def test_derived_keys_are_recomputed_and_the_order_of_edges_breaks_ties(read):
    nodes = [
        NODE | {"id": id_, "read_bytes": 5, "total_bytes": 99, "depth": 7} for id_ in (2, 0, 1)
    ]
    edges = [{"from_id": 1, "to_id": 2}, {"from_id": 0, "to_id": 2}]
    analysis = read({"name": "g", "max_depth": 9, "nodes": nodes, "edges": edges}).analyze()
    assert (analysis.total_bytes, analysis.max_depth) == (15, 1)
    assert [node.id for node in analysis.critical_path] == [1, 2]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "Invalid JSON"),
        ("[]", "should be an object"),
        ('{"extra":' + "[" * 100_000 + "]" * 100_000 + "}", "recursion limit"),
        ({}, "nodes: Field required"),
        ({"format": "other"}, "its format is 'other'"),
        ({"format": "lahar-graph", "version": 1}, "not a valid Lahar graph"),
        (REPORT | {"format": "lahar-report", "version": 2}, "format version 2"),
        (REPORT | {"nodes": [NODE, NODE]}, "has id 0"),
        (REPORT | {"nodes": [NODE | {"op": "fft"}]}, "nodes.0.op"),
        (REPORT | {"nodes": [NODE | {"flops": -1}]}, "nodes.0.flops"),
        (REPORT | {"nodes": [NODE | {"name": ""}]}, "nodes.0.name"),
        (REPORT | {"edges": [{"from_id": 0, "to_id": 4}]}, "unknown node 4"),
        (REPORT | {"edges": [{"from_id": 4, "to_id": 0}]}, "unknown node 4"),
        (REPORT | {"hardware": {"bandwidth_gbps": float("nan")}}, "bandwidth_gbps"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_anything_else_is_refused(read, content, complaint):
    with pytest.raises(GraphError, match=f"file.json.*{complaint}"):
        read(content)


def test_the_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 10)
    with pytest.raises(GraphError, match="larger than"):
        read(REPORT)
