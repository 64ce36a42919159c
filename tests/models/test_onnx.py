"""Whole ONNX files against onnxruntime, and the files that are refused."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import PIL.Image
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import lahar
from lahar import Graph, GraphError
from support import commands
from support.gpu import slow
from support.tools import ROOT

RNG = np.random.default_rng(0)
HEADER = '<ir_version: 9, opset_import: ["" : 17]>'


def exported(path, model, sample, dynamic):
    torch.onnx.export(
        model.eval(),
        (torch.from_numpy(sample),),
        path,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": dynamic},
        dynamo=False,
    )
    return path


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def classifier(path, name, shapes, dynamic):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    feeds = [{"x": normal(*shape)} for shape in shapes]
    return exported(path, model, feeds[0]["x"], dynamic), feeds


def resnet(path, depth=18):
    dynamic = {0: "batch", 2: "height", 3: "width"}
    shapes = [(1, 3, 224, 224), (2, 3, 65, 96)]
    return classifier(path, f"microsoft/resnet-{depth}", shapes, dynamic)


def resnet_50(path):
    return resnet(path, 50)


def vit(path):
    shapes = [(1, 3, 224, 224), (2, 3, 224, 224)]
    return classifier(path, "google/vit-base-patch16-224", shapes, {0: "batch"})


def whisper(path):
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    feeds = [{"x": normal(batch, 80, 3000) / 2} for batch in (1, 2)]
    return exported(path, encoder, feeds[0]["x"], {0: "batch"}), feeds


def minilm(_):
    feeds = []
    for lengths in ([7], [19, 4, 11]):
        mask = (np.arange(max(lengths)) < np.c_[lengths]).astype(np.int64)
        ids = RNG.integers(1000, 20000, mask.shape) * mask
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask})
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


def assert_as_onnxruntime(path, feed, found):
    session = onnxruntime.InferenceSession(path)
    for output, expected in zip(session.get_outputs(), session.run(None, feed), strict=True):
        peak = np.abs(expected).max()
        np.testing.assert_allclose(found[output.name], expected, rtol=0, atol=1e-3 * peak)


@pytest.fixture(scope="module")
def client():
    with lahar.local_cluster(workers=2) as address, lahar.connect(address) as client:
        yield client


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [resnet, minilm, *map(slow, [resnet_50, vit, whisper])])
def test_trained_models_on_two_workers(client, tmp_path, make):
    path, feeds = make(tmp_path / "m.onnx")
    graph = Graph.from_onnx(path)
    with (
        lahar.timing_report(graph, tmp_path / "out") as on_timing,
        client.load(graph, on_timing=on_timing) as program,
    ):
        assert len({stage.worker for stage in program.stages}) == 2
        for feed in feeds:
            assert_as_onnxruntime(path, feed, program.step(feed))
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert len(report["nodes"]) == graph.node_count()
    assert "worker-1" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore")
def test_the_readmes_example_classifies_a_picture(tmp_path):
    name, picture = "microsoft/resnet-18", PIL.Image.open(ROOT / "docs" / "report.png")
    picture.convert("RGB").save(tmp_path / "cat.jpg")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    sample = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(model, sample, tmp_path / "resnet.onnx", **names, dynamo=False)
    (script,) = re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "README.md").read_text())
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert model.config.id2label[int(printed)].startswith("web site")


def written(path, text, **weights):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    onnx.save(model, path)
    return path


@pytest.fixture
def linear(tmp_path):
    text = "g (float[rows, 8] x) => (float[rows, 300] y) { h = MatMul(x, w) y = Relu(h) }"
    (tmp_path / "model").mkdir()
    return written(tmp_path / "model" / "m.onnx", text, w=normal(8, 300))


def test_the_commands_take_onnx(tmp_path, linear):
    np.save(tmp_path / "x.npy", x := normal(3, 8))
    saved, flags = tmp_path / "m.json", ["--input", f"x={tmp_path}/x.npy", "--device=cpu", "--json"]
    commands.output(commands.lahar("graph", linear, "-o", saved))
    for path in (linear, saved):
        found = json.loads(commands.output(commands.lahar("submit", path, *flags)))
        assert_as_onnxruntime(linear, {"x": x}, found)
        assert "batched_matmul" in commands.output(commands.lahar("analyze", path))


def test_sizes_can_be_fixed(linear):
    assert Graph.from_onnx(linear, sizes={"rows": 5}).buffers["y"].shape == (5, 300)
    with pytest.raises(GraphError, match="no input has a dimension named 'row'"):
        Graph.from_onnx(linear, sizes={"row": 5})


def test_external_data_is_read_only_beside_the_file(tmp_path, linear):
    expected = Graph.from_onnx(linear).inline_weights
    onnx.save(onnx.load(linear), linear, save_as_external_data=True, location="data")
    assert Graph.from_onnx(linear).inline_weights == expected
    (linear.parent / "data").rename(tmp_path / "data")
    with pytest.raises(GraphError, match="data is missing"):
        Graph.from_onnx(linear)
    (linear.parent / "link").symlink_to(tmp_path / "data")
    model = onnx.load(linear, load_external_data=False)
    for location in ("../data", str(tmp_path / "data"), "link"):
        model.graph.initializer[0].external_data[0].value = location
        linear.write_bytes(model.SerializeToString())
        with pytest.raises(GraphError, match="outside the file's folder"):
            Graph.from_onnx(linear)


def test_a_file_that_is_cut_short_or_too_large(linear):
    whole = linear.read_bytes()
    for size in [*range(40), *range(40, len(whole), 97), *range(len(whole) - 40, len(whole))]:
        linear.write_bytes(whole[:size])
        with pytest.raises(GraphError, match="not an ONNX file, or is cut short"):
            Graph.from_onnx(linear)
    os.truncate(linear, 2**31 + 1)
    assert "2 GiB limit" in commands.complaint(commands.lahar("analyze", linear))


def test_a_huge_constant_is_not_made_at_import(client, tmp_path):
    nodes = "s = Constant<value_ints=[1000000, 1000000]>() y = ConstantOfShape(s)"
    path = written(tmp_path / "m.onnx", f"g (float[2] x) => (float[2] y) {{ {nodes} }}")
    with pytest.raises(lahar.LaharError, match=r"does not fit|at most"):
        client.load(Graph.from_onnx(path))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "the graph has a cycle"),
        ("a = Det(x) b = Det(a) y = NonZero(b)", r"not supported: Det \(2\), NonZero \(1\)"),
        ("y = Add(x, ghost)", "nothing gives 'ghost'"),
        pytest.param("y = Relu(x) " * 50_001, "more than 50,000 nodes", id="many"),
    ],
)
def test_graphs_that_are_refused(tmp_path, nodes, message):
    path = written(tmp_path / "m.onnx", f"g (float[2, 2] x) => (float[2, 2] y) {{ {nodes} }}")
    with pytest.raises(GraphError, match=message):
        Graph.from_onnx(path)
