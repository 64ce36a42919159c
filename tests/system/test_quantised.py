"""A real Q4_K_M file on each family of kernels. `pytest -rP` shows the figures."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from lahar.worker.devices import list_devices
from lahar.worker.vulkan.info import choose_device
from support.divergence import TEXT
from support.gpu import slow
from support.tools import ROOT, llama_quantize, need

pytestmark = [pytest.mark.hub, pytest.mark.full]

# A few times the figures in docs/performance.md.
MAX_MEAN_KL = {"matvec_float": 1e-6, "matmul_tiles": 2e-5, "matvec_int8": 0.005}


@contextmanager
def quantised(source, mix):
    need(TEXT.exists(), f"{TEXT} is missing")
    path = source.with_name(f"smollm2-{mix}.gguf")
    # llama.cpp starts Vulkan too, and its use of it is not under test.
    environment = {key: value for key, value in os.environ.items() if key != "VK_INSTANCE_LAYERS"}
    command = [llama_quantize(), source, path, mix]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def q4_k_m(smollm2_f16):
    with quantised(smollm2_f16, "Q4_K_M") as path:
        yield path


@pytest.mark.parametrize(
    ("path", "kernel", "tokens"),
    [
        ("decode-float", "matvec_float", 16),
        ("decode-int8", "matvec_int8", 128),
        slow("prefill-float", "matvec_float", 32),
        slow("prefill-int8", "matvec_int8", 128),
    ],
)
def test_predictions_stay_close_to_fp32(q4_k_m, path, kernel, tokens):
    check_divergence(q4_k_m, path, kernel, tokens)


def test_cooperative_matrices_stay_close_to_fp32(q4_k_m):
    if not choose_device(list_devices(), "auto").tile:
        pytest.skip("the device has no cooperative matrices; see `make test-tiles`")
    check_divergence(q4_k_m, "prefill-tiles", "matmul_tiles", 64)


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["Q2_K", "Q5_K_M", "IQ4_XS"])
def test_other_mixes_from_llama_quantize(smollm2_f16, mix):
    with quantised(smollm2_f16, mix) as path:
        check_divergence(path, "decode-float", "matvec_float", 8)


def check_divergence(model, path, kernel, tokens):
    tokens = 512 if os.environ.get("LAHAR_THOROUGH") else tokens
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-m", "support.divergence", model, path, f"--tokens={tokens}"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    # A recent validation layer says on stdout where its log goes.
    (figures,) = (json.loads(line) for line in lines if line.startswith("{"))
    print(figures)
    assert kernel in figures["kernels"]
    assert 0 <= figures["mean_kl"] < MAX_MEAN_KL[kernel]
