"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values."""

from dataclasses import replace

from lahar.models.attention import attention
from lahar.models.config import Config, json_window
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.settings import Settings
from lahar.protocol.graph import Buffer

DEFAULTS = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}


def block(layer: Layer, x: Buffer) -> Buffer:
    attended = attention(layer, layer.norm("attn_norm", x), biases=True)
    x = layer.node("attn_add", "add", x, attended)
    return layer.node("ffn_add", "add", x, layer.feed_forward(layer.norm("ffn_norm", x)))


def from_json(config: Config, settings: Settings) -> Config:
    first = settings.get("max_window_layers", int, 28)
    return replace(config, window=json_window(settings, lambda layer: layer >= first))


FAMILY = Family(block, DEFAULTS, from_json)
