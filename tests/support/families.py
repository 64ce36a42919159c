"""A tiny random model of each family: saved by transformers, and converted for llama.cpp."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
import transformers

from support import conversions
from support.models import (
    add_vocabulary,
    finish_gguf,
    interleave_rope_pairs,
    read_safetensors,
    tiny_checkpoint,
)

WINDOW = 12
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 5e5,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 10.0,
    "hidden_size_per_layer_input": 0,
}
_GLOBAL_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_GEMMA_TOWER = _TOWER | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "position_embedding_size": 8,
}
# As they are published: the multimodal type, and its vision tower.
_NESTED = {
    "mistral3": ("mistral3", _TOWER | {"model_type": "pixtral", "num_attention_heads": 2}),
    "qwen3.5": ("qwen3_5", _QWEN_TOWER),
    "qwen3.5_moe": ("qwen3_5_moe", _QWEN_TOWER),
    **dict.fromkeys(["gemma4", "gemma4_moe", "gemma4_edge"], ("gemma4", _GEMMA_TOWER)),
}

FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 128}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": WINDOW,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "mistral3": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen3.5": ("qwen3_5_text", _QWEN35),
    "qwen3.5_moe": (
        "qwen3_5_moe_text",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | _GLOBAL_KEYS),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | _GLOBAL_KEYS
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gemma4_edge": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [
                f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")
            ],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 272,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "sliding_window": WINDOW,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 131_072,
            # llama.cpp rounds the ends of YaRN's ramp, and no key tells it not to.
            "rope_parameters": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
        },
    ),
    "glm4.7": ("glm4_moe_lite", _LATENT | {"n_routed_experts": 6}),
    "deepseek3": (
        "deepseek_v3",
        _LATENT
        | {
            "first_k_dense_replace": 1,
            "n_routed_experts": 12,
            "n_group": 3,
            "topk_group": 2,
            "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
}
"""Each has the settings that a GGUF file can record."""

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}


def _text_config(family, **overrides):
    model_type, options = FAMILIES[family]
    return transformers.AutoConfig.for_model(model_type, **(_SIZES | options | overrides))


def text_folder(folder, family, **overrides):
    config = _text_config(family, **overrides)
    return save_random(transformers.AutoModelForCausalLM.from_config(config), folder)


def family_folder(folder, family, **overrides):
    if family not in _NESTED:
        return text_folder(folder, family, **overrides)
    config = _text_config(family, **overrides)
    outer, tower = _NESTED[family]
    parts = {"text_config": config, "vision_config": dict(tower)}
    config = transformers.AutoConfig.for_model(
        outer, tie_word_embeddings=config.tie_word_embeddings, **parts
    )
    return save_random(transformers.AutoModelForImageTextToText.from_config(config), folder)


def save_random(model, folder):
    """The weights are exact in f16, and give logits with a spread of about 2."""
    rng = np.random.default_rng(0)
    kind = model.config.model_type
    learnt = [each for each in model.named_buffers() if re.search("scalar|correction", each[0])]
    for name, weight in [*model.named_parameters(), *learnt]:
        if name.endswith("A_log"):
            values = rng.uniform(-5, 1, weight.shape)
        elif weight.ndim == 1:
            has_offset = kind.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
            is_gain = name.endswith(("weight", "scale", "scalar")) and not has_offset
            values = rng.uniform(-0.4, 0.4, weight.shape) + is_gain
            # Gemma 4 does not scale its scores.
            values /= len(weight) ** 0.5 if kind == "gemma4" and "k_norm" in name else 1
            values *= len(weight) ** 0.5 if name.endswith("router.scale") else 1
        else:
            spread = 2 if "embed_tokens" in name or "lm_head" in name else 1
            values = rng.normal(0, spread / weight.shape[-1] ** 0.5, weight.shape)
        weight.data = torch.tensor(values).half().float()
    transformers.logging.disable_progress_bar()
    model.save_pretrained(tiny_checkpoint(folder))
    return folder


def family_gguf(folder, path):
    """Converts as llama.cpp's converter does, with the gguf package's table of names."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    if config.model_type in conversions.CONVERTERS:
        return conversions.convert(folder, path, config, _stacked(folder))
    arch = _ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    out = gguf.GGUFWriter(path, arch)
    out.add_context_length(config.max_position_embeddings)
    out.add_block_count(config.num_hidden_layers)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(head_dim)
    out.add_value_length(head_dim)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    if getattr(config, "sliding_window", None):
        out.add_sliding_window(config.sliding_window)
    if hasattr(config, "num_experts_per_tok"):
        out.add_expert_count(config.num_experts)
        out.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        out.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        out.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    _add_rope(out, config, head_dim)
    add_vocabulary(out, folder, "gpt-2", add_bos=True)

    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[arch], config.num_hidden_layers)
    for name, weight in _stacked(folder).items():
        if arch == "llama" and re.search("[qk]_proj", name):
            weight = interleave_rope_pairs(weight, head_dim)
        if arch == "gemma3" and name.endswith("norm.weight"):
            weight = weight + 1
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        is_f32 = weight.ndim == 1 or "gate_inp" in stored
        out.add_tensor(stored, weight if is_f32 else weight.astype(np.float16))
    return finish_gguf(out)


def _add_rope(out, config, head_dim):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        out.add_tensor("rope_freqs.weight", (plain / scaled.numpy()).astype(np.float32))
    elif rope["rope_type"] != "default":
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _stacked(folder):
    weights, experts = {}, defaultdict(list)
    stored = read_safetensors(folder / "model.safetensors")
    for name, weight in sorted(stored, key=lambda each: (len(each[0]), each[0])):
        if re.search("vis(ual|ion)|multi_modal", name):
            continue
        name = name.replace("model.language_model.", "model.").removeprefix("language_model.")
        if (stack := re.sub(r"experts\.\d+\.", "experts.", name)) == name:
            weights[name] = weight
        else:
            experts[re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", stack)].append(weight)
    return weights | {name: np.stack(parts) for name, parts in experts.items()}


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder
