"""The kernels for many tokens on a device that has no cooperative matrices."""

import numpy as np
import pytest

from lahar.protocol.steps import PAGE_TOKENS
from support.attention import A, Attention, B, C
from support.gpu import (
    F32,
    MATRIX_TYPES,
    assert_same_outputs,
    compare_variants,
    narrowed,
    run_of,
    run_steps,
    slow,
)
from support.projections import check_against_gguf, check_variants


def kernels_of(job):
    return {dispatch.kernel.partition(".")[0] for dispatch in job.dispatches}


@pytest.mark.parametrize(
    ("type", "int8"),
    [
        (type, int8) if (type, int8) in [("q2_k", True), ("iq3_s", False)] else slow(type, int8)
        for type in MATRIX_TYPES
        for int8 in {False, type.is_quantised}
    ],
)
def test_each_type(float_gpu, type, int8):
    gpu = narrowed(float_gpu, -1, int8_dot=int8)
    job = check_against_gguf(gpu, type, 37, 5 * max(32, type.block_elements), 29, F32)
    assert ("matmul_int8" if int8 else "matmul_float") in kernels_of(job)


@pytest.mark.parametrize(
    ("epilogue", "types", "tokens", "int8"),
    [
        ("gated", ["q4_k", "q6_k"], 70, True),
        slow("gated", ["q4_k", "q6_k"], 130, False),
        slow("residual", ["f16"], 130, False),
        slow("residual", ["q5_0"], 29, True),
        slow("plain", ["f32"], 13, False),
        slow("qkv", ["q4_k", "q8_0", "q6_k"], 70, True),
        slow("stacked", ["bf16", "f16"], 70, False),
    ],
    ids=str,
)
def test_tilings(plain_gpu, epilogue, types, tokens, int8):
    gpu, norm = narrowed(plain_gpu, int8_dot=int8), epilogue != "residual"
    check_variants(gpu, epilogue, types, 261, 512, tokens, F32, norm=norm)


@pytest.mark.parametrize(("epilogue", "tokens"), [("plain", 1), slow("gated", 3)])
def test_matvecs_that_arrange_x(plain_gpu, epilogue, tokens):
    check_variants(plain_gpu, epilogue, ["q4_0"], 77, 2080, tokens, F32, norm=True)


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 24, "window": 21, "scale": 0.4},
        *map(slow, [{}, {"head_dim": 256}, {"bits": 4}, {"bits": 3, "window": 1}]),
    ],
    ids=str,
)
def test_attention_ignores_what_earlier_steps_left_behind(plain_gpu, options):
    graph = Attention(**options)
    runs, inputs = graph.step(run_of(3 * PAGE_TOKENS, 0, A), run_of(64, 0, B), run_of(64, 0, C))
    poison = runs, {name: np.full_like(x, np.nan) for name, x in inputs.items()}
    steps = graph.mixed_steps()[:2]
    jobs = run_steps(plain_gpu, graph, [poison, *steps])
    assert "attention_float" in kernels_of(jobs[1])
    tolerance = 2e-3 if graph.bits else F32  # Centroids are held as f16.
    assert_same_outputs(jobs[1:], run_steps(None, graph, steps), tolerance)


@pytest.mark.parametrize("head_dim", [40, slow(136)])
def test_attention_variants(plain_gpu, head_dim):
    graph = Attention(head_dim, 2, 1)
    compare_variants(plain_gpu, graph, [graph.step(run_of(100, 0, A))], F32)
