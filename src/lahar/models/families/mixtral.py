"""Mixtral: Mistral, with a mixture of experts for its feed-forward."""

from dataclasses import replace

from lahar.models.attention import attention
from lahar.models.config import Config, json_experts
from lahar.models.families import mistral
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.settings import Settings
from lahar.protocol.graph import Buffer


def block(layer: Layer, x: Buffer) -> Buffer:
    x = layer.node("attn_add", "add", x, attention(layer, layer.norm("attn_norm", x)))
    return layer.node("ffn_add", "add", x, layer.experts(layer.norm("ffn_norm", x)))


def from_json(config: Config, settings: Settings) -> Config:
    experts = json_experts(settings, renormalise=True)
    return replace(mistral.from_json(config, settings), experts=experts)


FAMILY = Family(
    block,
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    from_json=from_json,
    tensor_names={
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.N.w1": "ffn_gate",
        "block_sparse_moe.experts.N.w2": "ffn_down",
        "block_sparse_moe.experts.N.w3": "ffn_up",
    },
)
