"""The parts that blocks are made of. Workers fuse by pattern, so their order decides the speed."""

import numpy as np

from lahar.models.builder import Builder
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer
from lahar.protocol.graph.nodes import Param
from lahar.protocol.graph.turboquant import random_rotation

# Compression errs in proportion to a key's length, and a bias makes every key long. In Qwen2.5-7B,
# its root mean square is about 1 in most layers, but 27 and 41 in the first and the last.
_MAX_COMPRESSED_KEY_BIAS = 4


class Layer:
    """Adds nodes to one layer. Names, of nodes and tensors alike, leave out its "blk.N."."""

    def __init__(self, model: Builder, index: int) -> None:
        self._model = model
        self._config = model.config
        self._index = index
        self._prefix = f"blk.{index}."

    def has(self, tensor: str) -> bool:
        return self._model.has(self._prefix + tensor)

    def rows_of(self, matrix: str) -> int:
        return self._model.rows_of(f"{self._prefix}{matrix}.weight")

    def node(self, name: str, op: str, *operands: Buffer, **params: Param) -> Buffer:
        name, layer = self._prefix + name, self._index
        return self._model.graph.apply(
            op, *operands, name=name, layer=layer, domain="gpu_compute", **params
        )

    def norm(self, name: str, x: Buffer) -> Buffer:
        return self._norm(name, x, name, x.width)

    def project(self, name: str, x: Buffer, matrix: str, width: int) -> Buffer:
        return self.node(name, "dmmv", x, self._matrix(matrix, width, x.width))

    def attention(self, x: Buffer, *, biases: bool = False, head_norms: bool = False) -> Buffer:
        config = self._config
        window = config.window if config.window and config.window.covers(self._index) else None
        rope = (window and window.rope) or config.rope
        frequencies = self._model.constant(
            "rope_frequencies" if rope is config.rope else "local_rope_frequencies",
            lambda: rope.frequencies,
        )
        q = self.project("q", x, "attn_q", config.heads * config.head_dim)
        k = self.project("k", x, "attn_k", config.kv_heads * config.head_dim)
        v = self.project("v", x, "attn_v", k.width)
        if biases:
            q, k, v = self._biased("q", q), self._biased("k", k), self._biased("v", v)
        if head_norms:
            q = self._norm("q_norm", q, "attn_q_norm", config.head_dim)
            k = self._norm("k_norm", k, "attn_k_norm", config.head_dim)
        q = self.node("q_rope", "rope", q, frequencies, style=config.rope_style)
        k = self.node("k_rope", "rope", k, frequencies, style=config.rope_style)

        params: dict[str, Param] = {}
        if window and window.tokens < config.context_length:
            params["window"] = window.tokens
        if config.attention_scale or rope.magnitude != 1:
            params["scale"] = (config.attention_scale or config.head_dim**-0.5) * rope.magnitude**2
        bits = self._model.kv_bits
        if bits and biases and self._key_bias_size() > _MAX_COMPRESSED_KEY_BIAS:
            bits = None
        return self.project("o", self._attend(q, k, v, bits, params), "attn_output", config.hidden)

    def feed_forward(self, x: Buffer, activation: str = "swiglu") -> Buffer:
        gate = self.project("gate", x, "ffn_gate", self._config.ffn)
        up = self.project("up", x, "ffn_up", self._config.ffn)
        return self.project(
            "down", self.node(activation, activation, gate, up), "ffn_down", x.width
        )

    def experts(self, x: Buffer) -> Buffer:
        if (experts := self._config.experts) is None:
            raise ModelError(
                f"this {self._config.family} model does not say how many experts it has"
            )
        logits = self.project("router", x, "ffn_gate_inp", experts.count)
        over = "chosen" if experts.renormalise else "all"
        routes = self.node("routes", "softmax_topk", logits, count=experts.active, over=over)
        width = self.rows_of("ffn_gate_exps")
        gate = self._matrix("ffn_gate_exps", experts.count, width, x.width)
        up = self._matrix("ffn_up_exps", experts.count, width, x.width)
        down = self._matrix("ffn_down_exps", experts.count, x.width, width)
        gated = self.node("experts", "moe_gate", x, routes, gate, up)
        return self.node("down", "moe_gather", gated, routes, down)

    def _key_bias_size(self) -> float:
        """Its root mean square, in the head where that is largest."""
        bias = self._model.values_of(f"{self._prefix}attn_k.bias").astype(np.float64)
        return float(np.sqrt((bias.reshape(self._config.kv_heads, -1) ** 2).mean(axis=1).max()))

    def _attend(
        self, q: Buffer, k: Buffer, v: Buffer, bits: int | None, params: dict[str, Param]
    ) -> Buffer:
        graph, head_dim = self._model.graph, self._config.head_dim
        names = f"{self._prefix}keys", f"{self._prefix}values"
        if bits is None:
            keys, values = (graph.state(name, k.width) for name in names)
            self.node("k_write", "kv_cache_write", k, keys)
            self.node("v_write", "kv_cache_write", v, values)
            return self.node("attn", "flash_attn", q, keys, values, head_dim=head_dim, **params)
        keys, values = (graph.compressed_state(name, k.width, head_dim, bits) for name in names)
        rotation = self._model.constant("kv_rotation", lambda: random_rotation(head_dim))
        self.node("k_write", "tq_compress_keys", k, keys, rotation, bits=bits)
        self.node("v_write", "tq_compress_values", v, values, rotation, bits=bits)
        sums = self.node("attn", "tq_attention", q, keys, values, rotation, bits=bits, **params)
        return self.node("attn_out", "tq_decompress_values", sums, rotation)

    def _matrix(self, name: str, *shape: int) -> Buffer:
        return self._model.matrix(f"{self._prefix}{name}.weight", *shape)

    def _biased(self, name: str, x: Buffer) -> Buffer:
        bias = self._model.vector(f"{self._prefix}attn_{name}.bias", x.width)
        return self.node(f"{name}_bias", "add", x, bias)

    def _norm(self, name: str, x: Buffer, gains: str, width: int) -> Buffer:
        config = self._config
        gain = self._model.vector(f"{self._prefix}{gains}.weight", width, plus=config.gain_offset)
        return self.node(name, "rms_norm_mul", x, gain, eps=config.norm_eps)
