"""`matmul_fragments` on lavapipe, with plain arithmetic in place of NVIDIA's matrices.

Variants that split a row among subgroups are left to a real GPU.
"""

import subprocess
from dataclasses import replace

import pytest

from lahar.shaders import Shader
from lahar.shaders.build import INCLUDES, SOURCES
from lahar.worker.kernels import fragments
from support.gpu import F16, MATRIX_TYPES, compare_variants, narrowed
from support.projections import check_against_gguf, projection
from support.tools import ROOT, glslc

KERNEL = "matmul_fragments"


@pytest.fixture(scope="module")
def code():
    includes = ["-I", ROOT / "tests" / "data" / "emulated", "-I", INCLUDES]
    options = ["--target-env=vulkan1.2", "-O", *includes, "-o", "-"]
    return subprocess.check_output([glslc(), *options, SOURCES / f"{KERNEL}.comp"])


@pytest.fixture
def emulating_gpu(tile_gpu, monkeypatch, request):
    if tile_gpu.device.info.kind != "software":
        pytest.skip("the emulation is for a software device")
    emulated, real = request.getfixturevalue("code"), Shader.code
    monkeypatch.setattr(Shader, "code", lambda it: emulated if it.name == KERNEL else real(it))
    monkeypatch.setattr(
        fragments.Fragments, "for_rows_of", lambda it, _: replace(it, splits=1, unroll=1)
    )
    return narrowed(tile_gpu, fragments=True)


@pytest.mark.parametrize("type", [type for type in MATRIX_TYPES if type.is_quantised])
def test_each_type(emulating_gpu, type):
    job = check_against_gguf(emulating_gpu, type, 37, 5 * max(128, type.block_elements), 29, F16)
    assert f"{KERNEL}.plain" in {dispatch.kernel for dispatch in job.dispatches}


@pytest.mark.parametrize(
    ("epilogue", "types"),
    [
        ("gated", ["q4_k"]),
        ("gated", ["q4_k", "q6_k"]),
        ("residual", ["q4_k"]),
        ("qkv", ["q4_k", "q6_k"]),
    ],
    ids=str,
)
def test_every_width_of_tile(emulating_gpu, monkeypatch, epilogue, types):
    # Only narrow tiles have room for a whole stride in lavapipe's shared memory.
    whole = [fragments.Fragments(2, tiles, pair_bands=4, staged=4) for tiles in (4, 5)]
    monkeypatch.setattr(fragments, "_in_whole_waves", lambda *_: [*fragments._WIDE, *whole])
    graph, steps = projection(epilogue, types, 333, 512, 200)
    (job,) = compare_variants(emulating_gpu, graph, steps, F16)
    assert f"{KERNEL}.{epilogue}" in {dispatch.kernel for dispatch in job.dispatches}
