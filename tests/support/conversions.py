"""GGUF files of the families that llama.cpp's converter rearranges. llama.cpp checks them."""

import re

import gguf
import numpy as np

from support.models import add_vocabulary, finish_gguf


def convert(folder, path, config, weights, mtp_blocks=0):
    blocks = config.num_hidden_layers + mtp_blocks
    keys = {
        "context_length": config.max_position_embeddings,
        "block_count": blocks,
        **({"nextn_predict_layers": mtp_blocks} if mtp_blocks else {}),
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    arch, own, tensors = CONVERTERS[config.model_type](config, weights)
    out = gguf.GGUFWriter(path, arch)
    for key, value in (keys | own).items():
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32
        out.add_key_value(f"{arch}.{key}", value, gguf.GGUFValueType.UINT32 if is_count else kind)
    add_vocabulary(out, folder, "gpt-2", add_bos=True)
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[arch], blocks)
    for name, weight in tensors.items():
        suffixes = (".weight", ".bias", ".scale")
        stored = name if name.startswith("blk.") else names.get_name(name, try_suffixes=suffixes)
        assert stored, name
        out.add_tensor(stored, np.ascontiguousarray(weight, np.float32))
    return finish_gguf(out)


def _heads(size, kv_heads):
    return {"attention.head_count_kv": kv_heads} | dict.fromkeys(
        ["attention.key_length", "attention.value_length"], size
    )


def _experts(count, active, width):
    return {"expert_count": count, "expert_used_count": active, "expert_feed_forward_length": width}


def _yarn(rope):
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def _suffixed(name):
    return name if name.endswith((".weight", ".bias")) else f"{name}.weight"


def _qwen35(config, weights):
    key_heads, count = config.linear_num_key_heads, config.linear_num_value_heads
    keys = _heads(config.head_dim, config.num_key_value_heads) | {
        "rope.freq_base": config.rope_parameters["rope_theta"],
        "rope.dimension_count": config.head_dim // 4,
        "rope.dimension_sections": [*config.rope_parameters["mrope_section"], 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": count,
        "ssm.inner_size": count * config.linear_value_head_dim,
        "full_attention_interval": 4,
    }
    if is_mixture := "moe" in config.model_type:
        keys |= _experts(
            config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        )
        keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    else:
        keys["feed_forward_length"] = config.intermediate_size

    def tiled(rows):
        by_head = rows.reshape(key_heads, count // key_heads, -1)
        return by_head.swapaxes(0, 1).reshape(rows.shape)

    tensors, first_value = {}, 2 * key_heads * config.linear_key_head_dim
    for name, weight in weights.items():
        if re.search("in_proj_qkv|conv1d", name):
            weight = np.concatenate([weight[:first_value], tiled(weight[first_value:])]).squeeze()
        elif re.search("in_proj_[zab]|dt_bias|A_log", name):
            weight = -np.exp(tiled(weight)) if "A_log" in name else tiled(weight)
        elif "out_proj" in name:
            weight = tiled(weight.T).T
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            weight = weight + 1
        name = name.replace("dt_bias", "dt_proj.bias")
        tensors[name if "A_log" in name else _suffixed(name)] = weight
    return "qwen35moe" if is_mixture else "qwen35", keys, tensors


def _gemma4(config, weights):
    layers, slides = config.per_layer_config, [k == "sliding_attention" for k in config.layer_types]
    short, long = layers[0].head_dim, layers[len(slides) - 1].head_dim
    gates = (f"model.layers.{i}.mlp.gate_proj.weight" for i in range(len(slides)))
    keys = _heads(long, [layers[i].num_key_value_heads for i in range(len(slides))]) | {
        "feed_forward_length": [len(weights[name]) for name in gates],
        "attention.key_length_swa": short,
        "attention.value_length_swa": short,
        "rope.dimension_count": long,
        "rope.dimension_count_swa": short,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
    }
    if config.enable_moe_block:
        keys |= _experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size)
    tensors = {"rope_freqs.weight": np.where(np.arange(long // 2) < long // 8, 1, 1e30)}
    for name, weight in weights.items():
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        tensors[name if name.endswith(".scale") else _suffixed(name)] = weight
    return "gemma4", keys, tensors


def _gpt_oss(config, weights):
    keys = _heads(config.head_dim, config.num_key_value_heads) | _yarn(config.rope_parameters)
    keys |= _experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    keys["feed_forward_length"] = config.intermediate_size
    keys["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
    keys["attention.sliding_window"] = config.sliding_window
    tensors = {}
    for name, weight in weights.items():
        name = _suffixed(name.replace("_proj_bias", "_proj.bias"))
        weight = weight.swapaxes(1, 2) if weight.ndim == 3 else weight
        if "gate_up" in name:
            tensors[name.replace("gate_up", "gate")] = weight[:, ::2]
            tensors[name.replace("gate_up", "up")] = weight[:, 1::2]
        else:
            tensors[name] = weight
    return "gpt-oss", keys, tensors


def _deepseek(config, weights):
    rank, turned, plain = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
    keys = _experts(
        config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    )
    keys |= _heads(rank + turned, 1) | {
        "feed_forward_length": config.intermediate_size,
        "leading_dense_block_count": 1,
        "attention.value_length": rank,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": turned,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_shared_count": config.n_shared_experts,
        "expert_gating_func": 2,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
    }
    if strength := config.rope_parameters.get("mscale_all_dim"):
        keys |= _yarn(config.rope_parameters) | {"rope.scaling.yarn_log_multiplier": 0.1 * strength}
    tensors = {}
    for name, weight in weights.items():
        if "kv_b_proj" in name:
            heads = weight.reshape(config.num_attention_heads, -1, rank)
            tensors[name.replace("kv_b", "k_b")] = heads[:, :plain].swapaxes(1, 2)
            tensors[name.replace("kv_b", "v_b")] = heads[:, plain:]
        else:
            tensors[_suffixed(name.replace("correction_bias", "correction.bias"))] = weight
    return "deepseek2", keys, tensors


CONVERTERS = {
    "qwen3_5_text": _qwen35,
    "qwen3_5_moe_text": _qwen35,
    "gemma4_text": _gemma4,
    "gpt_oss": _gpt_oss,
    "glm4_moe_lite": _deepseek,
    "deepseek_v3": _deepseek,
}
