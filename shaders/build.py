"""Compiles the kernels: `python -m lahar.shaders.build GLSLC`."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from lahar.shaders import SPV, shaders

SOURCES = Path(__file__).parent
INCLUDES = SOURCES / "include"
# The folders of a checkout that hold kernels for custom nodes, and the Vulkan that each is for.
STANDALONE = {"examples": "vulkan1.3", "tests/data": "vulkan1.0"}

_INCLUDE = re.compile(r'#include "(.+)"')
_BINDING = re.compile(
    r"binding = (\d+)\) (?:coherent )?(readonly|writeonly)? ?buffer \w+ \{ \w+ (\w+)\["
)
_CONSTANT = re.compile(r"constant_id = (\d+)\) const \w+ (\w+)")
_PUSH = re.compile(r"push_constant\) uniform \w+ \{([^}]*)\}")


def source_digest(source: Path) -> str:
    text = source.read_text()
    included = [source_digest(INCLUDES / name) for name in _INCLUDE.findall(text)]
    return hashlib.sha256("".join([text, *included]).encode()).hexdigest()


def _interface(preprocessed: str) -> dict[str, Any]:
    text = " ".join(preprocessed.split())
    # Later declarations of a binding are other views of the first.
    first = {int(slot): (name, access) for slot, access, name in _BINDING.findall(text)[::-1]}
    fields = re.findall(r"(\w+) (\w+);", "".join(_PUSH.findall(text)))
    return {
        "bindings": {first[slot][0]: slot for slot in sorted(first)},
        "writes": sorted(name for name, access in first.values() if access != "readonly"),
        "constants": {name: int(number) for number, name in _CONSTANT.findall(text)},
        "push": {name: "f" if kind == "float" else "I" for kind, name in fields},
    }


def build(glslc: str) -> None:
    """Only what has changed. Empty `spv/` to rebuild everything, as after a new compiler."""
    # SPIR-V 1.5: from 1.6 on, the subgroup size may vary unless the pipeline pins it.
    compiler = [glslc, "--target-env=vulkan1.2", "-Werror", "-I", str(INCLUDES)]
    built = {name: shader.digest for name, shader in shaders().items()}
    sources = {source.stem: source for source in sorted(SOURCES.glob("*.comp"))}
    for orphan in [path for path in SPV.iterdir() if path.stem not in sources]:
        orphan.unlink()
    for name, source in sources.items():
        if (digest := source_digest(source)) != built.get(name):
            subprocess.run([*compiler, "-O", source, "-o", SPV / f"{name}.spv"], check=True)
            preprocessed = subprocess.check_output([*compiler, "-E", source], text=True)
            interface = {"digest": digest, **_interface(preprocessed)}
            (SPV / f"{name}.json").write_text(json.dumps(interface, indent=1) + "\n")


def build_standalone(glslc: str) -> None:
    """Each module goes beside its source, and holds its text, by which a test finds it stale."""
    for folder, target in STANDALONE.items():
        for source in sorted((SOURCES.resolve().parent / folder).glob("*.comp")):
            # From a pipe, the source leaves no path in the module.
            options = [f"--target-env={target}", "-fshader-stage=compute", "-Werror", "-O", "-g"]
            command = [glslc, *options, "-", "-o", str(source.with_suffix(".spv"))]
            subprocess.run(command, input=source.read_text().encode(), check=True)


if __name__ == "__main__":
    build(sys.argv[1])
    build_standalone(sys.argv[1])
