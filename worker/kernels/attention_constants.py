"""What every attention kernel is told about its node."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from lahar.protocol.graph import Buffer, Node
from lahar.protocol.graph.cache_signatures import score_scale
from lahar.protocol.graph.signatures import params_of
from lahar.protocol.graph.turboquant import record_words
from lahar.worker.kernels.cache import code_constants
from lahar.worker.kernels.dispatch import (
    f32_bits,
)


def scale_bits(node: Node, head_dim: int) -> int:
    """Of the factor that turns a dot product into a score in powers of two."""
    return f32_bits(score_scale(float(params_of(node)["scale"]), head_dim) / math.log(2))


class Attention(NamedTuple):
    """The constants of shaders/include/cache.glsl."""

    HEAD_DIM: int
    QUERY_HEADS: int
    KV_HEADS: int
    BITS: int
    WINDOW: int
    SCALE: int
    """The bits of an f32."""
    VALUE_DIM: int
    ONE_CACHE: bool
    SINKS: bool
    CAUSAL: bool = True

    @classmethod
    def of(cls, node: Node, buffers: Mapping[str, Buffer]) -> Self:
        params, widths = params_of(node), [buffers[name].width for name in node.inputs]
        bits = int(params.get("bits", 0))
        head_dim = widths[3] if bits else int(params["head_dim"])
        kv_heads = widths[1] // (record_words(head_dim, bits) if bits else head_dim)
        scale = scale_bits(node, head_dim)
        heads, window = widths[0] // head_dim, int(params["window"])
        value_dim, is_one = (
            int(params.get("value_dim", 0)) or head_dim,
            node.inputs[1] == node.inputs[2],
        )
        has_sinks = len(node.inputs) > (4 if bits else 3)
        return cls(head_dim, heads, kv_heads, bits, window, scale, value_dim, is_one, has_sinks)

    @property
    def constants(self) -> dict[str, int]:
        return self._asdict() | code_constants(self.BITS)

    @property
    def table_bytes(self) -> int:
        """The shared memory that holds pairs of centroids."""
        return max(16, 4 << 2 * self.BITS)

    def heads_together(self, most: int) -> int:
        """The most query heads, of one KV head, that each of several workgroups can take."""
        group = self.QUERY_HEADS // self.KV_HEADS
        return max(n for n in range(1, most + 1) if group % n == 0)

    def reach(self, depth: int) -> int:
        return min(depth, self.WINDOW or depth)
