"""Paged, grouped-query attention: long runs in tiles, and other tokens one at a time."""

from collections.abc import Iterator

from lahar.protocol.graph import Node, OpType
from lahar.worker.kernels.attention_constants import Attention
from lahar.worker.kernels.attention_lone import one_at_a_time
from lahar.worker.kernels.attention_runs import in_runs
from lahar.worker.kernels.cache import CACHE_KERNELS, rotation_of
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Target,
    Temp,
)


def lower_attention(node: Node, target: Target) -> Iterator[Dispatch]:
    attention = Attention.of(node, target.buffers)
    names = zip(("queries", "keys", "values"), node.inputs, strict=False)
    bindings = {binding: target.operand(name) for binding, name in names}
    bindings |= {
        "result": target.operand(node.outputs[0]),
        "pages": target.table("pages", node.inputs[1]),
    }
    if attention.SINKS:
        bindings["sinks"] = target.operand(node.inputs[-1])
    if attention.BITS:
        bindings["queries"] = rotated = Temp(target.elements(node.inputs[0]) * 4)
        yield rotation_of(node, rotated, target)
    if target.shape.tiled:
        bindings["work"] = target.table("tiled", node.inputs[1])
        yield in_runs(attention, dict(bindings), target)
    if target.shape.lone:
        bindings["work"] = target.table("lone", node.inputs[1])
        yield from one_at_a_time(attention, bindings, target)


ATTENTION_OPS = {
    OpType.FLASH_ATTN: lower_attention,
    OpType.TQ_ATTENTION: lower_attention,
    **CACHE_KERNELS,
}
