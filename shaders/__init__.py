"""The compute kernels, compiled. `make shaders` rebuilds `spv/` from the GLSL beside it."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

SPV = Path(__file__).parent / "spv"


@dataclass(frozen=True, eq=False)
class Shader:
    """A kernel and its interface, by the names that its source uses."""

    name: str
    digest: str
    """Of the source and its includes."""
    bindings: dict[str, int]
    writes: list[str]
    constants: dict[str, int]
    push: dict[str, str]
    """Each push constant's `struct` format code, in order."""

    @cached_property
    def slots(self) -> list[str]:
        """The name of each binding from 0 to the last, with "" where the shader has none."""
        names = {slot: name for name, slot in self.bindings.items()}
        return [names.get(slot, "") for slot in range(max(names) + 1)]

    def code(self) -> bytes:
        return (SPV / f"{self.name}.spv").read_bytes()


@cache
def shaders() -> dict[str, Shader]:
    interfaces = sorted(SPV.glob("*.json"))
    return {path.stem: Shader(path.stem, **json.loads(path.read_bytes())) for path in interfaces}
