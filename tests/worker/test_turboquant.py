import math
from itertools import product

import numpy as np
import pytest

from lahar.protocol.graph.turboquant import levels, random_rotation
from support.attention import A, Attention, B, C, textbook
from support.gpu import (
    F16,
    F32,
    assert_close,
    assert_same_outputs,
    compare,
    compare_variants,
    narrowed,
    run_of,
    run_steps,
)

slow = pytest.mark.slow
# Tiles round a head's norm to f16, and then each product of it and a centroid.
TOLERANCES = {"float_gpu": F32, "tile_gpu": 2 * F16}


def mirrored(bits):
    return np.float64([*-levels(bits)[::-1], *levels(bits)])


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_codebook_is_where_lloyds_iteration_ends(bits):
    centroids = np.linspace(-2, 2, 2**bits)
    for _ in range(1000):
        edges = np.array([-40, *(centroids[1:] + centroids[:-1]) / 2, 40])
        masses = np.diff([math.erf(edge / 2**0.5) / 2 for edge in edges])
        centroids = -np.diff(np.exp(-(edges**2) / 2)) / (2 * np.pi) ** 0.5 / masses
    np.testing.assert_array_equal(mirrored(bits), centroids.astype(np.float16))


def test_the_rotation_is_orthogonal():
    rotation = random_rotation(80)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(80), atol=1e-6)


@pytest.mark.parametrize("params", [{}, {"window": 37, "scale": 0.3}], ids=str)
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_numpy_attends_to_the_nearest_centroids(bits, params):
    graph = Attention(24, bits=bits, **params)
    runs, inputs = graph.step(run_of(150, 0, A))
    rotation, centroids = graph.rotation, mirrored(bits) / 24**0.5

    def restored(x):
        norms = np.linalg.norm(x, axis=-1, keepdims=True)
        nearest = np.abs((x @ rotation.T / norms)[..., None] - centroids).argmin(-1)
        return norms * centroids[nearest] @ rotation

    q, k, v = (inputs[name].reshape(150, -1, 24) for name in "qkv")
    (job,) = run_steps(None, graph, [(runs, inputs)])
    assert_close(job.values["y"], textbook(q, restored(k), restored(v), **params), F32)


@pytest.mark.parametrize(("bits", "expected"), [(2, 0.117), (3, 0.034), (4, 0.009)])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=slow)])
def test_the_squared_error_of_unit_vectors(gpu, on_gpu, head_dim, bits, expected):
    """With a window of one, attention gives each value back. A few elements stand out."""
    graph = Attention(head_dim, 2, 2, bits, window=1)
    heads = graph.normal(512, head_dim)
    heads[:, :8] *= 4
    x = (heads / np.linalg.norm(heads, axis=1, keepdims=True)).reshape(256, -1)
    (job,) = run_steps(gpu if on_gpu else None, graph, [(256, dict.fromkeys("qkv", x))])
    error = np.square(job.values["y"] - x).sum() / 512
    print(f"squared error: {error:.4f}")
    assert error == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize(
    ("device", "head_dim", "bits"),
    [
        ("float_gpu", 24, 3),
        ("tile_gpu", 16, 4),
        pytest.param("tile_gpu", 16, 3, marks=slow),
        *(
            pytest.param(*case, marks=slow)
            for case in product(TOLERANCES, (8, 64, 80, 96, 128, 256), (3, 4))
        ),
    ],
)
def test_kernels_agree_with_numpy(request, device, head_dim, bits):
    graph = Attention(head_dim, 4, 2, bits)
    steps = [
        graph.step(run_of(70, 0, A), run_of(1, 0, B), run_of(17, 0, C)),
        graph.step(run_of(1, 17, C), run_of(1, 70, A), run_of(1, 1, B)),
    ]
    compare(request.getfixturevalue(device), graph, steps, TOLERANCES[device])


@slow
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("device", ["float_gpu", "tile_gpu"])
def test_every_variant_with_a_window_and_a_scale(request, device, head_dim):
    graph = Attention(head_dim, 4, 1, bits=3, window=129, scale=0.05)
    gpu = narrowed(request.getfixturevalue(device), compute_units=16)
    compare_variants(gpu, graph, graph.mixed_steps(), TOLERANCES[device])


@slow
def test_large_workgroups(wide_gpu):
    graph = Attention(64, 2, 1, bits=4)
    compare(wide_gpu, graph, [graph.step(run_of(16, 0, A))], F32)


@pytest.mark.parametrize("device", ["float_gpu", "tile_gpu"])
def test_padding_and_stale_slots_change_nothing(request, device):
    """A padding record names slot 0, which is in use here."""
    graph = Attention(16, 4, 2, bits=2)
    runs, inputs = graph.step(run_of(32, 0, (0,)))
    poison = runs, {name: np.full_like(x, np.nan) for name, x in inputs.items()}
    steps = [graph.step(run_of(n, at, (0,))) for n, at in [(17, 0), (3, 17), (3, 20)]]
    jobs = run_steps(request.getfixturevalue(device), graph, [poison, *steps])
    assert_same_outputs(jobs[1:], run_steps(None, graph, steps), TOLERANCES[device])


def test_zeros_and_values_past_f16_survive(float_gpu):
    graph = Attention(24, 4, 2, bits=3)
    runs, inputs = graph.step(run_of(3))
    inputs["k"][0] = inputs["v"][0] = 0
    inputs["v"][1] *= 2**20
    (job,) = compare(float_gpu, graph, [(runs, inputs)], F32)
    assert not job.values["y"][0].any()
    assert np.abs(job.values["y"][1]).max() > 65504
