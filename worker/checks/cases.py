"""Parts of models, with random weights, that between them use every family of kernels."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from lahar.protocol.graph import Buffer, Graph, TensorType
from lahar.protocol.graph.turboquant import random_rotation
from lahar.protocol.values import Array
from lahar.worker.checks.weights import random_weights


class Case(Graph):
    """It has one input, `x`, and one output. Its matrices are made only when asked for."""

    def __init__(self, name: str, is_small: bool) -> None:
        """A software device would take too long on the sizes of real models."""
        super().__init__(name)
        self._is_small, self._rng = is_small, np.random.default_rng(0)
        self.result = self.output(CASES[name](self)).name

    def weights(self) -> dict[str, bytes]:
        stored = (
            b for b in self.buffers.values() if b.sha256 and b.name not in self.inline_weights
        )
        made = {
            b.name: random_weights(self._rng, b.type, b.sized({}), b.width**-0.5) for b in stored
        }
        return {**self.inline_weights, **{name: data.tobytes() for name, data in made.items()}}

    def normal(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32)

    def size(self, real: int, small: int = 256) -> int:
        return small if self._is_small else real

    def x(self, width: int) -> Buffer:
        return self.input("x", ("tokens", self.size(width)))

    def constant(self, values: Array) -> Buffer:
        return self.weight(f"w{len(self.buffers)}", values)

    def matrix(self, type: str, *shape: int) -> Buffer:
        name = f"w{len(self.buffers)}"
        return self.stored_weight(name, shape, type, hashlib.sha256(name.encode()).hexdigest())

    def times(self, x: Buffer, rows: int, type: str = "q4_k") -> Buffer:
        return self.apply("matmul", x, self.matrix(type, rows, x.width))

    def normed(self, x: Buffer, width: int = 0) -> Buffer:
        return self.apply("rms_norm_mul", x, self.constant(1 + self.normal(width or x.width) / 9))


def _attention(
    g: Case,
    width: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    bits: int = 0,
) -> Buffer:
    """By default, Llama 8B's."""
    normed = g.normed(x := g.x(width))
    counts = g.size(heads, 256 // head_dim * 2), g.size(kv_heads, 1), g.size(kv_heads, 1)
    # Rounding x to int8 would move many keys to another centroid.
    types = ["f16"] * 3 if bits else ["q4_k", "q4_k", "q6_k"]
    q, k, v = (g.times(normed, n * head_dim, t) for n, t in zip(counts, types, strict=True))
    if head_dim > 128:
        q, k = g.normed(q, head_dim), g.normed(k, head_dim)
    frequencies = g.constant(1e4 ** -np.linspace(0, 1, head_dim // 2))
    q, k = (g.apply("rope", part, frequencies) for part in (q, k))
    if not bits:
        caches = (g.apply("kv_cache_write", p, g.state(f"{p.name}.kv", p.width)) for p in (k, v))
        sums = g.apply("flash_attn", q, *caches, head_dim=head_dim)
        return g.times(sums, x.width)
    rotation = g.constant(random_rotation(head_dim))
    for part, name in ((k, "keys"), (v, "values")):
        cache = g.compressed_state(name, part.width, head_dim, bits)
        g.apply(f"tq_compress_{name}", part, cache, rotation, bits=bits)
    sums = g.apply("tq_attention", q, "keys", "values", rotation, bits=bits)
    return g.times(g.apply("tq_decompress_values", sums, rotation), x.width)


def _feed_forward(g: Case) -> Buffer:
    """Llama 8B's."""
    normed = g.normed(x := g.x(4096))
    hidden = g.apply("swiglu", *(g.times(normed, g.size(14336)) for _ in range(2)))
    return g.apply("add", x, g.times(hidden, x.width, "q6_k"))


def _experts(g: Case) -> Buffer:
    """Qwen3 30B-A3B's."""
    normed, experts, inner = g.normed(x := g.x(2048)), g.size(128, 8), g.size(768)
    routes = g.apply("softmax_topk", g.times(normed, experts, "f32"), count=g.size(8, 2))
    stacks = (g.matrix("q4_k", experts, inner, x.width) for _ in range(2))
    hidden, down = (
        g.apply("moe_gate", normed, routes, *stacks),
        g.matrix("q6_k", experts, x.width, inner),
    )
    return g.apply("add", x, g.apply("moe_gather", hidden, routes, down))


def _recurrent(g: Case) -> Buffer:
    """Qwen3.5 27B's."""
    normed, key_heads, heads, dim = g.normed(x := g.x(5120)), g.size(16, 1), g.size(48, 2), 128
    qkv, gate = g.times(normed, (2 * key_heads + heads) * dim, "q5_k"), g.times(normed, heads * dim)
    gates = g.times(normed, 2 * heads, "q8_0")
    recent, taps = g.recurrent_state("recent", 3 * qkv.width), g.constant(g.normal(qkv.width, 4))
    operands = g.apply("causal_conv", qkv, recent, taps), gates
    decay = g.constant(-np.abs(g.normal(heads))), g.constant(g.normal(heads))
    state = g.recurrent_state("state", dim * heads * dim)
    sums = g.apply("gated_delta", *operands, state, *decay, key_heads=key_heads, key_dim=dim)
    return g.apply("add", x, g.times(g.apply("swiglu", gate, g.normed(sums, dim)), x.width))


def _sampling(g: Case) -> Buffer:
    """The result is a row for each token, so that no wrong token is nearly right."""
    logits = g.apply("select_rows", g.x(32768))
    return g.apply("gather", g.constant(g.normal(logits.width, 8)), g.apply("sample", logits))


def _convolution(g: Case) -> Buffer:
    channels, side = g.size(64, 16), g.size(28, 4)
    x = g.input("x", ("tokens", channels * side * side))
    x = g.apply("reshape", x, shape=("tokens", channels, side, side))
    filters = g.constant(g.normal(channels, channels, 3, 3) / 9)
    x = g.apply("elementwise", g.apply("conv", x, filters, pads=(1, 1, 1, 1)), function="relu")
    x = g.apply("pool", x, function="max", window=(2, 2), strides=(2, 2))
    x = g.apply("transpose", g.apply("reduce", x, function="mean", axis=3), order=(0, 3, 2, 1))
    x = g.apply("layer_norm", x, *(g.constant(g.normal(channels)) for _ in range(2)))
    return g.apply("batched_matmul", x, g.constant(g.normal(channels, channels)))


def _matrix(g: Case, type: TensorType) -> Buffer:
    return g.times(g.x(4096), g.size(4096, 64), type)


LAYERS: Mapping[str, Callable[[Case], Buffer]] = {
    "attention": _attention,
    "feed-forward": _feed_forward,
    "experts": _experts,
    "recurrent": _recurrent,
    "long-heads": partial(_attention, width=5120, heads=24, kv_heads=4, head_dim=256),
}
"""Those of a dense model, a mixture of experts and a hybrid."""

CASES: Mapping[str, Callable[[Case], Buffer]] = {
    **LAYERS,
    "compressed-kv": partial(_attention, bits=4),
    "sampling": _sampling,
    "convolution": _convolution,
    **{
        type.value: partial(_matrix, type=type) for type in TensorType if type is not TensorType.I32
    },
}
