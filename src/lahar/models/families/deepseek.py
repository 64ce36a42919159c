"""GLM-4.7-Flash and DeepSeek-V3: latent attention, and experts behind a sigmoid router.

The cache has one row for each token: a latent vector, and then a rotated part that all heads share.
Each head's queries are taken into the latent space before attention, and its sums out of it after.
"""

from dataclasses import dataclass, replace

import numpy as np

from lahar.models.attention import Attention
from lahar.models.checkpoint import Stack, Tensors
from lahar.models.config import Config, Experts
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.layouts import each_named, rearranged
from lahar.models.rope import rope_settings, yarn_magnitude
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer

_SIGMOID = 2
_LAYERS_OF_GLM = 47


@dataclass(frozen=True)
class _Own:
    rank: int
    key_dim: int
    """With the rotated part."""
    value_dim: int
    route_scale: float
    groups: int
    active_groups: int


def block(layer: Layer, x: Buffer) -> Buffer:
    x = layer.node("attn_add", "add", x, _attention(layer, layer.norm("attn_norm", x)))
    h = layer.norm("ffn_norm", x)
    if layer.has("ffn_gate.weight"):
        return layer.node("ffn_add", "add", x, layer.feed_forward(h))
    routes = _route(layer, h)
    if layer.has("ffn_gate_shexp.weight"):
        x = layer.node("shared_add", "add", x, layer.shared_expert(h))
    return layer.node("ffn_add", "add", x, layer.experts(h, routes))


def _attention(layer: Layer, x: Buffer) -> Buffer:
    if layer.model.kv_bits:
        raise ModelError("latent attention has a compressed cache of its own; use the KV cache f16")
    own, config = layer.own(_Own), layer.config
    turned = 2 * len(config.rope.frequencies)
    row, plain = own.rank + turned, own.key_dim - turned
    heads, source, matrix = Attention(layer, row), x, "attn_q"
    if layer.has("attn_q_a.weight"):
        narrow = layer.project("q_a", x, "attn_q_a", layer.rows_of("attn_q_a"))
        source, matrix = layer.norm("attn_q_a_norm", narrow), "attn_q_b"
    q = layer.project("q", source, matrix, config.heads * own.key_dim)
    q = heads.rotate("q_rope", q, plain, own.key_dim)
    q = layer.node(
        "q_latent", "head_matmul", q, layer.matrix("attn_k_b", config.heads, own.rank, plain)
    )
    k = layer.norm(
        "attn_kv_a_norm", layer.project("k", x, "attn_kv_a_mqa", row), own.rank, head_dim=row
    )
    cache = layer.model.graph.state(f"{layer.prefix}keys", row)
    layer.node("k_write", "kv_cache_write", heads.rotate("k_rope", k, own.rank), cache)
    scale = config.attention_scale or 0
    sums = layer.node(
        "attn", "flash_attn", q, cache, cache, head_dim=row, value_dim=own.rank, scale=scale
    )
    values = layer.node(
        "v", "head_matmul", sums, layer.matrix("attn_v_b", config.heads, own.value_dim, own.rank)
    )
    return layer.project("o", values, "attn_output", x.width)


def _route(layer: Layer, x: Buffer) -> Buffer:
    own, experts = layer.own(_Own), layer.mixture
    return layer.node(
        "routes",
        "sigmoid_topk",
        layer.project("router", x, "ffn_gate_inp", experts.count),
        layer.vector("exp_probs_b.bias", experts.count),
        layer.model.constant("route_scales", lambda: np.full(experts.count, own.route_scale)),
        count=experts.active,
        renormalise=int(experts.renormalise),
        groups=own.groups,
        active_groups=own.active_groups,
    )


def arrange(tensors: Tensors, config: Config) -> None:
    """In safetensors, one matrix has each head's keys and then its values."""
    own, heads = config.own, config.heads
    assert isinstance(own, _Own)
    plain = own.key_dim - 2 * len(config.rope.frequencies)
    each = plain + own.value_dim
    for prefix, both in each_named(tensors, "attn_kv_b.weight", heads * each, own.rank):
        if f"{prefix}attn_k_b.weight" not in tensors:
            by_head = replace(both, shape=(heads, each, own.rank))
            tensors[f"{prefix}attn_k_b.weight"] = rearranged(
                both.name, by_head, 3, lambda head: head[:plain].T
            )
            values = tuple(both.rows(head * each + plain, own.value_dim) for head in range(heads))
            tensors[f"{prefix}attn_v_b.weight"] = Stack(both.name, values)


def from_json(config: Config, settings: Settings) -> Config:
    settings.expect("scoring_func", "sigmoid")
    settings.expect("topk_method", "noaux_tc")
    key_dim, rope = settings.count("qk_nope_head_dim") + config.head_dim, rope_settings(settings)
    sharpening = 1.0
    if rope.values.get("mscale_all_dim"):
        sharpening = yarn_magnitude(rope.number("factor"), rope.number("mscale_all_dim")) ** 2
    counts = (settings.count(key) for key in ("n_routed_experts", "num_experts_per_tok"))
    return replace(
        config,
        rope_style="pairs" if settings.get("rope_interleave", bool, True) else "halves",
        attention_scale=key_dim**-0.5 * sharpening,
        experts=Experts(next(counts), next(counts), settings.get("norm_topk_prob", bool, True)),
        own=_Own(
            settings.count("kv_lora_rank"),
            key_dim,
            settings.count("v_head_dim"),
            settings.number("routed_scaling_factor"),
            settings.count("n_group", 1),
            settings.count("topk_group", 1),
        ),
    )


def from_gguf(config: Config, metadata: Settings) -> Config:
    own = metadata.under("deepseek2.")
    # Early files of GLM leave it out, and those of DeepSeek-V2 mean a softmax by that.
    assumed = _SIGMOID if config.layers == _LAYERS_OF_GLM else 1
    own.with_defaults({"expert_gating_func": assumed}).expect("expert_gating_func", _SIGMOID)
    if "attention.key_length_mla" not in own:
        raise ModelError(f"{own.origin} predates latent attention in GGUF; convert the model again")
    key_dim, rope, sharpening = own.count("attention.key_length_mla"), config.rope, 1.0
    if own.values.get(key := "rope.scaling.yarn_log_multiplier"):
        sharpening = yarn_magnitude(own.number("rope.scaling.factor"), 10 * own.number(key)) ** 2
        rope = replace(rope, magnitude=1)
    renormalise = own.get("expert_weights_norm", bool, False)
    return replace(
        config,
        rope=rope,
        rope_style="pairs",
        attention_scale=key_dim**-0.5 * sharpening,
        experts=config.experts and replace(config.experts, renormalise=renormalise),
        own=_Own(
            own.count("attention.kv_lora_rank"),
            key_dim,
            own.count("attention.value_length_mla"),
            own.number("expert_weights_scale", 1),
            max(1, own.get("expert_group_count", int, 1)),
            max(1, own.get("expert_group_used_count", int, 1)),
        ),
    )


FAMILY = Family(
    block,
    defaults={"qk_rope_head_dim": 64, "max_position_embeddings": 4096},
    from_json=from_json,
    from_gguf=from_gguf,
    tensor_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    },
    own_keys=("attention.value_length", "expert_weights_scale", "rope.scaling.yarn_log_multiplier"),
    head_dim_key="qk_rope_head_dim",
    has_partial_rope=True,
    arrange=arrange,
)
