from dataclasses import replace

import numpy as np
import pytest
import torch

from lahar.protocol.steps import PAGE_TOKENS
from lahar.worker.kernels import attention_constants, attention_lone
from lahar.worker.kernels.attention_runs import tile_variants, tilings
from support.attention import TOLERANCES, A, Attention, B, C, textbook
from support.gpu import (
    F16,
    F32,
    LIMITS,
    RandomGraph,
    assert_close,
    assert_same_outputs,
    compare,
    compare_variants,
    narrowed,
    run_of,
    run_steps,
    slow,
)

# Each has its own softmax, for heads of that length.
SOFTMAXES = [("float_gpu", 16), ("tile_gpu", 16), ("fragment_gpu", 64)]


@pytest.mark.parametrize("params", [{}, {"window": 1}, {"window": 37, "scale": 0.4}], ids=str)
def test_numpy_attention_is_the_textbook_formula(params):
    graph = Attention(**params)
    _, whole = graph.step(run_of(150))
    parts = [
        ([run_of(end - start, start, A)], {name: x[start:end] for name, x in whole.items()})
        for start, end in [(0, 140), (140, 149), (149, 150)]
    ]
    actual = np.concatenate([job.values["y"] for job in run_steps(None, graph, parts)])
    q, k, v = (whole[name].reshape(150, -1, 16) for name in "qkv")
    assert_close(actual, textbook(q, k, v, **params), F32)


@pytest.mark.parametrize("heads", [(8, 1, 1), (24, 6, 2), slow((128, 4, 1))], ids=str)
def test_variants_for_lone_tokens(float_gpu, heads):
    graph = Attention(*heads)
    filling = graph.step(run_of(300, 0, A), run_of(63, 0, B))
    decoding = graph.step(run_of(1, 63, B), run_of(1, 300, A), run_of(1, 0, C))
    compare_variants(narrowed(float_gpu, compute_units=16), graph, [filling, decoding], F32)


def test_variants_in_large_workgroups(wide_gpu):
    graph = Attention(16, 2, 1)
    compare_variants(wide_gpu, graph, [graph.step(run_of(16, 0, A))], F32)


def test_the_longest_head(float_gpu):
    graph = Attention(256, 2, 1)
    compare(float_gpu, graph, [graph.step(run_of(3, 0, A))], F32)


@pytest.fixture
def grouping(monkeypatch):
    """Lone tokens go to cooperative matrices, however few their keys."""
    monkeypatch.setattr(attention_lone, "_FEWEST_GROUPED_KEYS", 0)
    monkeypatch.setattr(attention_lone, "SPREADS", ())


@pytest.mark.parametrize("units", [slow(1), 8])
@pytest.mark.parametrize(
    ("heads", "params"),
    [((48, 12, 2), {"window": 150}), slow((32, 8, 1, 4), {}), slow((128, 8, 2), {})],
    ids=str,
)
def test_a_group_of_heads_on_matrices(tile_gpu, grouping, units, heads, params):
    graph = Attention(*heads, **params)
    filling = graph.step(run_of(300, 0, A), run_of(63, 0, B))
    decoding = graph.step(run_of(1, 63, B), run_of(1, 300, A), run_of(1, 0, C))
    poison = filling[0], {name: np.full_like(x, np.nan) for name, x in filling[1].items()}
    gpu, short = narrowed(tile_gpu, compute_units=units), graph.step(run_of(3, 0, A))
    jobs = run_steps(gpu, graph, [poison, short, filling, decoding])
    expected = run_steps(None, graph, [short, filling, decoding])
    assert_same_outputs(jobs[1:], expected, 2 * F16 if graph.bits else F16)  # Centroids round too.
    assert "attention_group" in {dispatch.kernel for dispatch in jobs[-1].dispatches}


@pytest.mark.parametrize("units", [6, 16], ids=["12 splits", "32 splits"])
def test_many_splits_of_a_deep_sequence(float_gpu, units):
    graph = Attention(8, 1, 1)
    steps = [graph.step(run_of(512, start)) for start in range(0, 1536, 512)]
    limits = LIMITS.model_copy(update={"context": 2048})
    gpu = narrowed(float_gpu, compute_units=units)
    compare(gpu, graph, [*steps, graph.step(run_of(1, 1536))], F32, limits=limits)


@pytest.mark.parametrize("tiles", [slow(1), 3, slow(8)])
def test_variants_for_runs_in_tiles(tile_gpu, tiles):
    graph = Attention(tiles * tile_gpu.device.info.tile, 4, 2)
    jobs = compare_variants(tile_gpu, graph, graph.mixed_steps(), F16)
    assert any("tiles" in dispatch.kernel for dispatch in jobs[0].dispatches)


@pytest.mark.parametrize(
    ("heads", "params"),
    [
        ((128, 4, 2), {}),
        ((64, 4, 1), {"window": 21, "scale": 0.4}),
        ((64, 2, 1, 4), {"window": 65}),
        ((192, 2, 1), {}),
        ((256, 2, 1, 3), {}),
    ],
    ids=str,
)
def test_runs_in_fragments(fragment_gpu, heads, params):
    graph = Attention(*heads, **params)
    runs, inputs = graph.step(run_of(3 * PAGE_TOKENS, 0, A), run_of(64, 0, B), run_of(64, 0, C))
    poison = runs, {name: np.full_like(x, np.nan) for name, x in inputs.items()}
    steps = graph.mixed_steps()
    jobs = run_steps(fragment_gpu, graph, [poison, *steps])
    assert_same_outputs(jobs[1:], run_steps(None, graph, steps), 2 * F16 if graph.bits else F16)
    assert "attention_fragments" in {dispatch.kernel for dispatch in jobs[1].dispatches}


@pytest.mark.parametrize(("dim", "in_fragments"), [(128, 1), (256, 1), (512, 0)])
def test_fragments_add_a_variant_where_a_head_fits_the_registers(gpu, dim, in_fragments):
    nvidia = {"kind": "discrete", "subgroup_size": 32, "max_shared_bytes": 48 * 1024}
    device = replace(gpu.device.info, tile=16, tile_height=16, fragments=True, **nvidia)
    graph = Attention(dim, 4, 2)
    attention = attention_constants.Attention.of(graph.nodes[-1], graph.buffers)
    assert tile_variants(device, attention)[in_fragments:] == tilings(device, attention) != []


@pytest.mark.parametrize("bits", [0, slow(4)])
def test_values_that_are_transposed_as_they_are_staged(tile_gpu, bits):
    graph = Attention(2 * tile_gpu.device.info.tile, 2, 1, bits)
    gpu = narrowed(tile_gpu, transposes_tiles=False)
    compare(gpu, graph, [graph.step(run_of(70, 0, A))], F16)


@pytest.mark.parametrize(("device", "dim"), SOFTMAXES)
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_far_from_the_first_ones(request, device, dim, slope):
    """Every row's running maximum either keeps moving or leaves later keys far behind."""
    graph = Attention(dim, 6, 3)
    runs, inputs = graph.step(run_of(150, 0, A))
    # Only the first dimension is large, and it is exact in f16 after the kernels' scaling.
    inputs["q"][:, ::dim] = dim**0.5 * np.log(2) * graph.rng.integers(0, 3, (150, 6))
    inputs["k"][:, ::dim] = slope * (np.arange(150)[:, None] - 200)
    compare_variants(request.getfixturevalue(device), graph, [(runs, inputs)], F16)


@pytest.mark.parametrize("device", ["float_gpu", "tile_gpu"])
def test_mixed_runs_ignore_what_earlier_steps_left_behind(request, device):
    graph = Attention()
    runs, inputs = graph.step(run_of(3 * PAGE_TOKENS, 0, A), run_of(64, 0, B), run_of(64, 0, C))
    poison = runs, {name: np.full_like(x, np.nan) for name, x in inputs.items()}
    steps = graph.mixed_steps()
    jobs = run_steps(request.getfixturevalue(device), graph, [poison] * 3 + steps)
    assert_same_outputs(jobs[3:], run_steps(None, graph, steps), F16)


@pytest.mark.parametrize("device", ["float_gpu", "tile_gpu"])
@pytest.mark.parametrize(
    "window", [1, 21, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 64, 65, 2**31 - 1))]
)
def test_a_window_and_a_scale(request, device, window):
    graph = Attention(window=window, scale=0.4)
    compare(request.getfixturevalue(device), graph, graph.mixed_steps(), TOLERANCES[device])


