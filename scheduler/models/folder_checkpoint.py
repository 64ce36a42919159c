"""A Hugging Face folder as a checkpoint: config.json, and safetensors in one file or in shards."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from lahar.protocol.errors import ModelError
from lahar.protocol.values import Array
from lahar.scheduler.models.checkpoint import Checkpoint, Config, Tensor
from lahar.scheduler.models.families import FAMILIES
from lahar.scheduler.models.folder_tokenizer import folder_tokenizer
from lahar.scheduler.models.rope import base_frequencies, llama3_scaled
from lahar.scheduler.models.safetensors_file import read_safetensors
from lahar.scheduler.models.settings import Settings

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def open_folder(folder: Path) -> Checkpoint:
    if not (folder / CONFIG).exists():
        gguf = min(folder.glob("*.gguf"), default=None)
        hint = f"; for GGUF, give the file itself, such as {gguf}" if gguf else ""
        raise ModelError(f"{folder} is not a checkpoint folder: it has no {CONFIG}{hint}")
    settings = Settings.from_json(folder / CONFIG)
    config = read_config(settings)
    tensors = {
        _gguf_name(name): tensor
        for path in _weight_files(folder)
        for name, tensor in read_safetensors(path).items()
        # Older checkpoints store these frequencies, which follow from the config.
        if not name.endswith("rotary_emb.inv_freq")
    }
    tied = settings.get("tie_word_embeddings", bool, False) and not _has_own_head(tensors)
    if tied:
        tensors.pop("output.weight", None)
    return Checkpoint(folder, config, tensors, tied, partial(folder_tokenizer, folder))


def read_config(settings: Settings) -> Config:
    settings.expect("model_type", *FAMILIES)
    settings.expect("hidden_act", "silu", "swish")
    for flag in ("attention_bias", "mlp_bias", "rope_interleaved"):
        settings.expect(flag, False)
    if "quantization_config" in settings:
        raise ModelError(
            f"{settings.origin}: quantization_config is not supported; "
            "use the unquantised checkpoint, or a GGUF file"
        )
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_dim = settings.count("head_dim", hidden // heads)
    context_length = settings.count("max_position_embeddings", 2048)
    return Config(
        family=settings.get("model_type", str),
        layers=settings.count("num_hidden_layers"),
        hidden=hidden,
        ffn=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary_size=settings.count("vocab_size"),
        context_length=context_length,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope_frequencies=_rope(settings, head_dim, context_length),
        rope_style="halves",
    )


def shard_names(index_path: Path) -> list[str]:
    index = Settings.from_json(index_path)
    names = index.get("weight_map", dict).values()
    if not all(isinstance(name, str) and re.fullmatch(r"[^/\\\0]+", name) for name in names):
        raise index.invalid("weight_map", "a map from tensors to files in the same folder")
    return sorted(set(names))


def _rope(settings: Settings, head_dim: int, context_length: int) -> Array:
    # transformers 4 writes rope_theta and rope_scaling; 5 gathers them in rope_parameters.
    gathered = settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {})
    rope = Settings(settings.origin, {**settings.values, **gathered})
    type_key = "rope_type" if "rope_type" in rope else "type"
    rope.expect(type_key, "default", "linear", "llama3")
    rope.expect("partial_rotary_factor", 1)
    frequencies = base_frequencies(rope.number("rope_theta", 10_000), head_dim)
    match rope.get(type_key, str, "default"):
        case "linear":
            return frequencies / rope.number("factor")
        case "llama3":
            return llama3_scaled(
                frequencies,
                factor=rope.number("factor"),
                trained_length=rope.count("original_max_position_embeddings", context_length),
                low_turns=rope.number("low_freq_factor"),
                high_turns=rope.number("high_freq_factor"),
            )
    return frequencies


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / SHARD_INDEX).exists():
        raise ModelError(f"{folder} has no {WEIGHTS} or {SHARD_INDEX}; Lahar needs safetensors")
    shards = [folder / name for name in shard_names(folder / SHARD_INDEX)]
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise ModelError(f"{folder} lacks the shard {missing[0]}; download it again")
    return shards


def _gguf_name(name: str) -> str:
    """The tensor's name in GGUF, or its own if it has none there."""
    parts = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
    if not parts or parts[2] not in _GGUF_NAMES:
        return name
    block = f"blk.{parts[1]}." if parts[1] else ""
    return f"{block}{_GGUF_NAMES[parts[2]]}.{parts[3]}"


def _has_own_head(tensors: dict[str, Tensor]) -> bool:
    """A stored head that differs from the embedding overrides tie_word_embeddings."""
    head, table = tensors.get("output.weight"), tensors.get("token_embd.weight")
    return head is not None and (table is None or not np.array_equal(head.data, table.data))
