"""The matrix kernels: each weight type, epilogue and variant."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from lahar.protocol.graph import TensorType
from lahar.protocol.graph.tensor_types import GRID_TYPES, device_row_bytes
from lahar.worker.kernels import fragments
from support.gpu import (
    F16,
    F32,
    LIMITS,
    MATRIX_TYPES,
    RandomGraph,
    compare,
    compare_variants,
    diagonal,
    groups_of,
    narrowed,
    run_steps,
    slow,
)
from support.projections import check_against_gguf, check_variants, projection

QUANTISED = [type for type in MATRIX_TYPES if type.is_quantised]
EPILOGUES = ["plain", "residual", "gated", "qkv"]


@pytest.mark.parametrize("type", MATRIX_TYPES)
def test_each_type_in_f32(float_gpu, type):
    check_against_gguf(float_gpu, type, 37, 5 * max(8, type.block_elements), 2, F32)


@pytest.mark.parametrize(("type", "tokens"), diagonal(QUANTISED, [1, 2]))
def test_each_type_in_int8(int8_gpu, type, tokens):
    check_against_gguf(int8_gpu, type, 37, 5 * type.block_elements, tokens, F32)


@pytest.mark.parametrize("type", MATRIX_TYPES)
def test_each_type_in_tiles(tile_gpu, type):
    rows, columns = 5 * tile_gpu.device.info.tile, 5 * max(32, type.block_elements)
    check_against_gguf(tile_gpu, type, rows, columns, 29, F32 if type is TensorType.F32 else F16)


@pytest.mark.parametrize("type", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 131)])
def test_rows_of_any_length(gpu, type, rows, columns):
    graph, steps = projection("residual", [type], rows, columns, 2, norm=True)
    compare(gpu, graph, steps, F32)


@pytest.mark.parametrize(("epilogue", "tokens"), [*zip(EPILOGUES, [1, 3, 2, 1], strict=True)])
def test_f32_variants(float_gpu, epilogue, tokens):
    norm = epilogue != "residual"
    types = ["f16", "bf16", "f32"]
    check_variants(float_gpu, epilogue, types, 77, 2056, tokens, F32, norm=norm, style="pairs")


@pytest.mark.parametrize(("epilogue", "tokens"), [slow("plain", 3), ("gated", 1), slow("qkv", 1)])
def test_f32_variants_on_quantised_matrices(float_gpu, epilogue, tokens):
    check_variants(float_gpu, epilogue, ["q5_0", "q8_0"], 77, 1056, tokens, F32, norm=True)


@pytest.mark.parametrize(
    ("epilogue", "tokens"),
    [
        ("gated", 1),
        ("residual", 2),
        *(slow(epilogue, 1) for epilogue in EPILOGUES if epilogue != "gated"),
        *(slow(epilogue, 2) for epilogue in EPILOGUES if epilogue != "residual"),
    ],
)
def test_int8_variants(int8_gpu, epilogue, tokens):
    # With one compute unit, each workgroup goes round several times.
    gpu, norm = narrowed(int8_gpu, compute_units=1), epilogue != "residual"
    # More blocks than a team takes in one pass, and not a multiple of that.
    columns = 128 * gpu.device.info.subgroup_size + 256
    check_variants(gpu, epilogue, ["q4_k", "q6_k"], 333, columns, tokens, F32, norm=norm)


@pytest.mark.parametrize("int8_dot", [False, True])
def test_variants_in_large_workgroups(wide_gpu, int8_dot):
    gpu = narrowed(wide_gpu, int8_dot=int8_dot, compute_units=1)
    check_variants(gpu, "plain", ["q4_0"], 333, 4352, 1, F32, norm=True)


@pytest.mark.parametrize("device", ["float_gpu", "int8_gpu"])
def test_variants_for_many_tokens_without_tiles(request, device):
    type = "q4_0" if device == "int8_gpu" else "f16"
    check_variants(request.getfixturevalue(device), "residual", [type], 35, 96, 37, F32)


@pytest.mark.parametrize(("epilogue", "tokens"), diagonal(EPILOGUES, [130, 50, 29, 13]))
def test_tile_variants(tile_gpu, epilogue, tokens):
    types, compute_units = {
        "plain": (["f16"], 1),
        "residual": (["q4_0"], 128),
        "gated": (["bf16", "f16"], 128),
        "qkv": (["q4_k", "q8_0", "q6_k"], 1),
    }[epilogue]
    gpu, rows = narrowed(tile_gpu, compute_units=compute_units), 11 * tile_gpu.device.info.tile
    check_variants(gpu, epilogue, types, rows, 1280, tokens, F16, norm=epilogue != "residual")


@pytest.mark.parametrize("type", QUANTISED)
def test_each_type_in_fragments(fragment_gpu, type):
    check_against_gguf(fragment_gpu, type, 37, 5 * max(128, type.block_elements), 29, F16)


@pytest.mark.parametrize("tokens", [7, 13, 29, 70, 300])
@pytest.mark.parametrize(
    ("epilogue", "types", "columns"),
    [
        ("plain", ["q5_0"], 384),
        ("gated", ["mxfp4"], 2880),
        ("gated", ["iq3_s", "q4_k"], 768),
        ("residual", ["q4_0"], 4480),
        ("gated", ["q4_k", "q6_k"], 4864),
        ("gated", ["q4_k"], 1280),
        ("qkv", ["q4_k", "q8_0", "q6_k"], 1280),
        ("stacked", ["q3_k", "mxfp4", "q5_k"], 1280),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fragment_variants(fragment_gpu, epilogue, types, columns, tokens):
    graph, steps = projection(epilogue, types, 77, columns, tokens, norm=epilogue != "residual")
    (job,) = compare_variants(fragment_gpu, graph, steps, F16)
    assert f"matmul_fragments.{epilogue}" in {dispatch.kernel for dispatch in job.dispatches}


@pytest.mark.parametrize(
    ("tokens", "pairs", "expected"),
    [(512, (2048, 512, 512), [104]), (512, (2048,), []), (2048, (2048,), [88]), (128, (9000,), [])],
)
def test_wider_tiles_are_offered_where_they_save_a_wave(tokens, pairs, expected):
    product, h100 = SimpleNamespace(tokens=tokens, pairs=pairs), SimpleNamespace(compute_units=132)
    assert [each.tile_tokens for each in fragments._in_whole_waves(product, h100)] == expected


@pytest.mark.parametrize("epilogue", ["gated", "residual", "qkv"])
def test_fragment_variants_of_a_long_step(fragment_gpu, monkeypatch, epilogue):
    monkeypatch.setattr(fragments, "_in_whole_waves", lambda *_: fragments._WIDE[1:])
    graph, steps = projection(epilogue, ["q4_k", "q6_k"], 777, 768, 600)
    limits = LIMITS.model_copy(update={"long_step_tokens": 1024})
    (job,) = compare_variants(fragment_gpu, graph, steps, F16, limits)
    assert f"matmul_fragments.{epilogue}" in {dispatch.kernel for dispatch in job.dispatches}


@pytest.mark.parametrize(
    ("device", "tokens", "style"), [("int8_gpu", 1, "halves"), ("tile_gpu", 13, "pairs")]
)
def test_qkv_with_biases_and_head_norms(request, device, tokens, style):
    graph, steps = projection("stacked", ["q4_1", "iq4_nl"], 0, 256, tokens, True, style)
    (job,) = compare(request.getfixturevalue(device), graph, steps, F16)
    assert "heads" in {dispatch.kernel for dispatch in job.dispatches}


def test_the_probe_accepts_every_nvidia_gpu_with_cooperative_matrices(gpu):
    info = gpu.device.info
    if not (info.tile and "NVIDIA" in info.driver):
        pytest.skip("only NVIDIA's driver is known to arrange elements that way")
    assert info.fragments


def test_a_large_matrix_with_more_results_than_a_team_has_threads(float_gpu):
    check_variants(float_gpu, "gated", ["f16"], 259, 520, 19, F32, norm=True)


def test_variants_where_tiles_and_matvec_compete(tile_gpu):
    check_variants(tile_gpu, "plain", ["f16"], 3 * tile_gpu.device.info.tile, 256, 4, F16)


@pytest.mark.parametrize("tokens", [1, 2])
def test_int8_rounds_to_the_nearest_step(int8_gpu, tokens):
    graph = RandomGraph()
    identity = np.zeros((64, 2, 34), np.uint8)
    identity[..., :2] = np.ones(1, "<f2").view(np.uint8)
    identity[..., 2:] = np.eye(64).reshape(64, 2, 32)
    matrix = graph.store("w", "q8_0", (64, 64), identity)
    graph.output(graph.apply("matmul", graph.input("x", ("tokens", 64)), matrix, name="y"))
    x = graph.normal(tokens, 64)
    x[0, :32] = 0
    (job,) = run_steps(int8_gpu, graph, [(tokens, {"x": x})])
    half_steps = np.abs(x).reshape(-1, 32).max(1, keepdims=True) / 254
    assert (np.abs(job.values["y"] - x).reshape(-1, 32) <= half_steps * 1.001).all()


@pytest.mark.parametrize(
    ("device", "type", "tokens", "tolerance"),
    [
        ("float_gpu", "f16", 1, F32),
        ("float_gpu", "q8_0", 2, F32),
        ("int8_gpu", "q8_0", 1, F32),
        ("int8_gpu", "q8_0", 2, F32),
        ("tile_gpu", "f16", 29, F16),
        ("tile_gpu", "q8_0", 29, F16),
        ("fragment_gpu", "q8_0", 29, F16),
    ],
)
def test_values_outside_the_range_of_f16_survive(request, device, type, tokens, tolerance):
    graph, [(runs, inputs)] = projection("plain", [type], 48, 128, tokens)
    steps = [(runs, {"x": inputs["x"] * scale}) for scale in (1e-12, 1e5, 1e15)]
    jobs = compare_variants(request.getfixturevalue(device), graph, steps, tolerance)
    assert np.abs(jobs[1].values["matmul_0"]).max() > 65504


def test_a_matrix_can_be_computed_and_x_can_have_any_rank(gpu):
    graph = RandomGraph()
    matrix = graph.apply("softmax", graph.input("m", (9, 12)))
    graph.output(graph.apply("dmmv", graph.input("cube", ("tokens", 3, 12)), matrix))
    graph.output(graph.apply("dmmv", graph.weight("vector", graph.normal(12)), matrix))
    compare(gpu, graph, [(5, {"m": graph.normal(9, 12), "cube": graph.normal(5, 3, 12)})], F32)


def test_rows_that_are_not_tokens_are_never_taken_for_padding(tile_gpu):
    graph = RandomGraph()
    matrix = graph.matrix("w", "f16", 32, 64)
    graph.output(graph.apply("matmul", graph.input("fixed", (300, 64)), matrix))
    graph.output(graph.apply("matmul", graph.input("cube", ("tokens", 100, 64)), matrix))
    inputs = {"fixed": graph.normal(300, 64), "cube": graph.normal(3, 100, 64)}
    compare(tile_gpu, graph, [(3, inputs)], F16)


@pytest.mark.parametrize("type", sorted(GRID_TYPES))
@pytest.mark.parametrize("columns", [256, 512, 5120])
def test_a_grid_type_takes_at_most_15_percent_more_than_in_its_file(type, columns):
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type.name]]
    assert device_row_bytes(type, columns) <= 1.15 * (columns // elements * size)


def test_each_type_has_the_id_and_the_size_that_gguf_gives_it():
    for type in TensorType:
        known = gguf.GGMLQuantizationType[type.name]
        assert (type.gguf_id, (type.block_elements, type.block_bytes)) == (
            known,
            gguf.GGML_QUANT_SIZES[known],
        )


@pytest.mark.parametrize(
    "types", [["iq2_s", "iq2_s"], ["iq3_s", "q2_k"], ["iq1_m", "iq2_xxs"]], ids=str
)
def test_gates_of_grid_types(int8_gpu, types):
    compare(int8_gpu, *projection("gated", types, 20, 512, 1, norm=True), F32)


@pytest.mark.parametrize("tokens", [1, 2])
def test_rounding_keeps_a_nan(int8_gpu, tokens):
    graph, [(runs, inputs)] = projection("plain", ["q8_0"], 8, 64, tokens)
    inputs["x"][0, 40] = np.nan
    (job,) = run_steps(int8_gpu, graph, [(runs, inputs)])
    assert np.isnan(job.values["matmul_0"]).tolist() == [[True] * 8, [False] * 8][:tokens]


@pytest.mark.parametrize(
    ("device", "type", "tokens", "tolerance"),
    [
        ("float_gpu", "f16", 3, F32),
        ("int8_gpu", "q8_0", 1, F32),
        ("tile_gpu", "f16", 13, F16),
        ("fragment_gpu", "q8_0", 13, F16),
    ],
)
def test_a_bias_a_share_and_a_residual(request, device, type, tokens, tolerance):
    graph = RandomGraph()
    x, share = graph.input("x", ("tokens", 64)), graph.input("share", ("tokens", 1))
    y = graph.apply("matmul", x, graph.matrix("w", type, 64, 64))
    y = graph.apply("sigmoid_mul", share, graph.apply("add", y, graph.gain("bias", 64)))
    graph.output(graph.apply("add", x, y))
    inputs = {"x": graph.int8_exact(tokens, 64), "share": graph.normal(tokens, 1)}
    (job,) = compare(request.getfixturevalue(device), graph, [(tokens, inputs)], tolerance)
    assert len(groups_of(graph, job)) == 1


@pytest.mark.parametrize(
    ("type", "columns", "rest", "tokens"),
    [("q8_0", 96, 8, 1), ("iq2_xs", 256, 0, 1), ("f16", 24, 2, 19), ("f32", 7, 3, 2)],
)
def test_a_matrix_for_each_head(gpu, type, columns, rest, tokens):
    graph = RandomGraph()
    x = graph.input("x", ("tokens", 3 * (columns + rest)))
    graph.output(graph.apply("head_matmul", x, graph.matrix("w", type, 37, columns, experts=3)))
    steps = [(tokens, {"x": graph.normal(tokens, x.width)})]
    compare(gpu, graph, steps, F32)
    compare(narrowed(gpu, max_binding_bytes=max(4096, 1024 * tokens)), graph, steps, F32)
