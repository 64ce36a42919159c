"""The signatures of the ops on recurrent state. Each gives a result, and updates its state too."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from lahar.protocol.graph.buffers import Buffer, Shape
from lahar.protocol.graph.nodes import OpType
from lahar.protocol.graph.rules import F32, Params, Signature, is_per_token, require

MAX_TAPS = 8
MAX_DELTA_HEAD_DIM = 256


class DeltaHeads(NamedTuple):
    """The heads in a row of a `gated_delta`'s qkv: the queries, the keys, and then the values."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int

    @classmethod
    def of(cls, params: Params, qkv_width: int, value_heads: int) -> Self:
        key_heads, key_dim = int(params["key_heads"]), int(params["key_dim"])
        value_dim = (qkv_width - 2 * key_heads * key_dim) // value_heads
        return cls(key_heads, key_dim, value_heads, value_dim)

    @property
    def keys_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values_width(self) -> int:
        return self.value_heads * self.value_dim


def _is_state(state: Buffer, width: int) -> None:
    fits = state.shape == ("sequences", width)
    require(fits, f"{state} must come from recurrent_state(name, {width})")


def _causal_conv(params: Params, x: Buffer, state: Buffer, taps: Buffer) -> Shape:
    is_per_token(x)
    require(params["activation"] in ("silu", "none"), "activation is 'silu' or 'none'")
    fits = taps.shape == (x.width, taps.width) and 2 <= taps.width <= MAX_TAPS
    require(fits, f"{taps} must have a row of 2 to {MAX_TAPS} taps for each column of {x}")
    _is_state(state, (taps.width - 1) * x.width)
    return x.shape


def _gated_delta(
    params: Params, qkv: Buffer, gates: Buffer, state: Buffer, rates: Buffer, biases: Buffer
) -> Shape:
    for x in (qkv, gates):
        is_per_token(x)
    for vector in (rates, biases):
        fits = vector.shape == (vector.width,) and 2 * vector.width == gates.width
        require(fits, f"{vector} must have one entry for each value head, and {gates} two")
    require(params["pairing"] in ("tiled", "grouped"), "pairing is 'tiled' or 'grouped'")
    require(0 < float(params["eps"]) <= 1, "eps must be above 0, and at most 1")
    heads = DeltaHeads.of(params, qkv.width, rates.width)
    fits = heads.key_heads > 0 and heads.value_heads % heads.key_heads == 0
    require(fits, f"key_heads must divide the {heads.value_heads} value heads")
    fits = qkv.width == 2 * heads.keys_width + heads.values_width and all(
        0 < size <= MAX_DELTA_HEAD_DIM and size % 8 == 0
        for size in (heads.key_dim, heads.value_dim)
    )
    require(
        fits,
        f"rows of {qkv} must hold key_heads queries and keys of key_dim, then {heads.value_heads} "
        f"values, in heads that are multiples of 8, at most {MAX_DELTA_HEAD_DIM}",
    )
    _is_state(state, heads.key_dim * heads.values_width)
    return ("tokens", heads.values_width)


RECURRENT_SIGNATURES: Mapping[OpType, Signature] = {
    OpType.CAUSAL_CONV: Signature(
        {"x": F32, "state": F32, "taps": F32},
        _causal_conv,
        lambda _, x, state, taps: 2 * taps.width + 5,
        {"activation": "silu"},
    ),
    OpType.GATED_DELTA: Signature(
        dict.fromkeys(("qkv", "gates", "state", "rates", "biases"), F32),
        _gated_delta,
        # Each element of the state is decayed, read twice and updated.
        lambda _, qkv, gates, state, *vectors: 7 * state.width // qkv.width,
        {"key_heads": 0, "key_dim": 0, "pairing": "tiled", "eps": 1e-6},
    ),
}
