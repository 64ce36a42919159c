import struct

import pytest

from lahar.protocol.graph.custom import MAX_PUSH_BYTES
from lahar.shaders import SPV, shaders
from lahar.shaders.build import INCLUDES, SOURCES, STANDALONE, source_digest
from lahar.worker.vulkan.info import MAX_BINDINGS
from support.tools import ROOT


def test_the_spirv_is_not_stale():
    built = {name: shader.digest for name, shader in shaders().items()}
    current = {source.stem: source_digest(source) for source in SOURCES.glob("*.comp")}
    assert built == current, "run `make shaders`"
    assert {path.stem for path in SPV.glob("*.spv")} == current.keys()


@pytest.mark.parametrize("folder", STANDALONE)
def test_the_kernels_of_custom_nodes_are_not_stale(folder):
    sources = sorted((ROOT / folder).glob("*.comp"))
    assert sources
    for source in sources:
        module = source.with_suffix(".spv").read_bytes()
        assert source.read_text().encode() + b"\0" in module, "run `make shaders`"


def test_a_digest_covers_nested_includes(tmp_path, monkeypatch):
    for include in INCLUDES.iterdir():
        (tmp_path / include.name).write_text(include.read_text())
    monkeypatch.setattr("lahar.shaders.build.INCLUDES", tmp_path)
    before = source_digest(SOURCES / "embed.comp")
    (tmp_path / "layout.glsl").write_text("")
    assert source_digest(SOURCES / "embed.comp") != before


@pytest.mark.parametrize("name", shaders())
def test_a_shader_fits_the_pipeline_layout(name):
    shader = shaders()[name]
    assert shader.code()[:4] == struct.pack("<I", 0x07230203)
    assert len(shader.slots) <= MAX_BINDINGS
    assert set() < set(shader.writes) < set(shader.bindings)
    assert struct.calcsize("".join(shader.push.values())) <= MAX_PUSH_BYTES
    assert len({0, *shader.constants.values()}) == 1 + len(shader.constants)
