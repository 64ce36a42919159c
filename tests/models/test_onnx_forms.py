"""Small ONNX files in the forms that exporters write, against ONNX's reference."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import lahar
from lahar import Graph, GraphError

HEADER = '<ir_version: 9, opset_import: ["" : 19]>'


@pytest.fixture(scope="module")
def client():
    with lahar.local_cluster(device="cpu") as address, lahar.connect(address) as client:
        yield client


@pytest.fixture
def written(tmp_path):
    def write(nodes, axes=("rows", "n"), input="x", **constants):
        model = onnx.parser.parse_model(f"{HEADER} g (float x) => (float y) {{ {nodes} }}")
        kind = onnx.TensorProto.FLOAT
        model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info(input, kind, axes))
        model.graph.node[0].input[0] = input
        for name, value in constants.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        onnx.save(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return write


def assert_as_reference(client, path, *shapes):
    with client.load(Graph.from_onnx(path)) as program:
        for shape in shapes:
            feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
            (expected,) = ReferenceEvaluator(str(path)).run(None, feed)
            np.testing.assert_allclose(program.step(feed)["y"], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "axes", [("批次", "长度"), ("a.b", "a_b"), ("?", "?"), ("a" * 50 + "0", "a" * 50 + "1")]
)
def test_axes_with_odd_names_stay_apart(client, written, axes):
    assert_as_reference(client, written("y = Relu(x)", axes), (2, 3))


def test_a_graph_that_is_empty_at_its_assumed_sizes_loads(client, written):
    assert_as_reference(client, written("y = Slice(x, a, b)", ["n"], a=[0], b=[-1]), 5)


def test_the_assumed_channels_are_those_of_the_filters(written):
    path = written("y = Conv(x, w)", ["b", "c", "h", "v"], w=np.ones((2, 3, 1, 1), "f"))
    assert Graph.from_onnx(path).assumed_sizes == {"b": 1, "c": 3, "h": 224, "v": 224}
