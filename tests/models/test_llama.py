"""The graph is evaluated here op by op, so these tests hold whatever the workers do."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from lahar.models import Model
from lahar.protocol.graph import BufferKind, TensorType
from support.models import folder_to_gguf, tiny_checkpoint, tiny_gguf

TOKENS = np.random.default_rng(0).integers(0, 272, 48)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rope(x, frequencies, style):
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    pair_axis, pairs = (
        (-1, (len(frequencies), 2)) if style == "pairs" else (-2, (2, len(frequencies)))
    )
    real, imaginary = np.moveaxis(x.reshape(len(x), -1, *pairs), pair_axis, 0)
    turned = (real + 1j * imaginary) * turns
    return np.stack([turned.real, turned.imag], pair_axis).reshape(x.shape)


def attention(*operands, head_dim):
    heads = [
        torch.tensor(x).double().unflatten(1, (-1, head_dim)).transpose(0, 1) for x in operands
    ]
    out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1).numpy()


OPS = {
    "embed": lambda ids, table: table[ids],
    "rms_norm_mul": lambda x, gain, eps: gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps),
    "dmmv": lambda x, matrix: x @ matrix.T,
    "rope": rope,
    "kv_cache_write": lambda x, _: x,
    "flash_attn": attention,
    "add": np.add,
    "swiglu": lambda gate, up: up * gate / (1 + np.exp(-gate)),
    "select_rows": lambda x: x,
    "sample": lambda logits: logits.argmax(-1),
}


def logits_of(model):
    graph = model.graph
    graph.validate()
    values = {"tokens": TOKENS}
    for name, buffer in graph.buffers.items():
        if buffer.kind is BufferKind.WEIGHT:
            data = np.frombuffer(
                graph.inline_weights.get(name) or model.weights[buffer.sha256], "B"
            )
            type = gguf.GGMLQuantizationType[buffer.type.name]
            values[name] = gguf.dequantize(data, type).reshape(buffer.shape)
    for node in graph.nodes:
        values[node.outputs[0]] = OPS[node.op](*map(values.get, node.inputs), **node.params)
    return values["logits"]


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reference_logits(folder):
    return load_reference(folder)(torch.tensor(TOKENS[None])).logits[0].detach().numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "F16"},
        {"dtype": "BF16"},
        {"tie_word_embeddings": True},
        {"head_dim": 32},
        {"num_key_value_heads": None, "rope_theta": None, "rms_norm_eps": None},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {
            "rope_scaling": {"type": "linear", "factor": 4.0},
            "rope_parameters": {"rope_type": "default"},
        },
        {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    ],
    ids=str,
)
def test_a_folder_gives_the_logits_of_transformers(tmp_path, options):
    folder = tiny_checkpoint(tmp_path, **options)
    expected = reference_logits(folder)
    assert 1.5 < expected.std() < 2.5
    np.testing.assert_allclose(logits_of(Model(folder)), expected, atol=2e-4)


def test_shards_as_transformers_writes_them(tmp_path):
    whole = tiny_checkpoint(tmp_path / "whole", rope_scaling=LLAMA3)
    load_reference(whole).save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    np.testing.assert_array_equal(logits_of(Model(tmp_path / "shards")), logits_of(Model(whole)))


@pytest.mark.parametrize(
    ("options", "metadata"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True, "head_dim": 32}, {}),
        (
            {"rope_scaling": {"type": "linear", "factor": 4.0}},
            {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0},
        ),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"llama.rope.scale_linear": 4.0}),
        ({}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
    ],
    ids=str,
)
def test_a_gguf_gives_the_logits_of_transformers(tmp_path, options, metadata):
    folder = tiny_checkpoint(tmp_path, dtype="F16", **options)
    model = Model(folder_to_gguf(folder, tmp_path / "m.gguf", metadata=metadata))
    np.testing.assert_allclose(logits_of(model), reference_logits(folder), atol=2e-4)


def test_a_gguf_carries_llama3_scaling_as_divisors(tmp_path):
    plain = load_reference(tiny_checkpoint(tmp_path / "plain")).model.rotary_emb.inv_freq
    folder = tiny_checkpoint(tmp_path / "scaled", dtype="F16", rope_scaling=LLAMA3)
    divisors = (plain / load_reference(folder).model.rotary_emb.inv_freq).numpy()
    path = folder_to_gguf(folder, tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors})
    np.testing.assert_allclose(logits_of(Model(path)), reference_logits(folder), atol=2e-4)


def test_the_nodes_come_in_the_order_that_workers_fuse(tmp_path):
    graph = Model(tiny_gguf(tmp_path / "m.gguf")).graph
    block = [
        *["rms_norm_mul", "dmmv", "dmmv", "dmmv", "rope", "rope"],
        *["kv_cache_write", "kv_cache_write", "flash_attn", "dmmv", "add"],
        *["rms_norm_mul", "dmmv", "dmmv", "swiglu", "dmmv", "add"],
    ]
    assert [(node.op, node.layer_index) for node in graph.nodes] == [
        ("embed", None),
        *((op, layer) for layer in range(4) for op in block),
        *((op, None) for op in ["select_rows", "rms_norm_mul", "dmmv", "sample"]),
    ]
    outputs = [name for name, buffer in graph.buffers.items() if buffer.kind is BufferKind.OUTPUT]
    assert outputs == ["logits", "next_token"]
    assert graph.buffers["output.weight"].type is TensorType.Q6_K
    assert graph.assumed_decode_seq_len == 2048


def test_a_tied_head_is_the_embedding_buffer(tmp_path):
    graph = Model(tiny_checkpoint(tmp_path, tie_word_embeddings=True)).graph
    assert graph.nodes[graph.node_id("logits")].inputs[1] == graph.nodes[0].inputs[1]
