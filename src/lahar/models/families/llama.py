"""Llama 2 and 3: pre-norm blocks of grouped-query attention and a SwiGLU feed-forward."""

from lahar.models.attention import attention
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.protocol.graph import Buffer


def block(layer: Layer, x: Buffer) -> Buffer:
    x = layer.node("attn_add", "add", x, attention(layer, layer.norm("attn_norm", x)))
    return layer.node("ffn_add", "add", x, layer.feed_forward(layer.norm("ffn_norm", x)))


FAMILY = Family(block)
