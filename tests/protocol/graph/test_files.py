import codecs
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph, HardwareInfo, document

VERSION_1 = Path(__file__).with_name("version-1.json")


def attention_block():
    """The graph in version-1.json. It uses every field of the format."""
    graph = Graph("block «1»")
    graph.set_assumed_decode_seq_len(128)
    graph.set_hardware_context(HardwareInfo(bandwidth_gbps=12.5, compute_units=4, wave_size=32))
    table = graph.stored_weight("table", (50, 32), "q8_0", "ab" * 32)
    x = graph.apply("embed", graph.input("ids", ("tokens",), "i32"), table, name="x")
    x = graph.apply("rms_norm_mul", x, graph.weight("gain", np.arange(32)), eps=1e-6, layer=0)
    x = graph.apply("rope", x, graph.weight("frequencies", [1, 0.5, 0.25, 0.125]), style="pairs")
    cache = graph.apply("kv_cache_write", x, graph.state("cache", 32))
    x = graph.apply("flash_attn", x, cache, cache, head_dim=8, name="attention")
    graph.output(graph.apply("copy", x, name="out", domain="gpu_transfer"))
    graph.add_dependency(5, 0)
    graph.set_host_sync(4)
    graph.set_workgroups(4, 4, 2)
    graph.set_threads_per_workgroup(4, 128)
    graph.set_cost_estimate(4, 1, 2, 3, 4)
    graph.set_note(4, 'a "note"\non two lines')
    return graph


def contents(graph):
    return graph.nodes, graph.buffers, graph.inline_weights, graph.analyze()


@pytest.mark.parametrize("graph", [attention_block(), Graph()])
def test_a_saved_graph_comes_back(graph, tmp_path):
    graph.save(tmp_path / "graph.json")
    assert contents(Graph.load(str(tmp_path / "graph.json"))) == contents(graph)


def test_a_version_1_file_keeps_opening():
    graph = Graph.load(VERSION_1)
    graph.validate()
    assert contents(graph) == contents(attention_block())


def test_a_byte_order_mark_is_ignored(tmp_path):
    (tmp_path / "graph.json").write_bytes(codecs.BOM_UTF8 + VERSION_1.read_bytes())
    assert Graph.load(tmp_path / "graph.json").node_count() == 6


@pytest.mark.parametrize(
    ("where", "value", "complaint"),
    [
        ("version", 2, "format version 2; this Lahar reads 1"),
        ("format", "other", "not a valid Lahar graph"),
        ("graph.nodes.0.id", 3, "number 0 in the list"),
        ("graph.nodes.0.op", "fft", "nodes.0.op"),
        ("graph.nodes.0.inputs", ["ghost"], "unknown buffer 'ghost'"),
        ("graph.nodes.0.depends_on", [6], "unknown node 6"),
        ("graph.nodes.0.depends_on", [-1], "depends_on"),
        ("graph.nodes.0.name", "n" * 10_000, "at most 256"),
        ("graph.buffers.0.name", "ids", "two buffers have one name"),
        ("graph.buffers.0.path", "weights.bin", "Extra inputs"),
        ("graph.nodes.1.imputs", [], "graph.nodes.1.imputs is unknown; did you mean 'inputs'"),
        ("inline_weight", {}, "inline_weight is unknown; did you mean 'inline_weights'"),
        ("graph.buffers.0.shape", [2**40, 32], "less than"),
        ("graph.buffers.3.shape", [64], "128 bytes do not fit the weight 'gain'"),
        ("graph.hardware.bandwidth_gbps", float("inf"), "bandwidth_gbps"),
        ("inline_weights.gain", "AAAA", "does not match its sha256"),
        ("inline_weights.ids", "AAAA", "does not match its sha256"),
        ("inline_weights.gain", "A", "not base64"),
        ("inline_weights.gain", "é", "not base64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_file_is_refused(where, value, complaint, tmp_path):
    file = parent = json.loads(VERSION_1.read_bytes())
    *steps, key = (int(step) if step.isdigit() else step for step in where.split("."))
    for step in steps:
        parent = parent[step]
    parent[key] = value
    (tmp_path / "graph.json").write_text(json.dumps(file))
    with pytest.raises(GraphError, match=complaint) as error:
        Graph.load(tmp_path / "graph.json")
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe\0", b'{"a":' * 100_000, b'{"format": "lahar-gr'], ids=len
)
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "graph.json").write_bytes(content)
    with pytest.raises(GraphError, match="not a valid Lahar graph"):
        Graph.load(tmp_path / "graph.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Graph.load(VERSION_1).save("~/été.json")
    text = (tmp_path / "été.json").read_text("utf-8")
    (tmp_path / "été.json").write_text(text, encoding, newline="\r\n")
    assert Graph.load("~/été.json").nodes == Graph.load(VERSION_1).nodes


@pytest.mark.parametrize("name", ["missing.json", "."])
def test_an_unreadable_path_is_named(name, tmp_path):
    with pytest.raises(GraphError, match="cannot read"):
        Graph.load(tmp_path / name)


def test_the_size_limit_holds_for_files_and_pipes(monkeypatch, tmp_path):
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 100)
    with pytest.raises(GraphError, match="at most 1 GiB"):
        attention_block().save(tmp_path / "graph.json")
    with pytest.raises(GraphError, match="larger than"):
        Graph.load(VERSION_1)

    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[b" " * 200], daemon=True)
    writer.start()
    with pytest.raises(GraphError, match="larger than"):
        Graph.load(pipe)
    writer.join()
