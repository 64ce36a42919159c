"""The ops around attention: reading a KV cache, compressing into one, and rotating back."""

from collections.abc import Iterator

import numpy as np

from lahar.protocol.graph import Node, OpType
from lahar.protocol.graph.signatures import SIGNATURES, params_of
from lahar.protocol.graph.turboquant import levels
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Operand,
    Target,
    ceil_div,
    floor_power_of_two,
    kernel,
    long_x,
)

_MOST_HEADS_TOGETHER = 8
_TEAM = 8


def code_constants(bits: int) -> dict[str, int]:
    """See shaders/include/turboquant.glsl."""
    words = levels(bits).astype(np.float32).view(np.uint32) if bits else ()
    return {"BITS": bits} | {f"LEVEL{index}": int(word) for index, word in enumerate(words)}


def rotation_of(
    node: Node, result: Operand, target: Target, *, inverse: bool = False, bits: int = 0
) -> Dispatch:
    """Rotates the heads of the node's first input. With `bits`, compresses them too."""
    x, rotation = node.inputs[0], node.inputs[list(SIGNATURES[node.op].operands).index("rotation")]
    head_dim = target.buffers[rotation].width
    heads = target.elements(x) // head_dim
    # Heads that go together share their reads of the rotation, but a few must be spread out.
    together = _MOST_HEADS_TOGETHER if heads >= _MOST_HEADS_TOGETHER * target.compute_units else 1
    team = min(_TEAM, target.device.subgroup_size, floor_power_of_two(head_dim // 4))
    bindings = {"x": target.operand(x), "rotation": target.operand(rotation), "result": result}
    return Dispatch(
        kernel(
            "tq_rotate",
            target.threads(head_dim // 4 * team),
            HEAD_DIM=head_dim,
            HEADS_PER_TOKEN=target.buffers[x].width // head_dim,
            HEADS=together,
            TEAM=team,
            INVERSE=inverse,
            **code_constants(bits),
        ),
        bindings | {"tokens": target.table("tokens", node.outputs[0])} if bits else bindings,
        long_x(ceil_div(heads, together)),
        {"heads": heads},
        label="compress" if bits else "back" if inverse else "queries",
    )


def _compress(node: Node, target: Target) -> Iterator[Dispatch]:
    cache = target.operand(node.outputs[0])
    yield rotation_of(node, cache, target, bits=int(params_of(node)["bits"]))


def _decompress(node: Node, target: Target) -> Iterator[Dispatch]:
    yield rotation_of(node, target.operand(node.outputs[0]), target, inverse=True)


def _read(node: Node, target: Target) -> Iterator[Dispatch]:
    names = zip(("positions", "cache", "result"), node.inputs + node.outputs, strict=True)
    bindings = {binding: target.operand(name) for binding, name in names}
    result, threads = node.outputs[0], target.threads(256)
    pairs = target.elements(result) // 2
    yield Dispatch(
        kernel("kv_read", threads),
        bindings | {name: target.table(name, node.inputs[1]) for name in ("tokens", "pages")},
        long_x(ceil_div(pairs, threads)),
        {
            "count": pairs,
            "width": target.buffers[result].width // 2,
            "rows_per_token": target.rows(result) // target.shape.tokens,
        },
    )


CACHE_KERNELS = {
    OpType.KV_CACHE_READ: _read,
    OpType.TQ_COMPRESS_KEYS: _compress,
    OpType.TQ_COMPRESS_VALUES: _compress,
    OpType.TQ_DECOMPRESS_VALUES: _decompress,
}
