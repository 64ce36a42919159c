"""Gemma 4 text. Its global layers have longer heads, and may make values of their keys' matrix.

The 26B has experts beside each feed-forward. E2B and E4B have an embedding for each layer, and
their last layers read the KV caches of earlier ones.
"""

from dataclasses import dataclass, replace

import numpy as np

from lahar.models.attention import Attention
from lahar.models.builder import Builder
from lahar.models.checkpoint import Tensors
from lahar.models.config import Config, Experts, Window, json_window
from lahar.models.families import gemma3
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.rope import Rope, json_rope, rope_settings
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer

_PERIOD = 6
_LAYER_INPUTS = "layer_inputs"
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


@dataclass(frozen=True)
class _Own:
    layers_with_caches: int
    input_width: int
    """Of each layer's own embedding, or 0."""


def block(layer: Layer, x: Buffer) -> Buffer:
    attended = _attention(layer, layer.norm("attn_norm", x))
    x = layer.node("attn_add", "add", x, layer.norm("post_attention_norm", attended))
    transformed = layer.feed_forward(layer.norm("ffn_norm", x), "geglu")
    if layer.config.experts:
        dense = layer.norm("post_ffw_norm_1", transformed)
        transformed = layer.node("experts_add", "add", dense, _experts(layer, x))
    x = layer.node("ffn_add", "add", x, layer.norm("post_ffw_norm", transformed))
    if width := layer.own(_Own).input_width:
        inputs = layer.model.graph.buffers[_LAYER_INPUTS]
        own = layer.node("input", "slice", inputs, start=layer.index * width, count=width)
        gated = layer.node(
            "input_gated", "geglu", layer.project("input_gate", x, "inp_gate", width), own
        )
        added = layer.norm("post_norm", layer.project("input_out", gated, "proj", x.width))
        x = layer.node("input_add", "add", x, added)
    if not layer.has("layer_output_scale.weight"):
        return x
    return layer.node("scaled", "mul", x, layer.vector("layer_output_scale.weight", 1))


def _attention(layer: Layer, x: Buffer) -> Buffer:
    config, source = layer.config, _cache_source(layer)
    size = 2 * len(Attention(layer).rope.frequencies)
    heads = Attention(layer, size)
    q = layer.norm("attn_q_norm", layer.project("q", x, "attn_q", config.heads * size), size)
    q = heads.rotate("q_rope", q)
    if source == layer.index:
        k = layer.project("k", x, "attn_k", layer.rows_of("attn_k"))
        v = layer.project("v", x, "attn_v", k.width) if layer.has("attn_v.weight") else k
        v = layer.norm_by("v_norm", v, layer.model.constant(f"ones_{size}", lambda: np.ones(size)))
        heads.write(heads.rotate("k_rope", layer.norm("attn_k_norm", k, size)), v)
    return layer.project("o", heads.attend(q, source=source), "attn_output", x.width)


def _cache_source(layer: Layer) -> int:
    """The last layer of this one's kind that has caches, up to this one."""
    window, end = layer.config.window, min(layer.own(_Own).layers_with_caches, layer.index + 1)
    for index in reversed(range(end)):
        if not window or window.covers(index) == window.covers(layer.index):
            return index
    raise ModelError(f"layer {layer.index} shares a KV cache, but no layer of its kind has one")


def _experts(layer: Layer, x: Buffer) -> Buffer:
    gain = layer.vector("ffn_gate_inp.scale", x.width, change=lambda scale: scale * x.width**-0.5)
    scales = layer.vector("ffn_down_exps.scale", layer.mixture.count)
    routes = layer.route(layer.norm_by("router_norm", x, gain), scales)
    mixed = layer.experts(layer.norm("pre_ffw_norm_2", x), routes, activation="geglu")
    return layer.norm("post_ffw_norm_2", mixed)


