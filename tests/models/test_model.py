import hashlib
import io
import json
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from lahar.models import Model, digests
from lahar.protocol.errors import ModelError
from support.models import (
    folder_to_gguf,
    read_safetensors,
    tiny_checkpoint,
    tiny_gguf,
    write_safetensors,
)


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """One entry for each time that a checkpoint's tensors were hashed."""
    calls, compute = [], digests.compute
    monkeypatch.setattr(digests, "compute", lambda tensors: calls.append(1) or compute(tensors))
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path / "cache"))
    return calls


def edit_weights(folder, edit):
    weights = dict(read_safetensors(folder / "model.safetensors"))
    edit(weights)
    write_safetensors(folder / "model.safetensors", weights)
    return folder


def test_a_model_describes_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny_checkpoint(tmp_path / "mon modèle")
    model = Model("~/mon modèle/")
    assert model.name == "mon modèle"
    assert (model.layers, model.context_length, model.vocabulary_size) == (3, 512, 272)
    assert model.graph is model.graph


def test_weights_are_the_stored_weights_by_digest(tmp_path):
    model = Model(tiny_checkpoint(tmp_path, dtype="BF16"))
    graph = model.graph
    stored = [b for b in graph.buffers.values() if b.sha256 and b.name not in graph.inline_weights]
    assert model.weights.keys() == {buffer.sha256 for buffer in stored}
    for buffer in stored:
        data = model.weights[buffer.sha256]
        assert hashlib.sha256(data).hexdigest() == buffer.sha256
        assert (data.format, data.shape) == ("B", (buffer.nbytes({}),))
        is_matrix = len(buffer.shape) == 2
        assert buffer.type == ("bf16" if is_matrix else "f32")
        assert isinstance(data.obj, mmap.mmap) == is_matrix


def test_a_graph_needs_no_heavy_library(tmp_path):
    script = "import sys, lahar.models as m; m.Model(sys.argv[1]).graph; print(*sys.modules)"
    path = tiny_gguf(tmp_path / "m.gguf")
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not {"gguf", "huggingface_hub", "jinja2", "tokenizers"} & set(done.stdout.split())


def test_digests_are_remembered_until_the_file_changes(tmp_path, hashed):
    folder = tiny_checkpoint(tmp_path / "m")
    (tmp_path / "link").symlink_to(folder)
    first = set(Model(folder).weights)
    assert set(Model(tmp_path / "link").weights) == first
    assert len(hashed) == 1
    tiny_checkpoint(folder, seed=1)
    os.utime(folder / "model.safetensors", ns=(1, 1))
    assert not first & set(Model(folder).weights)


def test_a_damaged_cache_entry_is_rebuilt(tmp_path, hashed):
    folder = tiny_checkpoint(tmp_path / "m")
    first = set(Model(folder).weights)
    (entry,) = (tmp_path / "cache" / "digests").iterdir()
    for damaged in (entry.read_bytes().replace(min(first).encode(), b"f" * 64), b"\xff{"):
        entry.write_bytes(damaged)
        assert set(Model(folder).weights) == first
    assert len(hashed) == 3


def test_an_unwritable_cache_only_costs_time(tmp_path, hashed):
    (tmp_path / "cache").write_text("a file, not a folder")
    folder = tiny_checkpoint(tmp_path / "m")
    assert Model(folder).weights.keys() == Model(folder).weights.keys()
    assert len(hashed) == 2


def test_hashing_shows_progress_on_a_terminal(tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert Model(tiny_checkpoint(tmp_path)).weights
    assert "Hashing weights" in terminal.getvalue()


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"head_dim": 100}, "heads of 100"),
        ({"hidden_size": "64"}, "hidden_size must be"),
        ({"vocab_size": None}, "does not set vocab_size"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[160, 64\]"),
        ({"num_hidden_layers": 2}, r"does not use: model.layers.2.* and 6 more"),
        ({"num_hidden_layers": 2**30}, r"lacks .* blk.3.attn_norm.weight"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_before_hashing(tmp_path, hashed, config, complaint):
    path = tiny_checkpoint(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(ModelError, match=complaint):
        Model(tmp_path).graph.validate()
    assert not hashed


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "mamba"),
        ({"metadata": {"llama.expert_count": 8}}, "expert_used_count"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "dimension_count"),
        ({"metadata": {"split.count": 2}}, "split GGUF"),
        ({"tensors": {"blk.0.attn_q.bias": np.ones(64, "f")}}, "attn_q.bias"),
        ({"tensors": {"rope_freqs.weight": np.zeros(8, "f")}}, "rope_freqs"),
        ({"tensors": {"output_norm.weight": np.full(64, np.nan, "f")}}, "output_norm.* NaN"),
    ],
)
def test_an_unsupported_gguf_is_refused(tmp_path, extra, complaint):
    path = folder_to_gguf(tiny_checkpoint(tmp_path), tmp_path / "m.gguf", **extra)
    with pytest.raises(ModelError, match=complaint):
        Model(path).graph.validate()


def test_an_unfinished_gguf_is_refused_with_the_way_to_mend_it(tmp_path):
    whole = folder_to_gguf(tiny_checkpoint(tmp_path), tmp_path / "m.gguf").read_bytes()
    half = whole[: len(whole) // 2]
    for name, content, fix in [
        ("padded.gguf", half.ljust(len(whole), b"\0"), "all zeros; download it again"),
        ("m.gguf.part1of2", half, "join it and the other pieces"),
    ]:
        (tmp_path / name).write_bytes(content)
        for _ in range(2):
            with pytest.raises(ModelError, match=fix):
                Model(tmp_path / name).graph.validate()


def test_stored_rope_frequencies_are_ignored(tmp_path):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f")}
    Model(edit_weights(tiny_checkpoint(tmp_path), lambda w: w.update(extra))).graph.validate()


@pytest.mark.parametrize(("scale", "head"), [(1, "token_embd.weight"), (2, "output.weight")])
def test_a_tied_checkpoint_keeps_a_stored_head_only_if_it_differs(tmp_path, scale, head):
    folder = edit_weights(
        tiny_checkpoint(tmp_path, tie_word_embeddings=True),
        lambda w: w.update({"lm_head.weight": scale * w["model.embed_tokens.weight"]}),
    )
    assert Model(folder).graph.nodes[-2].inputs[1] == head


def test_missing_weights_are_named(tmp_path):
    (tiny_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "1.safetensors")
    with pytest.raises(ModelError, match=r"no model\.safetensors"):
        Model(tmp_path)
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=r"lacks the shard 2\.safetensors"):
        Model(tmp_path)
    (tmp_path / "2.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"2\.safetensors is a Git LFS pointer"):
        Model(tmp_path)


def test_a_folder_of_gguf_files_points_at_one(tmp_path):
    (tmp_path / "m.gguf").touch()
    with pytest.raises(ModelError, match=r"give the file itself, such as .*m\.gguf"):
        Model(tmp_path)


@pytest.mark.parametrize(
    "source",
    ["", "llama", "./a/b", "/a/b", "~/a", "~nobody-at-all/a", "a/b/c", "a/b.gguf", "models/b"],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(ModelError, match=r"^no such file or folder"):
        Model(source)