@pytest.mark.parametrize(("device", "dim"), SOFTMAXES)
def test_a_row_that_starts_late_finds_its_own_maximum(request, device, dim):
    """All scores are far below zero, and most rows see none of their run's first keys."""
    graph = Attention(dim, 6, 3, window=21, scale=np.log(2))
    runs, inputs = graph.step(run_of(150, 0, A))
    inputs["q"][:, ::dim], inputs["k"][:, ::dim] = 4, -50
    compare_variants(request.getfixturevalue(device), graph, [(runs, inputs)], F16)


@pytest.mark.parametrize(("device", "dim"), SOFTMAXES)
@pytest.mark.parametrize("bits", [0, 4])
def test_keys_outside_the_window_are_never_read(request, device, dim, bits):
    """Masking a NaN would not do: its weight of 0 would still spoil the sum."""
    graph = Attention(dim, 6, 3, bits, window=21)
    steps = [graph.step(run_of(n, at, A)) for n, at in [(130, 0), (20, 130), (1, 150)]]
    expected = run_steps(None, graph, steps)
    for name in "kv":
        steps[0][1][name][:110] = np.nan
    jobs = run_steps(request.getfixturevalue(device), graph, steps)
    assert_same_outputs(jobs[1:], expected[1:], F16)


def test_a_window_is_split_among_workgroups(float_gpu):
    graph = Attention(8, 1, 1, window=130)
    steps = [graph.step(run_of(n, at, A)) for n, at in [(2, 0), (512, 2), (1, 514)]]
    jobs = compare(float_gpu, graph, steps, F32)
    (attention,) = (found for found in jobs[-1].dispatches if found.kernel == "attention")
    assert attention.workgroups == (1, 1, 2)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
def test_reading_the_cache(gpu, on_gpu, shape):
    graph = RandomGraph()
    cache = graph.apply("kv_cache_write", graph.input("x", ("tokens", 24)), graph.state("c", 24))
    wanted = graph.input("at", ("tokens", *shape), "i32")
    graph.output(graph.apply("kv_cache_read", wanted, cache, name="y"))
    history = {
        pages: graph.normal(80, 24).astype(np.float16).astype(np.float32) for pages in (A, B)
    }
    steps, expected = [], []
    for spans in [{A: range(70), B: range(3)}, {B: range(3, 5), A: range(70, 71)}]:
        tokens = [(pages, position) for pages, span in spans.items() for position in span]
        at = np.int32([graph.rng.integers(-2, position + 3, shape) for _, position in tokens])
        x = np.array([history[pages][position] for pages, position in tokens])
        runs = [run_of(len(span), span.start, pages) for pages, span in spans.items()]
        steps.append((runs, {"x": x, "at": at}))
        expected.append(
            [
                history[pages][asked] * ((asked >= 0) & (asked <= position))[..., None]
                for (pages, position), asked in zip(tokens, at, strict=True)
            ]
        )
    for job, rows in zip(run_steps(gpu if on_gpu else None, graph, steps), expected, strict=True):
        assert_close(job.values["y"], np.array(rows), 0)


@pytest.mark.parametrize(("fused", "tokens"), [(False, 3), (True, 3), slow(False, 17), (True, 17)])
def test_padding_writes_no_kv(gpu, fused, tokens):
    graph = RandomGraph()
    x, frequencies = graph.input("x", ("tokens", 32)), graph.frequencies("frequencies", 16)
    q, k, v = (graph.apply("dmmv", x, graph.matrix(name, "f16", 32, 32)) for name in "qkv")
    q, k = (graph.apply("rope", part, frequencies) for part in (q, k))
    keys = graph.apply("kv_cache_write", k, graph.state("keys", 32))
    values = graph.apply("kv_cache_write", v, graph.state("values", 32))
    graph.output(graph.apply("flash_attn", q, keys, values, name="y", head_dim=16))
    if not fused:
        graph.output(k)

    def step(run):
        return [run], {"x": graph.normal(run.count, 32)}

    # A padding record names slot 0. The full steps leave live records in every upload buffer.
    bucket = 1 << tokens.bit_length()
    full = [step(run_of(bucket, 0, (page,))) for page in range(3)]
    reads = [step(run_of(1, bucket, (page,))) for page in range(3)]
    padded = [step(run_of(tokens, 0, (9,))) for _ in range(3)]
    jobs = run_steps(gpu, graph, full + reads + padded + reads)
    assert_same_outputs(jobs[-3:], jobs[3:6], 0)


