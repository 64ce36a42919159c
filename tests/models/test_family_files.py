"""The other ways in which published files lay out a family's tensors."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lahar
from support import reference
from support.families import YARN, edit_config, family_folder, family_gguf
from support.models import finish_gguf, read_safetensors, write_safetensors
from support.reference import LOGIT_TOLERANCE


@pytest.fixture(scope="module")
def client():
    with lahar.local_cluster(2, device="cpu") as address, lahar.connect(address) as client:
        yield client


def check(client, source, folder):
    tokens, model = reference.clear_prompt(folder, 40), lahar.Model(source)
    with client.load(model.graph, weights=model.weights, context=64) as program:
        (found,) = program.step({"tokens": tokens})["logits"]
    np.testing.assert_allclose(found, reference.logits(folder, tokens)[-1], atol=LOGIT_TOLERANCE)


def rewritten(path, change):
    """`change` edits the metadata and the tensors."""
    reader = gguf.GGUFReader(path)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    out = gguf.GGUFWriter(path.with_stem("other"), values.pop("general.architecture"))
    change(values, tensors)
    for key, value in values.items():
        types = fields[key].types if key in fields else [gguf.GGUFValueType.UINT32]
        out.add_key_value(key, value, *types)
    for name, tensor in tensors.items():
        out.add_tensor(name, tensor)
    return finish_gguf(out)


def joined(values, tensors):
    for prefix in [name.removesuffix("ssm_a") for name in tensors if name.endswith(".ssm_a")]:
        for whole, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            rows = [tensors.pop(f"{prefix}{part}.weight") for part in parts]
            tensors[f"{prefix}{whole}.weight"] = np.concatenate(rows)


def with_gates_of_two_types(values, tensors):
    tensors["blk.0.ssm_alpha.weight"] = tensors["blk.0.ssm_alpha.weight"].astype(np.float16)


def with_an_mtp_block(values, tensors):
    last, hidden = values["qwen35.block_count"], values["qwen35.embedding_length"]
    values |= {"qwen35.block_count": last + 1, "qwen35.nextn_predict_layers": 1}
    for name in [name for name in tensors if name.startswith("blk.3.")]:
        tensors[name.replace("3", str(last), 1)] = tensors[name]
    tensors[f"blk.{last}.nextn.eh_proj.weight"] = np.ones((hidden, 2 * hidden), np.float32)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        tensors[f"blk.{last}.nextn.{norm}.weight"] = np.ones(hidden, np.float32)


@pytest.mark.parametrize("change", [joined, with_gates_of_two_types, with_an_mtp_block])
def test_qwen35_ggufs(client, tmp_path, change):
    folder = family_folder(tmp_path, "qwen3.5")
    check(client, rewritten(family_gguf(folder, folder / "m.gguf"), change), folder)


def test_a_qwen35_folder_with_an_mtp_block(client, tmp_path):
    plain, drafting = (family_folder(tmp_path / name, "qwen3.5") for name in "ab")
    weights = {name: w.copy() for name, w in read_safetensors(plain / "model.safetensors")}
    write_safetensors(
        drafting / "model.safetensors", weights | {"mtp.fc.weight": np.ones((4, 8), "f4")}
    )
    check(client, drafting, plain)


def test_gpt_oss_as_it_is_published(client, tmp_path):
    """Its experts are MXFP4, and the ends of its YaRN ramp are not rounded."""
    rope = YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    floats, packed = (family_folder(tmp_path / n, "gpt_oss", rope_parameters=rope) for n in "ab")
    weights = {name: w.copy() for name, w in read_safetensors(floats / "model.safetensors")}
    stored, rng = dict(weights), np.random.default_rng(0)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = stored.pop(name).shape
        blocks = rng.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
        scales = rng.integers(121, 123, blocks.shape[:-1], np.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales)))
        weights[name] = values.float().numpy()
    write_safetensors(floats / "model.safetensors", weights)
    save_file(stored, packed / "model.safetensors")
    check(client, edit_config(packed, quantization_config={"quant_method": "mxfp4"}), floats)
