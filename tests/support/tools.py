"""Programs that only some tests need. `make tools` puts conda-forge's in `.tools/`."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"


def need(found, reason):
    """Returns `found`. Without it the test is skipped, or fails if LAHAR_REQUIRE_TOOLS is set."""
    if not found:
        (pytest.fail if os.environ.get("LAHAR_REQUIRE_TOOLS") else pytest.skip)(reason)
    return found


def llama_quantize():
    path = os.pathsep.join([str(TOOLS / "llama" / "bin"), os.environ["PATH"]])
    return need(shutil.which("llama-quantize", path=path), "no llama-quantize; see `make tools`")


def glslc():
    found = shutil.which("glslc", path=TOOLS / "shaderc" / "bin")
    return need(found, "no glslc; see `make tools`")


def system_lavapipe():
    found = Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")
    return need(next(found, None), "Mesa's lavapipe is not installed")


def only_driver(path):
    """Environment variables that hide every other Vulkan driver, from old loaders and new."""
    return {"VK_DRIVER_FILES": str(path), "VK_ICD_FILENAMES": str(path)}
