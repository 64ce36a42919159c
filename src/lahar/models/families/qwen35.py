"""Qwen3.5, 3.6 and 3.8, dense or with experts: Gated DeltaNet, and some gated attention."""

from dataclasses import dataclass, replace

import numpy as np

from lahar.models.attention import Attention
from lahar.models.checkpoint import Stack, Tensors
from lahar.models.config import Config, json_experts
from lahar.models.families import qwen2_moe
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.layouts import each_named, join_rows, split_rows
from lahar.models.settings import Settings
from lahar.protocol.graph import Buffer
from lahar.protocol.graph.recurrent_signatures import DeltaHeads


@dataclass(frozen=True)
class _Delta:
    heads: DeltaHeads
    taps: int
    pairing: str

    @property
    def qkv_width(self) -> int:
        return 2 * self.heads.keys_width + self.heads.values_width


def block(layer: Layer, x: Buffer) -> Buffer:
    mix = _gated_attention if layer.has("attn_q.weight") else _delta_net
    x = layer.node("attn_add", "add", x, mix(layer, layer.norm("attn_norm", x)))
    h = layer.norm("post_attention_norm", x)
    if layer.config.experts:
        return qwen2_moe.with_experts(layer, x, h)
    return layer.node("ffn_add", "add", x, layer.feed_forward(h))


def _gated_attention(layer: Layer, x: Buffer) -> Buffer:
    heads = Attention(layer)
    q = heads.queries_after_writing(x, biases=False, head_norms=True)
    gate = layer.project("attn_gate", x, "attn_gate", q.width)
    gated = layer.node("attn_gated", "sigmoid_mul", gate, heads.attend(q))
    return layer.project("o", gated, "attn_output", x.width)


def _delta_net(layer: Layer, x: Buffer) -> Buffer:
    own, graph = layer.own(_Delta), layer.model.graph
    key_heads, key_dim, count, value_dim = own.heads
    qkv = layer.project("qkv", x, "attn_qkv", own.qkv_width)
    gate = layer.project("delta_gate", x, "attn_gate", count * value_dim)
    gates = layer.project("beta_alpha", x, "ssm_beta_alpha", 2 * count)
    recent = graph.recurrent_state(f"{layer.prefix}recent", (own.taps - 1) * qkv.width)
    taps = layer.vector("ssm_conv1d.weight", qkv.width, own.taps)
    qkv = layer.node("conv", "causal_conv", qkv, recent, taps)
    memory = graph.recurrent_state(f"{layer.prefix}memory", key_dim * gate.width)
    if layer.has("ssm_a_log.weight"):
        rates = layer.vector("ssm_a_log.weight", count, change=lambda logs: -np.exp(logs))
    else:
        rates = layer.vector("ssm_a", count)
    operands = qkv, gates, memory, rates, layer.vector("ssm_dt.bias", count)
    y = layer.node(
        "delta", "gated_delta", *operands, key_heads=key_heads, key_dim=key_dim, pairing=own.pairing
    )
    y = layer.norm_by("delta_norm", y, layer.vector("ssm_norm.weight", value_dim))
    return layer.project("o", layer.node("delta_gated", "swiglu", gate, y), "ssm_out", x.width)


def arrange(tensors: Tensors, config: Config) -> None:
    """Only newer converters join two pairs of matrices. attn_q has a gate after each head."""
    own = config.own
    assert isinstance(own, _Delta)
    count = own.heads.value_heads
    split_rows(
        tensors,
        "attn_qkv_gate",
        config.hidden,
        attn_qkv=own.qkv_width,
        attn_gate=own.heads.values_width,
    )
    join_rows(tensors, "ssm_beta_alpha", (count, config.hidden), "ssm_beta", "ssm_alpha")
    size, shape = config.head_dim, (config.heads * config.head_dim, config.hidden)
    for prefix, both in each_named(tensors, "attn_q.weight", 2 * shape[0], shape[1]):
        for half, name in enumerate(("attn_q", "attn_gate")):
            heads = tuple(both.rows((2 * head + half) * size, size) for head in range(config.heads))
            tensors[f"{prefix}{name}.weight"] = Stack(both.name, heads, shape)


def from_json(config: Config, settings: Settings) -> Config:
    settings.expect("attn_output_gate", True)
    settings.expect("output_gate_type", "swish", "silu")
    keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    heads = DeltaHeads(*(settings.count(f"linear_{key}") for key in keys))
    return replace(
        config,
        gain_offset=1,
        experts=json_experts(settings, renormalise=True) if "num_experts" in settings else None,
        own=_Delta(heads, settings.count("linear_conv_kernel_dim"), "grouped"),
    )


def from_gguf(config: Config, metadata: Settings) -> Config:
    """The converter reorders the value heads, and adds the gains' offset."""
    arch = metadata.get("general.architecture", str)
    keys = ("group_count", "state_size", "time_step_rank", "inner_size", "conv_kernel")
    key_heads, key_dim, count, width, taps = (metadata.count(f"{arch}.ssm.{key}") for key in keys)
    return replace(
        config, own=_Delta(DeltaHeads(key_heads, key_dim, count, width // count), taps, "tiled")
    )


FAMILY = Family(
    block,
    defaults={
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32_768,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    from_json=from_json,
    from_gguf=from_gguf,
    tensor_names={
        **qwen2_moe.FAMILY.tensor_names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a_log",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    own_keys=("intermediate_size", "feed_forward_length"),
    has_partial_rope=True,
    arrange=arrange,
    has_mtp=True,
)
