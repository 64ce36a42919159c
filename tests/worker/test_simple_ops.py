import numpy as np
import pytest

from lahar.protocol.graph import OpType
from lahar.protocol.graph.drafter import DRAFTER_SIGNATURES
from lahar.protocol.graph.signatures import SIGNATURES
from lahar.protocol.steps import Limits, Run
from lahar.worker.host.ops import HOST_OPS
from lahar.worker.kernels import dispatch
from support.gpu import F16, F32, MATRIX_TYPES, RandomGraph, compare, narrowed, run_of

BINARY = ["add", "swiglu", "geglu", "sigmoid_mul"]


def test_every_runnable_op_has_a_numpy_version():
    """A drafter's two ends are no kernels: the worker's draft loop stands for them."""
    assert HOST_OPS.keys() | DRAFTER_SIGNATURES.keys() == SIGNATURES.keys() <= set(OpType)


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize(
    ("shape", "other"),
    [
        (("tokens", 77), ("tokens", 77)),
        (("tokens", 77), (77,)),
        (("tokens", 3, 5), (5,)),
        (("tokens",), ("tokens",)),
        ((1031,), (1031,)),
    ],
    ids=str,
)
def test_elementwise(gpu, op, shape, other):
    graph = RandomGraph()
    a, b = graph.input("a", shape), graph.input("b", other)
    graph.output(graph.apply(op, a, b))
    inputs = {x.name: 3 * graph.normal(*x.sized({"tokens": 13})) for x in (a, b)}
    compare(gpu, graph, [(13, inputs)], F32)


@pytest.mark.parametrize("op", BINARY)
def test_extreme_gates_stay_finite(gpu, op):
    graph = RandomGraph()
    graph.output(graph.apply(op, graph.input("a", (4, 2)), graph.weight("b", [1, 1])))
    gates = np.array([[-1e4, 1], [1e4, 1], [-100, 1], [-1e9, 1]], np.float32)
    compare(gpu, graph, [(1, {"a": gates})], F32)


@pytest.mark.parametrize("domain", ["gpu_compute", "gpu_transfer", "cpu_host"])
def test_a_copy_keeps_every_bit(gpu, domain):
    graph = RandomGraph()
    ids = np.array([[0, -1, 2**31 - 1], [0x7FA00001, 1, -(2**31)], [2**24 + 1, 5, 6]], np.int32)
    sources = [
        graph.input("ids", ("tokens", 3), "i32"),
        graph.input("x", ("tokens", 5)),
        graph.store("constant", "i32", ids.shape, ids),
    ]
    for source in sources:
        graph.output(graph.apply("copy", source, domain=domain, name=f"{source.name}.copy"))
    (job,) = compare(gpu, graph, [(3, {"ids": ids, "x": graph.normal(3, 5)})], 0)
    assert job.values["constant.copy"].tolist() == ids.tolist()


@pytest.mark.parametrize("width", [1, 7, 255, 257, 5003])
def test_norm_and_softmax(wide_gpu, width):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 2, width))
    graph.output(graph.apply("rms_norm_mul", x, graph.gain("gain", width), eps=0.25))
    graph.output(graph.apply("softmax", x))
    values = 4 * graph.normal(5, 2, width)
    values[1] -= 1000
    values[2] += 1000
    values[3] = 0
    compare(wide_gpu, graph, [(5, {"x": values})], F32)


def test_a_short_gain_norms_each_head(gpu):
    graph = RandomGraph()
    x, gain = graph.input("x", ("tokens", 72)), graph.gain("gain", 24)
    graph.output(graph.apply("rms_norm_mul", x, gain, eps=0, name="y"))
    normed = graph.apply("rms_norm_mul", x, gain)
    graph.output(graph.apply("matmul", normed, graph.matrix("w", "f32", 5, 72)))
    (job,) = compare(gpu, graph, [(3, {"x": graph.normal(3, 72)})], F32)
    heads = job.values["y"].reshape(9, 24) / np.frombuffer(graph.inline_weights["gain"], "f4")
    np.testing.assert_allclose((heads**2).mean(1), 1, rtol=1e-5)


def test_one_gate_can_serve_a_whole_row(gpu):
    graph = RandomGraph()
    gate, x = graph.input("gate", ("tokens", 1)), graph.input("x", ("tokens", 77))
    graph.output(graph.apply("sigmoid_mul", gate, x))
    compare(gpu, graph, [(5, {"gate": graph.normal(5, 1), "x": graph.normal(5, 77)})], F32)


def test_softmax_gives_masked_entries_nothing(gpu):
    graph = RandomGraph()
    graph.output(graph.apply("softmax", graph.input("x", (4,)), name="y"))
    x = np.array([-np.inf, 2, -np.inf, 2], np.float32)
    (job,) = compare(gpu, graph, [(1, {"x": x})], F32)
    assert job.values["y"][::2].tolist() == [0, 0]


