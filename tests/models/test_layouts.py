"""The settings of each family, and the ways in which its files are laid out, on NumPy."""

import contextlib
import hashlib
import os

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lahar
from lahar import Model
from lahar.protocol.errors import ModelError
from lahar.protocol.scattered import Scattered, piece_of
from support import llama_cpp, reference
from support.families import (
    WINDOW,
    YARN,
    edit_config,
    family_folder,
    family_gguf,
    save_random,
)
from support.models import read_safetensors, write_safetensors

SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}


@pytest.fixture(scope="module")
def check_logits():
    def check(folder):
        model, tokens = Model(folder), reference.clear_prompt(folder, 40)
        with client.load(model.graph, weights=model.weights, context=64) as program:
            (found,) = program.step({"tokens": tokens})["logits"]
        expected = reference.logits(folder, tokens)[-1]
        np.testing.assert_allclose(found, expected, atol=reference.LOGIT_TOLERANCE)

    with lahar.local_cluster(1, device="cpu") as address, lahar.connect(address) as client:
        yield check


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return family_folder(tmp_path_factory.mktemp("mixture"), "qwen3_moe")


def digests(source):
    return {name: buffer.sha256 for name, buffer in Model(source).graph.buffers.items()}


@pytest.mark.parametrize(
    ("family", "options", "without"),
    [
        ("mistral", {"sliding_window": None}, []),
        ("mixtral", {"sliding_window": WINDOW}, ["rope_parameters", "rms_norm_eps"]),
        ("qwen2", SLIDING, ["layer_types"]),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 8}}, []),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, []),
        ("qwen2_moe", SLIDING | {"qkv_bias": False, "mlp_only_layers": [0]}, ["layer_types"]),
        ("qwen3_moe", SLIDING | {"norm_topk_prob": False, "decoder_sparse_step": 2}, []),
        ("gemma3", {"query_pre_attn_scalar": 12}, ["layer_types", "tie_word_embeddings"]),
    ],
)
def test_settings_mean_what_they_do_in_transformers(
    check_logits, tmp_path, family, options, without
):
    check_logits(edit_config(family_folder(tmp_path, family, **options), without))


