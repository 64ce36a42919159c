"""gpt-oss: attention sinks, a window in every other layer, and biased experts in MXFP4."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lahar.models.attention import Attention
from lahar.models.checkpoint import Converted, RawTensor, Stack, Tensor, Tensors
from lahar.models.config import Config, Window, json_experts, json_window
from lahar.models.families.family import Family
from lahar.models.layer import Layer
from lahar.models.layouts import rearranged
from lahar.models.settings import Settings
from lahar.protocol.graph import Buffer, TensorType
from lahar.protocol.graph.expert_signatures import MAX_EXPERTS
from lahar.protocol.values import Array

_LIMIT, _ALPHA = 7.0, 1.702
_EVERY_ROW, _EVEN_ROWS, _ODD_ROWS = slice(None), slice(0, None, 2), slice(1, None, 2)
# In safetensors, the rows of the gate and of up take turns.
_PARTS = {"gate_up": {"gate": _EVEN_ROWS, "up": _ODD_ROWS}, "down": {"down": _EVERY_ROW}}


class _Clamp(NamedTuple):
    alpha: float
    limit: float


def block(layer: Layer, x: Buffer) -> Buffer:
    heads, h = Attention(layer), layer.norm("attn_norm", x)
    q = heads.queries_after_writing(h, biases=True, head_norms=False)
    attended = heads.attend(q, layer.vector("attn_sinks.weight", layer.config.heads))
    x = layer.node(
        "attn_add", "add", x, layer.project("o", attended, "attn_output", x.width, biased=True)
    )
    h, (alpha, limit) = layer.norm("post_attention_norm", x), layer.own(_Clamp)
    routes = layer.route(h, biased=True)
    mixed = layer.experts(
        h, routes, biased=True, activation="clamped_swiglu", alpha=alpha, limit=limit
    )
    return layer.node("ffn_add", "add", x, mixed)


def arrange(tensors: Tensors, config: Config) -> None:
    """From the experts of a safetensors checkpoint, be they MXFP4 or transposed floats."""
    for index in range(config.layers):
        for stored, parts in _PARTS.items():
            kinds = ("weight", "blocks", "scales", "bias")
            floats, blocks, scales, bias = (
                tensors.pop(f"blk.{index}.{stored}.{kind}", None) for kind in kinds
            )
            for part, rows in parts.items():
                name, pick = f"blk.{index}.ffn_{part}_exps", partial(_transposed, rows)
                if isinstance(blocks, RawTensor) and isinstance(scales, RawTensor):
                    tensors[f"{name}.weight"] = _mxfp4(name, blocks, scales, rows)
                elif isinstance(floats, Tensor):
                    tensors[f"{name}.weight"] = rearranged(name, floats, 3, pick)
                if isinstance(bias, Tensor):
                    tensors[f"{name}.bias"] = rearranged(f"{name}.bias", bias, 2, pick)


def _transposed(rows: slice, of_one_expert: Array) -> Array:
    return of_one_expert.T[rows]


def _mxfp4(name: str, blocks: RawTensor, scales: RawTensor, rows: slice) -> Stack:
    """GGUF puts each scale before its block, and element i + 16 in the byte of element i."""
    is_alike = blocks.dtype == scales.dtype == "U8" and blocks.shape == (*scales.shape, 16)
    if not (is_alike and len(scales.shape) == 3 and 0 < scales.shape[0] <= MAX_EXPERTS):
        raise blocks.file.damaged(f"{blocks.name} and {scales.name} are not MXFP4 experts")
    experts, all_rows, per_row = scales.shape

    def bytes_of(whole: RawTensor, expert: int) -> Array:
        size = whole.nbytes // experts
        data = whole.file.read_unchecked(whole.offset + expert * size, size)
        return np.frombuffer(data, np.uint8).reshape(all_rows, per_row, -1)[rows]

    def make(expert: int) -> bytes:
        first, second = np.split(bytes_of(blocks, expert), 2, -1)
        pairs = np.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], -1)
        return np.concatenate(
            [bytes_of(scales, expert), pairs.reshape(*first.shape[:2], 16)], -1
        ).tobytes()

    count, type = len(range(all_rows)[rows]), TensorType.MXFP4
    size = count * per_row * type.block_bytes
    parts = (Converted(type, size, (blocks, scales), partial(make, n)) for n in range(experts))
    return Stack(name, tuple(parts), (experts, count, per_row * type.block_elements))


def _slides(layer: int) -> bool:
    return layer % 2 == 0


def from_json(config: Config, settings: Settings) -> Config:
    settings.expect("attention_bias", True)
    settings.section("quantization_config").expect("quant_method", "mxfp4")
    return replace(
        config,
        window=json_window(settings, _slides),
        experts=json_experts(settings, renormalise=True),
        own=_Clamp(
            settings.number("swiglu_alpha", _ALPHA), settings.number("swiglu_limit", _LIMIT)
        ),
    )


def from_gguf(config: Config, metadata: Settings) -> Config:
    window = Window(metadata.count("gpt-oss.attention.sliding_window"), _slides)
    return replace(config, window=window, own=_Clamp(_ALPHA, _LIMIT))


FAMILY = Family(
    block,
    defaults={
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "num_experts_per_tok": 4,
    },
    from_json=from_json,
    from_gguf=from_gguf,
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
        **{f"mlp.experts.{stored}_proj": f"{stored}.weight" for stored in _PARTS},
        **{
            f"mlp.experts.{stored}_proj_{kind}": f"{stored}.{kind}"
            for stored in _PARTS
            for kind in ("blocks", "scales", "bias")
        },
    },
    own_keys=("attention_bias", "quantization_config"),
    arrange=arrange,
)
