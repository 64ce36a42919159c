"""Attention over a KV cache: whole, or in the steps that a family can vary."""

import numpy as np

from lahar.models.layer import Layer
from lahar.protocol.graph import Buffer
from lahar.protocol.graph.nodes import Param
from lahar.protocol.graph.turboquant import random_rotation

# Compression errs in proportion to a key's length, and a bias makes every key long. In Qwen2.5-7B,
# its root mean square is about 1 in most layers, but 27 and 41 in the first and the last.
_MAX_COMPRESSED_KEY_BIAS = 4


def attention(layer: Layer, x: Buffer, *, biases: bool = False, head_norms: bool = False) -> Buffer:
    heads = Attention(layer)
    attended = heads.attend(heads.queries_after_writing(x, biases=biases, head_norms=head_norms))
    return layer.project("o", attended, "attn_output", x.width)


class Attention:
    def __init__(self, layer: Layer, head_dim: int | None = None) -> None:
        config = layer.config
        window = config.window if config.window and config.window.covers(layer.index) else None
        self.rope = (window and window.rope) or config.rope
        self.head_dim = head_dim or config.head_dim
        self.window = window.tokens if window and window.tokens < config.context_length else None
        self._layer = layer
        self._bits = layer.model.kv_bits

    def queries_after_writing(self, x: Buffer, *, biases: bool, head_norms: bool) -> Buffer:
        """Projects and rotates, and stores the keys and values."""
        layer, config = self._layer, self._layer.config
        q = layer.project("q", x, "attn_q", config.heads * self.head_dim, biased=biases)
        k = layer.project("k", x, "attn_k", config.kv_heads * self.head_dim, biased=biases)
        v = layer.project("v", x, "attn_v", k.width, biased=biases)
        if head_norms:
            q = layer.norm("attn_q_norm", q, self.head_dim)
            k = layer.norm("attn_k_norm", k, self.head_dim)
        q, k = self.rotate("q_rope", q), self.rotate("k_rope", k)
        if self._bits and biases and self._key_bias_size() > _MAX_COMPRESSED_KEY_BIAS:
            self._bits = None
        self.write(k, v)
        return q

    def rotate(self, name: str, x: Buffer, offset: int = 0, head_dim: int | None = None) -> Buffer:
        layer, rope = self._layer, self.rope
        shared = "rope_frequencies" if rope is layer.config.rope else "local_rope_frequencies"
        frequencies = layer.model.constant(shared, lambda: rope.frequencies)
        params: dict[str, Param] = {"style": layer.config.rope_style}
        if self._is_partial:
            params |= {
                "head_dim": head_dim or self.head_dim,
                "offset": offset,
                "scale": rope.magnitude,
            }
        return layer.node(name, "rope", x, frequencies, **params)

    def write(self, k: Buffer, v: Buffer) -> None:
        layer, graph, bits = self._layer, self._layer.model.graph, self._bits
        for x, kind in ((k, "keys"), (v, "values")):
            name, node = layer.prefix + kind, f"{kind[0]}_write"
            if bits is None:
                layer.node(
                    node, "kv_cache_write", x, graph.state(name, x.width, window=self.window)
                )
            else:
                cache = graph.compressed_state(
                    name, x.width, self.head_dim, bits, window=self.window
                )
                layer.node(node, f"tq_compress_{kind}", x, cache, self._rotation(), bits=bits)

    def attend(self, q: Buffer, *sinks: Buffer, source: int | None = None) -> Buffer:
        """Over the caches of this layer, or of the layer `source`."""
        layer, scale = self._layer, self._layer.config.attention_scale
        prefix = layer.prefix if source is None else Layer(layer.model, source).prefix
        caches = [layer.model.graph.buffers[prefix + kind] for kind in ("keys", "values")]
        params: dict[str, Param] = {"window": self.window} if self.window else {}
        # Where whole heads turn, RoPE's magnitude is a factor of each score.
        if (sharpening := 1 if self._is_partial else self.rope.magnitude**2) != 1 or scale:
            params["scale"] = (scale or self.head_dim**-0.5) * sharpening
        if self._bits is None:
            return layer.node(
                "attn", "flash_attn", q, *caches, *sinks, head_dim=self.head_dim, **params
            )
        rotation = self._rotation()
        sums = layer.node(
            "attn", "tq_attention", q, *caches, rotation, *sinks, bits=self._bits, **params
        )
        return layer.node("attn_out", "tq_decompress_values", sums, rotation)

    @property
    def _is_partial(self) -> bool:
        return 2 * len(self.rope.frequencies) != self.head_dim

    def _rotation(self) -> Buffer:
        suffix = "" if self.head_dim == self._layer.config.head_dim else f"_{self.head_dim}"
        return self._layer.model.constant(
            f"kv_rotation{suffix}", lambda: random_rotation(self.head_dim)
        )

    def _key_bias_size(self) -> float:
        """Its root mean square, in the head where that is largest."""
        bias = self._layer.model.values_of(f"{self._layer.prefix}attn_k.bias").astype(np.float64)
        return float(np.sqrt((bias.reshape(-1, self.head_dim) ** 2).mean(axis=1).max()))
