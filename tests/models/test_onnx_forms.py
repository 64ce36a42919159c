"""Small ONNX files in the forms that exporters write, against ONNX's reference."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import lahar
from lahar import Graph, GraphError
from support import commands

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


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(0, 5, 1), (1, 6, 2), (-4, 2**62, 1), (-4, -1, 2), (5, 0, -1), (-1, -5, -2), (1, 2, 1)],
)
def test_a_slice_ends_where_a_short_input_does(client, written, start, end, step):
    path = written("y = Slice(x, a, b, c, d)", a=[start], b=[end], c=[1], d=[step])
    assert_as_reference(client, path, *((2, n) for n in (2, 4, 5, 9)))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_an_axis_of_any_size(client, written, mode):
    path = written(f'y = Pad<mode="{mode}">(x, pads)', pads=[1, 2, 0, 3])
    assert_as_reference(client, path, (2, 4), (3, 7))


@pytest.mark.parametrize(
    "nodes",
    [
        "m = Neg(n) y = Slice(w, m, end)",
        "m = Neg(n) h = Div(m, two) y = Slice(w, h, end)",
        "k = Neg(two) m = Mod(k, n) y = Slice(w, m, end)",
        "m = Min(n, four) y = Slice(w, m, end)",
        "m = Max(n, four, two) y = Slice(w, m, end)",
        "m = Squeeze(n) f = Cast<to=1>(m) r = Range(zero, f, one) y = Add(x, r)",
    ],
)
def test_arithmetic_on_sizes(client, written, nodes):
    constants = {"w": np.arange(200, dtype="f"), "end": [2**62], "two": [2], "four": [4]}
    floats = {"zero": np.float32(0), "one": np.float32(1)}
    path = written(f"n = Shape<start=1>(x) {nodes}", **constants, **floats)
    assert_as_reference(client, path, (2, 3), (1, 7))


def test_the_commands_fix_sizes_and_take_any_input_name(written, tmp_path):
    path, saved = written("y = Relu(x)", input="a=b"), tmp_path / "m.json"
    commands.output(commands.lahar("graph", path, "-o", saved, "--size", "rows=5"))
    assert Graph.load(saved).buffers["y"].shape == (5, "n")
    assert "n, rows" in commands.complaint(commands.lahar("analyze", path, "--size", "row=5"))
    assert "positive" in commands.complaint(commands.lahar("analyze", path, "--size", "rows=0"))
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    flags = "--input", f"a=b={tmp_path}/x.npy", "--size", "rows=5"
    assert "needs float32 [5, 3]" in commands.complaint(commands.lahar("submit", path, *flags))


@pytest.mark.parametrize("shape", [(3,), (2, 0)])
def test_an_input_without_its_batch_or_with_nothing_in_it(client, written, shape):
    with pytest.raises(GraphError, match="needs 2 axes, none of them empty"):
        client.submit(Graph.from_onnx(written("y = Relu(x)")), {"x": np.ones(shape)})
