"""Finds runs of nodes that one matrix kernel can do together. These are patterns, not models."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice, takewhile

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.graph.signatures import params_of

_MATMULS = (OpType.MATMUL, OpType.DMMV)
_LONGEST = 8


class Epilogue(IntEnum):
    """See shaders/include/epilogue.glsl."""

    PLAIN = 0
    RESIDUAL = 1
    GATED = 2
    QKV = 3


@dataclass(frozen=True)
class Projection:
    """Up to three matrices times one x, perhaps after a norm, and what follows at once."""

    nodes: Sequence[Node]
    x: str
    matrices: Sequence[str]
    result: str
    epilogue: Epilogue = Epilogue.PLAIN
    extra: str | None = None
    """The residual, or the rotary frequencies."""
    caches: Sequence[str] = ()
    halves: bool = False
    gain: str | None = None
    eps: float = 0.0


def fuse(
    nodes: Sequence[Node],
    buffers: Mapping[str, Buffer],
    exported: Collection[str],
    is_sliced: Callable[[str], bool],
) -> Iterator[Node | Projection]:
    """`nodes` in order, with each matmul inside the longest projection that is safe."""
    readers = Counter(name for node in nodes for name in node.inputs)

    def is_safe(found: Projection) -> bool:
        ids = {node.id for node in found.nodes}
        made = {node.outputs[0] for node in found.nodes}
        inside = Counter(name for node in found.nodes for name in node.inputs)
        vanishing = made - {found.result, *found.caches}
        kinds = {buffers[name].type.is_quantised for name in found.matrices}
        return (
            all(name not in exported and inside[name] == readers[name] for name in vanishing)
            and made.isdisjoint([*found.matrices, found.extra])
            and all(ids.isdisjoint(node.depends_on) for node in found.nodes)
            and len(kinds) == 1
            and (len(found.matrices) == 1 or not any(map(is_sliced, found.matrices)))
        )

    index = 0
    while index < len(nodes):
        window = nodes[index : index + _LONGEST]
        found = next(filter(is_safe, _projections(window, buffers)), None)
        yield found or nodes[index]
        index += len(found.nodes) if found else 1


def _projections(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> Iterator[Projection]:
    """Whatever matches at the start of `nodes`, longest first."""
    norm = nodes[0] if _norms_rows(nodes[0], buffers) else None
    x = norm.outputs[0] if norm else nodes[0].inputs[0]
    body = nodes[1:] if norm else nodes
    products = list(islice(takewhile(lambda n: n.op in _MATMULS and n.inputs[0] == x, body), 3))
    patterns = (_qkv, _gated, _residual, _plain) if products else ()
    for found in filter(None, (pattern(products, body, buffers) for pattern in patterns)):
        if norm:
            eps = float(params_of(norm)["eps"])
            source, gain = norm.inputs
            yield replace(found, nodes=[norm, *found.nodes], x=source, gain=gain, eps=eps)
        else:
            yield found


def _norms_rows(node: Node, buffers: Mapping[str, Buffer]) -> bool:
    is_norm = node.op is OpType.RMS_NORM_MUL
    return is_norm and len({buffers[name].width for name in node.inputs}) == 1


def _plain(products: list[Node], *_: object) -> Projection:
    x, matrix = products[0].inputs
    return Projection(products[:1], x, [matrix], products[0].outputs[0])


def _residual(
    products: list[Node], body: Sequence[Node], buffers: Mapping[str, Buffer]
) -> Projection | None:
    plain = _plain(products)
    if len(body) < 2 or (add := body[1]).op is not OpType.ADD or plain.result not in add.inputs:
        return None
    other = add.inputs[1 - add.inputs.index(plain.result)]
    if buffers[other].shape != buffers[plain.result].shape:
        return None
    return replace(
        plain, nodes=body[:2], result=add.outputs[0], epilogue=Epilogue.RESIDUAL, extra=other
    )


def _gated(products: list[Node], body: Sequence[Node], _: object) -> Projection | None:
    matrices = {node.outputs[0]: node.inputs[1] for node in products}
    if len(products) != 2 or len(body) < 3 or (gated := body[2]).op is not OpType.SWIGLU:
        return None
    if set(gated.inputs) != matrices.keys():
        return None
    ordered = [matrices[name] for name in gated.inputs]
    return Projection(body[:3], products[0].inputs[0], ordered, gated.outputs[0], Epilogue.GATED)


def _qkv(
    products: list[Node], body: Sequence[Node], buffers: Mapping[str, Buffer]
) -> Projection | None:
    ropes = {node.inputs[0]: node for node in body[3:7] if node.op is OpType.ROPE}
    writes = {
        node.inputs[0]: node.outputs[0] for node in body[3:7] if node.op is OpType.KV_CACHE_WRITE
    }
    if (len(products), len(ropes), len(writes)) != (3, 2, 2):
        return None
    q, k, v = (node.outputs[0] for node in products)
    if ropes.keys() != {q, k} or writes.keys() != {ropes[k].outputs[0], v}:
        return None
    caches = writes[ropes[k].outputs[0]], writes[v]
    rotations = {(rope.inputs[1], params_of(rope)["style"]) for rope in ropes.values()}
    if len(rotations) > 1 or caches[0] == caches[1] or buffers[k].shape != buffers[v].shape:
        return None
    frequencies, style = rotations.pop()
    return Projection(
        body[:7],
        products[0].inputs[0],
        [node.inputs[1] for node in products],
        ropes[q].outputs[0],
        Epilogue.QKV,
        frequencies,
        caches,
        halves=style == "halves",
    )