def test_ministral_slides_in_the_layers_that_it_lists(check_logits, tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    folder = family_folder(tmp_path, "mistral")
    names = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    check_logits(edit_config(folder, **names, layer_types=kinds))


def test_yarn_extends_the_declared_context(tmp_path):
    folder = family_folder(tmp_path, "qwen2", max_position_embeddings=128)
    for source in (folder, family_gguf(folder, tmp_path / "m.gguf")):
        assert Model(source).context_length == 512


def test_gemma_as_transformers_4_wrote_it(check_logits, tmp_path):
    older = {
        "rope_theta": 5e4,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    }
    without = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    check_logits(edit_config(family_folder(tmp_path, "gemma3"), without, **older))


def test_gemma_with_a_vision_tower_runs_its_text_model(check_logits, tmp_path):
    text = transformers.AutoConfig.from_pretrained(family_folder(tmp_path / "text", "gemma3"))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    check_logits(save_random(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "m"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0 is not supported"),
        ({"layer_types": ["linear_attention"] * 6}, "layer_types must be"),
        ({"hidden_activation": "relu"}, "relu"),
    ],
)
def test_a_variant_that_would_give_wrong_text_is_refused(tmp_path, change, complaint):
    with pytest.raises(ModelError, match=complaint):
        Model(edit_config(family_folder(tmp_path, "gemma3"), **change))


@pytest.mark.parametrize("options", [{"max_shard_size": "20KB"}, {"save_original_format": False}])
def test_experts_stack_alike_from_shards_and_from_fused_tensors(mixture, tmp_path, options):
    transformers.AutoModelForCausalLM.from_pretrained(mixture).save_pretrained(tmp_path, **options)
    assert digests(tmp_path) == digests(mixture)
    for digest, data in Model(tmp_path).weights.items():
        assert hashlib.sha256(bytes(data)).hexdigest() == digest


def test_a_stack_is_hashed_again_when_any_of_its_shards_changes(mixture, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(mixture)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    before, last = digests(tmp_path), "model.layers.0.mlp.experts.5.up_proj.weight"
    for shard in tmp_path.glob("*.safetensors"):
        if last in (weights := dict(read_safetensors(shard))):
            write_safetensors(shard, weights | {last: -weights[last]})
            os.utime(shard, ns=(1, 1))
    changed = {name for name, digest in digests(tmp_path).items() if digest != before[name]}
    assert changed == {"blk.0.ffn_up_exps.weight"}


@pytest.fixture(scope="module", params=["qwen2", "qwen2_moe", "gemma3"])
def gguf_path(request, tmp_path_factory):
    folder = family_folder(tmp_path_factory.mktemp("damaged"), request.param)
    return family_gguf(folder, folder / "m.gguf")


@given(st.integers(0, 800) | st.integers(4000, 7000), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_raises_only_model_errors(gguf_path, offset, replacement):
    data, path = gguf_path.read_bytes(), gguf_path.with_name("damaged.gguf")
    path.unlink(missing_ok=True)
    path.write_bytes(data[:offset] + replacement + data[offset + len(replacement) :])
    with contextlib.suppress(ModelError):
        Model(path).graph.validate()


def test_a_missing_expert_is_named(tmp_path):
    path = family_folder(tmp_path, "mixtral") / "model.safetensors"
    write_safetensors(path, {n: w for n, w in read_safetensors(path) if "experts.2.w3" not in n})
    with pytest.raises(ModelError, match=r"lacks expert 2 of blk\.0\.ffn_up_exps"):
        Model(tmp_path)


def test_absurd_counts_of_fused_experts_are_refused(tmp_path):
    path = family_folder(tmp_path, "qwen3_moe") / "model.safetensors"
    empty = np.zeros((4096, 0, 0), np.float32)
    write_safetensors(path, {f"layers.{n}.mlp.experts.gate_up_proj": empty for n in range(100)})
    with pytest.raises(ModelError, match="claims 409,600 experts"):
        Model(tmp_path)


def test_a_gemma_file_without_its_rope_base_is_refused(tmp_path):
    path = family_gguf(family_folder(tmp_path, "gemma3"), tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes().replace(b"rope.freq_base", b"rope.elsewhere"))
    with pytest.raises(ModelError, match=r"does not set gemma3\.rope\.freq_base"):
        Model(path)


@given(st.lists(st.binary(max_size=5)), st.integers(0, 30), st.integers(0, 30))
def test_a_scattered_weight_reads_as_if_joined(parts, offset, size):
    piece = piece_of(Scattered(list(map(memoryview, parts))), offset, size)
    assert piece.tobytes() == b"".join(parts)[offset : offset + size]


@pytest.fixture
def split(mixture, tmp_path):
    """The whole file, then its three parts."""
    whole, folder = family_gguf(mixture, tmp_path / "whole.gguf"), tmp_path / "mes modèles"
    folder.mkdir()
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 10, whole, folder / "un modèle")
    return whole, *sorted(folder.iterdir())


def test_a_split_gguf_opens_from_any_part_or_link(split, tmp_path):
    whole, *parts = split
    (tmp_path / "link.gguf").symlink_to(parts[0])
    assert [Model(part).name for part in parts] == ["un modèle"] * 3
    for part in (*parts, tmp_path / "link.gguf"):
        assert digests(part) == digests(whole)
        assert Model(part).tokenizer.decode([262]) == " the"


def test_a_split_gguf_with_a_wrong_part_is_refused(split):
    _, first, second, third = split
    second.write_bytes(third.read_bytes())
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is not part 2 of 3"):
        Model(first)
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is a Git LFS pointer"):
        Model(first)
    second.unlink()
    with pytest.raises(ModelError, match=r"lacks the shard un modèle-00002-of-00003\.gguf"):
        Model(first)
    with pytest.raises(ModelError, match=r"must end like -00001-of-00003\.gguf"):
        Model(first.rename(first.with_name("renamed.gguf")))


def test_tq4_shrinks_the_kv_cache(tmp_path):
    def token_bytes(kv_cache):
        buffers = Model(tmp_path, kv_cache=kv_cache).graph.buffers.values()
        return sum(buffer.row_bytes for buffer in buffers if buffer.kind == "state")

    family_folder(tmp_path, "qwen3", head_dim=64)
    assert token_bytes("f16") >= 3.5 * token_bytes("tq4") > 3.5 * token_bytes("tq3")
    with pytest.raises(ModelError, match="one of f16, tq4, tq3, not 'q8_0'"):
        token_bytes("q8_0")