def layer_inputs(model: Builder, tokens: Buffer, x: Buffer) -> None:
    """Each is the sum of an embedding and a normed projection of x, over the root of two."""
    graph, config = model.graph, model.config
    if not (isinstance(config.own, _Own) and (width := config.own.input_width)):
        return
    total, name = config.layers * width, "per_layer_token_embd.weight"
    table = model.matrix(name, config.vocabulary_size, total)
    embedded = graph.apply("embed", tokens, table, name="layer_embed", scale=(width / 2) ** 0.5)
    matrix = model.matrix("per_layer_model_proj.weight", total, x.width)
    gain = model.vector("per_layer_proj_norm.weight", width, change=lambda gains: gains * 0.5**0.5)
    projected = graph.apply("dmmv", x, matrix, name="layer_projection")
    # The projection is divided by the root of x's width, which a norm notices only in its eps.
    eps = config.norm_eps * x.width
    normed = graph.apply("rms_norm_mul", projected, gain, name="layer_norm", eps=eps)
    graph.apply("add", normed, embedded, name=_LAYER_INPUTS)


def arrange(tensors: Tensors, config: Config) -> None:
    """Some files have keys and values for the layers that never use them."""
    assert isinstance(config.own, _Own)
    for index in range(config.own.layers_with_caches, config.layers):
        for unused in ("attn_k", "attn_v", "attn_k_norm"):
            tensors.pop(f"blk.{index}.{unused}.weight", None)


def _completed(config: Config, settings: Settings, cap: str, shared: str, width: str) -> Config:
    """The last three are keys."""
    return replace(
        config,
        attention_scale=1,
        embedding_scale=config.hidden**0.5,
        logit_cap=settings.number(cap) if settings.values.get(cap) else None,
        own=_Own(config.layers - settings.get(shared, int, 0), settings.get(width, int, 0)),
    )


def from_json(config: Config, settings: Settings) -> Config:
    settings.expect("use_bidirectional_attention", "vision", False)
    window = json_window(settings, lambda at: (at + 1) % _PERIOD > 0 and at + 1 < config.layers)
    by_layer = settings.section("per_layer_config")
    longer = by_layer.section(next(iter(by_layer.values), ""))
    global_dim = longer.count("head_dim", settings.count("global_head_dim", 512))
    local = json_rope(rope_settings(settings, "sliding_attention"), config.head_dim)
    experts = None
    if settings.get("enable_moe_block", bool, False):
        experts = Experts(settings.count("num_experts"), settings.count("top_k_experts"), True)
    rope = json_rope(rope_settings(settings), global_dim)
    config = replace(
        config, rope=rope, window=window and replace(window, rope=local), experts=experts
    )
    keys = "final_logit_softcapping", "num_kv_shared_layers", "hidden_size_per_layer_input"
    return _completed(config, settings, *keys)


def from_gguf(config: Config, metadata: Settings) -> Config:
    slides = gemma3.gguf_pattern(metadata, "gemma4.attention.sliding_window_pattern")
    size = metadata.count("gemma4.attention.key_length_swa")
    metadata.expect("gemma4.rope.dimension_count_swa", size)
    local = Rope.plain(metadata.number("gemma4.rope.freq_base_swa", 1e4), size)
    window = Window(metadata.count("gemma4.attention.sliding_window"), slides, local)
    keys = (
        "final_logit_softcapping",
        "attention.shared_kv_layers",
        "embedding_length_per_layer_input",
    )
    return _completed(replace(config, window=window), metadata, *(f"gemma4.{key}" for key in keys))


FAMILY = Family(
    block,
    defaults={
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": _ROPES,
    },
    from_json=from_json,
    from_gguf=from_gguf,
    tensor_names={
        **gemma3.FAMILY.tensor_names,
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "layer_scalar": "layer_output_scale",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
    activations=("gelu_pytorch_tanh",),
    own_keys=(
        *("intermediate_size", "feed_forward_length"),
        *("attention.head_count_kv", "final_logit_softcapping"),
    ),
    has_partial_rope=True,
    arrange=arrange,
    prologue=layer_inputs,
)
