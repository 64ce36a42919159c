import numpy as np
import pytest

from lahar.protocol.steps import PAGE_TOKENS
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
)

A, B, C = (7, 0, 21, 3, 30, 12, 5, 18, 26, 9), (31, 2, 14), (1, 20, 8)


class Attention(RandomGraph):
    def __init__(self, head_dim=16, heads=6, kv_heads=2):
        super().__init__()
        q = self.input("q", ("tokens", heads * head_dim))
        k, v = (self.input(name, ("tokens", kv_heads * head_dim)) for name in "kv")
        keys = self.apply("kv_cache_write", k, self.state("keys", k.width))
        values = self.apply("kv_cache_write", v, self.state("values", v.width))
        self.output(self.apply("flash_attn", q, keys, values, name="y", head_dim=head_dim))

    def step(self, *runs):
        """Its keys and values are exact in f16, so the cache's rounding mode does not matter."""
        tokens = sum(run.count for run in runs)
        inputs = {name: self.normal(tokens, self.buffers[name].width) for name in "qkv"}
        return runs, {name: x.astype(np.float16).astype(np.float32) for name, x in inputs.items()}

    def mixed_steps(self):
        return [
            self.step(run_of(70, 0, A), run_of(1, 0, B), run_of(17, 0, C)),
            self.step(run_of(1, 17, C), run_of(59, 70, A), run_of(3, 1, B)),
            self.step(run_of(1, 129, A), run_of(1, 4, B), run_of(1, 18, C)),
        ]


def test_numpy_attention_is_the_textbook_formula():
    graph = Attention()
    _, whole = graph.step(run_of(150))
    parts = [
        ([run_of(end - start, start, A)], {name: x[start:end] for name, x in whole.items()})
        for start, end in [(0, 140), (140, 149), (149, 150)]
    ]
    actual = np.concatenate([job.values["y"] for job in run_steps(None, graph, parts)])
    q, k, v = (whole[name].reshape(150, -1, 16) for name in "qkv")
    weights = np.tril(np.exp(np.einsum("thd,shd->hts", q, k.repeat(3, 1)) / 4))
    expected = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v.repeat(3, 1))
    assert_close(actual, expected.reshape(150, -1), F32)


@pytest.mark.parametrize("heads", [(8, 1, 1), (24, 6, 2), (128, 4, 1)], ids=str)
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


def test_many_splits_of_a_deep_sequence(float_gpu):
    graph = Attention(8, 1, 1)
    steps = [graph.step(run_of(512, start)) for start in range(0, 1536, 512)]
    limits = LIMITS.model_copy(update={"context": 2048})
    compare(float_gpu, graph, [*steps, graph.step(run_of(1, 1536))], F32, limits=limits)


@pytest.mark.parametrize("tiles", [1, 3, 8])
def test_variants_for_runs_in_tiles(tile_gpu, tiles):
    graph = Attention(tiles * tile_gpu.device.info.tile, 4, 2)
    jobs = compare_variants(tile_gpu, graph, graph.mixed_steps(), F16)
    assert any("tiles" in dispatch.kernel for dispatch in jobs[0].dispatches)


@pytest.mark.parametrize("device", ["float_gpu", "tile_gpu"])
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_far_from_the_first_ones(request, device, slope):
    """Every row's running maximum either keeps moving or leaves later keys far behind."""
    graph = Attention()
    runs, inputs = graph.step(run_of(150, 0, A))
    # Only the first dimension is large, and it is exact in f16 after the kernels' scaling.
    inputs["q"][:, ::16] = 4 * np.log(2) * graph.rng.integers(0, 3, (150, 6))
    inputs["k"][:, ::16] = slope * (np.arange(150)[:, None] - 200)
    compare_variants(request.getfixturevalue(device), graph, [(runs, inputs)], F16)


@pytest.mark.parametrize("device", ["float_gpu", "tile_gpu"])
def test_mixed_runs_ignore_what_earlier_steps_left_behind(request, device):
    graph = Attention()
    runs, inputs = graph.step(run_of(3 * PAGE_TOKENS, 0, A), run_of(64, 0, B), run_of(64, 0, C))
    poison = runs, {name: np.full_like(x, np.nan) for name, x in inputs.items()}
    steps = graph.mixed_steps()
    jobs = run_steps(request.getfixturevalue(device), graph, [poison] * 3 + steps)
    assert_same_outputs(jobs[3:], run_steps(None, graph, steps), F16)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tokens", [3, 17])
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