@pytest.mark.parametrize("style", ["halves", "pairs"])
@pytest.mark.parametrize("head_dim", [2, 6, 128])
def test_rope(gpu, style, head_dim):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 3 * head_dim))
    graph.output(graph.apply("rope", x, graph.frequencies("f", head_dim), style=style))
    runs = [Run(position=0, count=3), Run(position=4000, count=1), Run(position=63, count=2)]
    limits = Limits(context=8192, kv_pages=0, step_tokens=7, step_rows=3)
    compare(gpu, graph, [(runs, {"x": graph.normal(6, x.width)})], F16, limits=limits)


@pytest.mark.parametrize("type", MATRIX_TYPES)
def test_embed_gives_the_rows_that_gguf_decodes(gpu, type):
    graph = RandomGraph()
    table = graph.matrix("table", type, 37, 3 * type.block_elements)
    graph.output(graph.apply("embed", graph.input("ids", ("tokens",), "i32"), table, name="y"))
    ids = graph.rng.permutation(37).astype(np.int32)
    (job,) = compare(gpu, graph, [(37, {"ids": ids})], 1e-6)
    np.testing.assert_allclose(job.values["y"], graph.values_of(table)[ids], atol=1e-6)


def test_embed_clamps_ids_to_the_table(gpu):
    graph = RandomGraph()
    table, ids = graph.matrix("table", "f32", 5, 3), graph.input("ids", ("tokens", 2), "i32")
    constant = graph.store("constant", "i32", (3,), np.array([4, -2, 1], np.int32))
    graph.output(graph.apply("embed", ids, table))
    graph.output(graph.apply("embed", constant, table, scale=-4))
    compare(gpu, graph, [(2, {"ids": np.array([[5, -1], [2**31 - 1, -(2**31)]], np.int32)})], 0)


def test_select_rows(gpu):
    graph = RandomGraph()
    graph.output(graph.apply("select_rows", graph.input("x", ("tokens", 9)), name="y"))
    x = graph.normal(11, 9)
    some = [run_of(4, sampled=2), run_of(6), run_of(1, sampled=1)]
    jobs = compare(gpu, graph, [(some, {"x": x}), (11, {"x": x})], 0)
    np.testing.assert_array_equal(jobs[0].values["y"], x[[2, 3, 10]])
    assert jobs[1].values["y"].shape == (0, 9)


def test_workgroups_past_an_axis_limit_fold_into_another(gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_GROUPS_PER_AXIS", 3)
    graph = RandomGraph()
    x = graph.input("x", (37, 96))
    normed = graph.output(graph.apply("rms_norm_mul", x, graph.gain("gain", 96)))
    graph.output(graph.apply("add", x, normed))
    graph.output(graph.apply("matmul", x, graph.matrix("w", "q8_0", 32, 96)))
    inputs = {"x": graph.int8_exact(37, 96)}
    for device in (gpu, narrowed(gpu, int8_dot=True, tile=0)):
        (job,) = compare(device, graph, [(1, inputs)], F16)
        assert job.dispatches[0].workgroups[2] > 1


@pytest.mark.parametrize("op", ["swiglu", "geglu", "sigmoid_mul"])
def test_a_hugely_negative_gate_gives_zero(gpu, op):
    graph = RandomGraph()
    graph.output(graph.apply(op, graph.input("gate", (2,)), graph.input("x", (2,)), name="y"))
    inputs = {"gate": np.array([-1e30, -3e38], np.float32), "x": np.full(2, 1e30, np.float32)}
    (job,) = compare(gpu, graph, [(1, inputs)], 0)
    assert job.values["y"].tolist() == [0, 0]


def test_mul_soft_cap_and_slice(gpu):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 77))
    for other in (x, graph.gain("row", 77), graph.gain("number", 1)):
        graph.output(graph.apply("mul", x, other))
    graph.output(graph.apply("slice", x, start=5, count=61))
    for cap in (0.01, 2.0, 30.0, 1e6):
        graph.output(graph.apply("soft_cap", x, cap=cap))
    compare(gpu, graph, [(3, {"x": graph.normal(3, 77)})], F32)


@pytest.mark.parametrize(("style", "offset"), [("halves", 0), ("halves", 6), ("pairs", 16)])
def test_a_norm_and_a_rotation_of_part_of_each_head(gpu, style, offset):
    graph = RandomGraph()
    x, gain = graph.input("x", ("tokens", 72)), graph.gain("gain", 15)
    turning = {"style": style, "head_dim": 24, "offset": offset, "scale": 1.5}
    frequencies = graph.frequencies("frequencies", 8)
    graph.output(graph.apply("rms_norm_mul", x, gain, head_dim=24))
    for source in (x, graph.apply("rms_norm_mul", x, gain, head_dim=24)):
        graph.output(graph.apply("rope", source, frequencies, **turning))
    compare(gpu, graph, [([run_of(3, 40)], {"x": graph.normal(3, 72)})], F16)
