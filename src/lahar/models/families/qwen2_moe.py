"""Qwen2-MoE: Qwen2, with a mixture of experts and one gated expert that every token uses."""

from dataclasses import replace

from lahar.models.attention import attention
from lahar.models.config import Config, json_experts, json_window
from lahar.models.families import qwen2
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.settings import Settings
from lahar.protocol.graph import Buffer


def block(layer: Layer, x: Buffer) -> Buffer:
    attended = attention(layer, layer.norm("attn_norm", x), biases=layer.has("attn_q.bias"))
    x = layer.node("attn_add", "add", x, attended)
    h = layer.norm("ffn_norm", x)
    if layer.has("ffn_gate.weight"):
        return layer.node("ffn_add", "add", x, layer.feed_forward(h))
    return with_experts(layer, x, h)


def with_experts(layer: Layer, x: Buffer, h: Buffer) -> Buffer:
    """Adds to x what the shared expert and the routed ones make of h."""
    routes = layer.route(h)
    share = layer.project("shared_router", h, "ffn_gate_inp_shexp", 1)
    shared = layer.node("shared_scaled", "sigmoid_mul", share, layer.shared_expert(h))
    x = layer.node("shared_add", "add", x, shared)
    return layer.node("ffn_add", "add", x, layer.experts(h, routes))


def from_json(config: Config, settings: Settings) -> Config:
    end = settings.get("max_window_layers", int, 28)
    return replace(
        config,
        window=json_window(settings, lambda layer: layer < end and layer % 2 == 0),
        experts=json_experts(settings, renormalise=settings.get("norm_topk_prob", bool, False)),
    )


FAMILY = Family(
    block,
    {**qwen2.DEFAULTS, "num_experts_per_tok": 4},
    from_json,
    tensor_names={
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
)