def test_the_cache_saturates_instead_of_overflowing(float_gpu):
    graph = Attention()
    runs, inputs = graph.step(run_of(1))
    inputs["v"][0, :2] = 1e6, -68706
    (job,) = compare(float_gpu, graph, [(runs, inputs)], F32)
    assert job.values["y"][0, :2] == pytest.approx([65504, -65504])


@pytest.mark.parametrize(
    ("device", "head_dim", "value_dim"),
    [
        *((device, 48, 32) for device in TOLERANCES),
        *(slow(device, dim, min(dim, 512)) for device in TOLERANCES for dim in (256, 512, 576)),
        ("fragment_gpu", 96, 64),
    ],
)
def test_sinks_and_values_within_the_keys(request, device, head_dim, value_dim):
    graph = RandomGraph()
    q, k = graph.input("q", ("tokens", 4 * head_dim)), graph.input("k", ("tokens", head_dim))
    cache = graph.apply("kv_cache_write", k, graph.state("cache", head_dim))
    sinks, sizes = (
        graph.weight("sinks", [-90, 0, 3, 5]),
        {"head_dim": head_dim, "value_dim": value_dim},
    )
    graph.output(graph.apply("flash_attn", q, cache, cache, sinks, **sizes))
    steps = [
        (
            [run_of(count, at, A)],
            {x.name: graph.normal(count, x.width).astype("f2").astype("f4") for x in (q, k)},
        )
        for at, count in [(0, 200), (200, 1)]
    ]
    compare_variants(request.getfixturevalue(device), graph, steps, TOLERANCES.get(device, F16))


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "window"), [(80, 64, 0), slow(80, 64, 37), slow(576, 512, 0)]
)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_many_heads_on_one_latent_cache(request, tile_gpu, head_dim, value_dim, window, is_grouped):
    if is_grouped:
        request.getfixturevalue("grouping")
    graph, heads = RandomGraph(), 20
    q, k = graph.input("q", ("tokens", heads * head_dim)), graph.input("k", ("tokens", head_dim))
    cache = graph.apply("kv_cache_write", k, graph.state("cache", head_dim))
    sinks = graph.weight("sinks", np.linspace(-9, 5, heads))
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "window": window}
    graph.output(graph.apply("flash_attn", q, cache, cache, sinks, **sizes))
    steps = [
        (
            [run_of(count, at, A)],
            {x.name: graph.normal(count, x.width).astype("f2").astype("f4") for x in (q, k)},
        )
        for at, count in [(0, 1), (1, 201), (202, 1)]
    ]
    compare_variants(tile_gpu, graph, steps, TOLERANCES["tile_gpu"])


@pytest.mark.parametrize("device", [None, "float_gpu", "plain_gpu", "tile_gpu"])
def test_self_attention_is_that_of_torch(request, device):
    graph, gpu = RandomGraph(), device and request.getfixturevalue(device)
    operands = [graph.input(name, ("batch", "length", 2, 16)) for name in "qkv"]
    graph.output(graph.apply("self_attention", *operands, graph.input("n", ("batch",), "i32")))
    for length, lengths in [(150, [150, 1, 70, 64]), (5, [3, 0, 9])]:
        inputs = {name: graph.normal(len(lengths), length, 2, 16) for name in "qkv"}
        seen = torch.arange(length) < torch.tensor(lengths).clip(1)[:, None, None, None]
        by_head = (torch.from_numpy(x).transpose(1, 2) for x in inputs.values())
        expected = torch.nn.functional.scaled_dot_product_attention(*by_head, seen).transpose(1, 2)
        runs = [run_of(1, sizes={"batch": len(lengths), "length": length})]
        (job,) = run_steps(gpu, graph, [(runs, inputs | {"n": np.int32(lengths)})])
        assert_close(job.values[graph.nodes[-1].outputs[0]], expected.numpy(), 2 * F16)
