"""A graph of one attention over a cache, f16 or compressed, and the formula that it computes."""

import numpy as np

from lahar.protocol.graph.turboquant import codebook, random_rotation
from support.gpu import F16, F32, RandomGraph, run_of

# The pages of three sequences.
A, B, C = (7, 0, 21, 3, 30, 12, 5, 18, 26, 9), (31, 2, 14), (1, 20, 8)
TOLERANCES = {"float_gpu": F32, "tile_gpu": F16}


class Attention(RandomGraph):
    def __init__(self, head_dim=16, heads=6, kv_heads=2, bits=0, **params):
        super().__init__()
        self.head_dim, self.bits = head_dim, bits
        q = self.input("q", ("tokens", heads * head_dim))
        k, v = (self.input(name, ("tokens", kv_heads * head_dim)) for name in "kv")
        self.output((self._compressed if bits else self._plain)(q, k, v, params))

    def _plain(self, q, k, v, params):
        keys = self.apply("kv_cache_write", k, self.state("keys", k.width))
        values = self.apply("kv_cache_write", v, self.state("values", v.width))
        return self.apply("flash_attn", q, keys, values, name="y", head_dim=self.head_dim, **params)

    def _compressed(self, q, k, v, params):
        self.rotation = random_rotation(self.head_dim)
        rotation, bits = self.weight("rotation", self.rotation), self.bits
        for x, name in [(k, "keys"), (v, "values")]:
            cache = self.compressed_state(name, x.width, self.head_dim, bits)
            self.apply(f"tq_compress_{name}", x, cache, rotation, bits=bits)
        sums = self.apply("tq_attention", q, "keys", "values", rotation, bits=bits, **params)
        return self.apply("tq_decompress_values", sums, rotation, name="y")

    def step(self, *runs):
        """However a device rounds, it stores these keys and values as any other would."""
        tokens = sum(run.count for run in runs)
        inputs = {name: self.normal(tokens, self.buffers[name].width) for name in "qkv"}
        if self.bits:
            return runs, inputs | {name: self._clear_of_ties(inputs[name]) for name in "kv"}
        return runs, {name: x.astype(np.float16).astype(np.float32) for name, x in inputs.items()}

    def _clear_of_ties(self, x):
        heads, centroids = x.reshape(-1, self.head_dim), codebook(self.head_dim, self.bits)
        ties = (centroids[1:] + centroids[:-1]) / 2
        for head in heads:
            while (
                np.abs((self.rotation @ head / np.linalg.norm(head))[:, None] - ties).min() < 5e-6
            ):
                head[:] = self.normal(self.head_dim)
        return x

    def mixed_steps(self):
        return [
            self.step(run_of(70, 0, A), run_of(1, 0, B), run_of(17, 0, C)),
            self.step(run_of(1, 17, C), run_of(59, 70, A), run_of(3, 1, B)),
            self.step(run_of(1, 129, A), run_of(1, 4, B), run_of(1, 18, C)),
        ]


def textbook(q, k, v, window=None, scale=None):
    """Attention over one whole sequence. The operands' axes are token, head and dimension."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (k, v))
    scores = np.einsum("thd,shd->hts", q, k) * (scale or q.shape[2] ** -0.5)
    weights = np.triu(np.tril(np.exp(scores)), 1 - (window or len(q)))
    sums = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)
    return sums.reshape(len(q), -1).astype(np.float32)
