"""Lavapipe fixes its subgroup size when it is loaded, so each size needs a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SUBSET = [
    "test_subgroups.py::test_the_subgroup_size_is_the_one_asked_for",
    "test_selftest.py::test_a_sound_device_passes[int8]",
    "test_attention.py::test_the_cache_saturates_instead_of_overflowing",
    "test_turboquant.py::test_kernels_agree_with_numpy[float_gpu-24-3]",
    "test_projections.py::test_each_type_in_f32[q6_k]",
    "test_experts.py::test_the_highest_logits_win_and_ties_go_to_the_lower_number[13-13]",
    "test_fusion.py::test_an_output_is_never_fused_away[norm-fused1]",
    "test_sampling.py::test_the_gpu_draws_what_numpy_draws[37]",
    "test_plain_path.py::test_each_type[q2_k-True]",
    "test_plain_path.py::test_each_type[iq3_s-False]",
    "test_plain_path.py::test_attention_variants[40]",
    "test_simple_ops.py::test_norm_and_softmax[257]",
]


def test_the_subgroup_size_is_the_one_asked_for(gpu):
    info = gpu.device.info
    if "LP_NATIVE_VECTOR_WIDTH" not in os.environ or info.kind != "software":
        pytest.skip("no size was asked for")
    assert info.subgroup_size == int(os.environ["LP_NATIVE_VECTOR_WIDTH"]) // 32


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_kernels_are_right_at_each_subgroup_size(gpu, lanes):
    if gpu.device.info.kind != "software":
        pytest.skip("only lavapipe's subgroup size can be set")
    if gpu.device.info.subgroup_size == lanes:
        pytest.skip("every other test runs at this size")
    # This process watches the validation layer's log, which the child inherits.
    settings = {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes), "LAHAR_SKIP_VALIDATION": "1"}
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SUBSET],
        cwd=HERE,
        env=os.environ | settings | {"LAHAR_REQUIRE_VALIDATION": "0"},
        capture_output=True,
        text=True,
    )
    assert f"{len(SUBSET)} passed" in child.stdout, child.stdout + child.stderr
