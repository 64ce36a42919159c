"""Each family through two workers, against transformers and llama.cpp."""

from functools import cache
from itertools import product

import numpy as np
import pytest

import lahar
from support import llama_cpp, reference
from support.families import FAMILIES, WINDOW, family_folder, family_gguf
from support.models import folder_to_gguf, read_safetensors, tiny_checkpoint, write_safetensors
from support.reference import LOGIT_TOLERANCE

LENGTH, PREFILLED = 67, 63
TEXT = "A lahar runs down the valley in the rain, 12 km an hour."
FORMS = list(product(FAMILIES, ["safetensors", "gguf"]))
# Lavapipe takes seconds to compile each model's kernels.
QUICK_FORMS = [("gemma3", "safetensors"), ("qwen3_moe", "gguf")]


@pytest.fixture(scope="module")
def on_vulkan():
    with lahar.local_cluster(2) as address, lahar.connect(address) as client:
        yield client


@pytest.fixture(scope="module")
def on_numpy():
    with lahar.local_cluster(2, device="cpu") as address, lahar.connect(address) as client:
        yield client


@pytest.fixture(scope="module")
def files_of(tmp_path_factory):
    @cache
    def files(family):
        folder = family_folder(tmp_path_factory.mktemp(family), family)
        return {"safetensors": folder, "gguf": family_gguf(folder, folder / "m.gguf")}

    return files


def logits_of(client, model, tokens, prefilled):
    """Of the last token that is prefilled, and of those decoded after it."""
    parts = [tokens[:prefilled], *([token] for token in tokens[prefilled:])]
    with client.load(model.graph, weights=model.weights, context=128) as program:
        assert len(program.stages) == 2
        return np.concatenate([program.step({"tokens": part})["logits"] for part in parts])


def check_against_transformers(client, files, form):
    tokens = reference.clear_prompt(files["safetensors"], LENGTH)
    expected = reference.logits(files["safetensors"], tokens)[PREFILLED - 1 :]
    assert expected.std() > 1.5
    found = logits_of(client, lahar.Model(files[form]), tokens, PREFILLED)
    np.testing.assert_allclose(found, expected, atol=LOGIT_TOLERANCE)


@pytest.mark.parametrize(("family", "form"), FORMS)
def test_numpy_gives_the_logits_of_transformers(on_numpy, files_of, family, form):
    check_against_transformers(on_numpy, files_of(family), form)


@pytest.mark.parametrize(
    ("family", "form"),
    [pytest.param(*form, marks=[] if form in QUICK_FORMS else pytest.mark.slow) for form in FORMS],
)
def test_vulkan_gives_the_logits_of_transformers(on_vulkan, files_of, family, form):
    check_against_transformers(on_vulkan, files_of(family), form)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_reads_the_same_gguf_alike(on_numpy, files_of, family):
    """llama.cpp has no window for Mistral, so that text is short."""
    files, is_short = files_of(family), family == "mistral"
    tokens, theirs = llama_cpp.last_logits(files["gguf"], TEXT[: WINDOW - 1] if is_short else TEXT)
    assert is_short or len(tokens) > 3 * WINDOW
    (ours,) = logits_of(on_numpy, lahar.Model(files["gguf"]), tokens, len(tokens))
    for logits in (ours, reference.logits(files["safetensors"], tokens)[-1]):
        np.testing.assert_allclose(logits, theirs, atol=LOGIT_TOLERANCE)


@pytest.mark.slow
def test_a_gguf_with_the_layers_of_gemma_27b_scales_attention_as_it_does(on_numpy, tmp_path):
    folder = family_folder(tmp_path, "gemma3", num_hidden_layers=62, query_pre_attn_scalar=16)
    path = family_gguf(folder, folder / "m.gguf")
    tokens, theirs = llama_cpp.last_logits(path, TEXT)
    (ours,) = logits_of(on_numpy, lahar.Model(path), tokens, len(tokens))
    for logits in (ours, reference.logits(folder, tokens)[-1]):
        np.testing.assert_allclose(logits, theirs, atol=LOGIT_TOLERANCE)


def test_a_mixture_runs_as_llama_quantize_rewrites_it(on_numpy, files_of, tmp_path):
    """It stores the shared expert's router as a vector."""
    source, tokens = files_of("qwen2_moe")["gguf"], [5]
    llama_cpp.run("llama-quantize", source, tmp_path / "q.gguf", "Q8_0", 1)
    exact, rounded = (
        logits_of(on_numpy, lahar.Model(path), tokens, 1) for path in (source, tmp_path / "q.gguf")
    )
    assert 0 < (rounded - exact).std() < 0.03 * exact.std()


def test_a_layer_with_a_large_key_bias_is_left_uncompressed(on_numpy, tmp_path):
    def error_with(bias):
        folder = family_folder(tmp_path / str(bias), "qwen2", head_dim=64, rope_parameters=plain)
        weights = {name: w.copy() for name, w in read_safetensors(folder / "model.safetensors")}
        # As in Qwen2.5, it is in the pairs that turn the slowest.
        weights["model.layers.0.self_attn.k_proj.bias"][[30, 31, 62, 63]] += bias
        write_safetensors(folder / "model.safetensors", weights)
        model = lahar.Model(folder, kv_cache="tq4")
        found = logits_of(on_numpy, model, tokens, PREFILLED)
        types = [model.graph.buffers[f"blk.{layer}.keys"].type for layer in range(2)]
        return types, (found - reference.logits(folder, tokens)[PREFILLED - 1 :]).std()

    plain, tokens = {"rope_type": "default", "rope_theta": 1e6}, reference.random_prompt(LENGTH)
    (usual_types, usual_error), (types, error) = error_with(0), error_with(100)
    assert (usual_types, types) == (["i32", "i32"], ["f16", "i32"])
    assert error < usual_error


def test_a_gguf_with_a_yarn_attention_factor_runs_as_in_llama_cpp(on_numpy, tmp_path):
    scaling = {
        "type": "yarn",
        "factor": 4.0,
        "original_context_length": 128,
        "yarn_attn_factor": 0.5,
    }
    metadata = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    path = folder_to_gguf(tiny_checkpoint(tmp_path), tmp_path / "m.gguf", metadata=metadata)
    tokens, expected = llama_cpp.last_logits(path, TEXT)
    (found,) = logits_of(on_numpy, lahar.Model(path), tokens, len(tokens))
    np.testing.assert_allclose(found, expected, atol=LOGIT_TOLERANCE)


def test_a_compressed_cache_keeps_the_window_and_the_scale(on_numpy, tmp_path):
    def error(folder):
        model = lahar.Model(folder, kv_cache="tq4")
        return (logits_of(on_numpy, model, tokens, PREFILLED) - expected).std()

    def gemma(name, scalar=200, window=WINDOW):
        settings = {"query_pre_attn_scalar": scalar, "sliding_window": window}
        return family_folder(tmp_path / name, "gemma3", **settings)

    right, tokens = gemma("right"), reference.random_prompt(LENGTH)
    expected = reference.logits(right, tokens)[PREFILLED - 1 :]
    wrong = [gemma("unscaled", scalar=32), gemma("unbounded", window=500)]
    assert 0 < 2 * error(right) < min(map(error, wrong))
