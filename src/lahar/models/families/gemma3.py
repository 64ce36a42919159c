"""Gemma 3 text: norms on both sides of each step, GEGLU, and a sliding window in most layers."""

from collections.abc import Callable
from dataclasses import replace

from lahar.models.attention import attention
from lahar.models.config import Config, Window, json_window
from lahar.models.families.family import Family
from lahar.models.gguf_file import NumberArray
from lahar.models.layer import Layer
from lahar.models.rope import Rope, json_rope
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer

_PERIOD = 6
"""The last of so many layers sees the whole context."""
_LOCAL_THETA = 10_000
_LAYERS_OF_27B = 62


def block(layer: Layer, x: Buffer) -> Buffer:
    attended = attention(layer, layer.norm("attn_norm", x), head_norms=True)
    x = layer.node("attn_add", "add", x, layer.norm("post_attention_norm", attended))
    transformed = layer.feed_forward(layer.norm("ffn_norm", x), "geglu")
    return layer.node("ffn_add", "add", x, layer.norm("post_ffw_norm", transformed))


def from_json(config: Config, settings: Settings) -> Config:
    for absent in ("attn_logit_softcapping", "final_logit_softcapping"):
        settings.expect(absent, 0)
    settings.expect("use_bidirectional_attention", False)
    period = settings.count("sliding_window_pattern", _PERIOD)
    window = json_window(settings, lambda layer: (layer + 1) % period > 0)
    theta = settings.number("rope_local_base_freq", _LOCAL_THETA)
    local = settings.section("rope_parameters").section("sliding_attention")
    rope = json_rope(local.with_defaults({**settings.values, "rope_theta": theta}), config.head_dim)
    return replace(
        config,
        window=window and replace(window, rope=rope),
        attention_scale=settings.number("query_pre_attn_scalar") ** -0.5,
        embedding_scale=config.hidden**0.5,
        gain_offset=1,
    )


def from_gguf(config: Config, metadata: Settings) -> Config:
    """The file's gains have their offset already."""
    if "gemma3.rope.freq_base" not in metadata:
        # Ollama stores the base under another key, and leaves the scaling out.
        raise ModelError(
            f"{metadata.origin} does not set gemma3.rope.freq_base; "
            "use a GGUF file from llama.cpp's converter"
        )
    slides = gguf_pattern(metadata, "gemma3.attention.sliding_window_pattern")
    rope = Rope.plain(metadata.number("gemma3.rope.freq_base_swa", _LOCAL_THETA), config.head_dim)
    # The file does not record query_pre_attn_scalar, which is the head's size but in one model.
    scalar = config.hidden / config.heads if config.layers == _LAYERS_OF_27B else config.head_dim
    return replace(
        config,
        window=config.window and Window(config.window.tokens, slides, rope),
        attention_scale=scalar**-0.5,
        embedding_scale=config.hidden**0.5,
    )


def gguf_pattern(metadata: Settings, key: str) -> Callable[[int], bool]:
    """The key holds a period, or a flag for each layer."""
    if isinstance(flags := metadata.values.get(key), NumberArray):
        return {layer for layer, flag in enumerate(flags.decode()) if flag}.__contains__
    period = metadata.count(key, _PERIOD)
    return lambda layer: (layer + 1) % period > 0


FAMILY = Family(
    block,
    defaults={
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    from_json=from_json,
    from_gguf=from_gguf,
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    activations=("gelu_pytorch_tanh",),
)
