"""Qwen3-MoE: Qwen3, with a mixture of experts in most layers or in all."""

from dataclasses import replace

from lahar.models.attention import attention
from lahar.models.config import Config, json_experts, json_window
from lahar.models.families import qwen2
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.settings import Settings
from lahar.protocol.graph import Buffer


def block(layer: Layer, x: Buffer) -> Buffer:
    attended = attention(layer, layer.norm("attn_norm", x), head_norms=True)
    x = layer.node("attn_add", "add", x, attended)
    transform = layer.feed_forward if layer.has("ffn_gate.weight") else layer.experts
    return layer.node("ffn_add", "add", x, transform(layer.norm("ffn_norm", x)))


def from_json(config: Config, settings: Settings) -> Config:
    return replace(
        config,
        window=json_window(settings, lambda _layer: True),
        experts=json_experts(settings, renormalise=settings.get("norm_topk_prob", bool, False)),
    )


FAMILY = Family(block, {**qwen2.DEFAULTS, "num_experts_per_tok": 8}, from_json)
