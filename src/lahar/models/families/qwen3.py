"""Qwen3: Llama, with a norm on each head of the queries and keys."""

from lahar.models.attention import attention
from lahar.models.families import qwen2
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.protocol.graph import Buffer


def block(layer: Layer, x: Buffer) -> Buffer:
    attended = attention(layer, layer.norm("attn_norm", x), head_norms=True)
    x = layer.node("attn_add", "add", x, attended)
    return layer.node("ffn_add", "add", x, layer.feed_forward(layer.norm("ffn_norm", x)))


FAMILY = Family(block, {**qwen2.DEFAULTS, "head_dim": 128}, qwen2.from_json)
