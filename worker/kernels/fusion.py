"""Finds runs of nodes that one matrix kernel can do together. These are patterns, not models."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.projection import Epilogue, Heads, Projection

_MATMULS = (OpType.MATMUL, OpType.DMMV)
_LONGEST = 13

_Buffers = Mapping[str, Buffer]


def fuse(
    nodes: Sequence[Node],
    buffers: _Buffers,
    exported: Collection[str],
    fits: Callable[[Projection], bool],
) -> Iterator[Node | Projection]:
    """`nodes` in order, with each matrix op inside the longest projection that is safe."""
    readers = Counter(name for node in nodes for name in node.inputs)

    def is_safe(chain: Sequence[Projection]) -> bool:
        covered = [node for found in chain for node in found.nodes]
        ids, made = {node.id for node in covered}, {node.outputs[0] for node in covered}
        inside = Counter(name for node in covered for name in node.inputs)
        vanishing = made.difference(*(found.written for found in chain))
        return (
            all(name not in exported and inside[name] == readers[name] for name in vanishing)
            and all(made.isdisjoint(found.given) and fits(found) for found in chain)
            and vanishing.isdisjoint(found.logits for found in chain)
            and all(ids.isdisjoint(node.depends_on) for node in covered)
        )

    index = 0
    while index < len(nodes):
        chain = next(filter(is_safe, _chains(nodes[index : index + _LONGEST], buffers)), ())
        yield from chain if chain else nodes[index : index + 1]
        index += sum(len(found.nodes) for found in chain) or 1


def _chains(nodes: Sequence[Node], buffers: _Buffers) -> Iterator[Sequence[Projection]]:
    """Whatever matches at the start of `nodes`, longest first.

    A router and its experts make a chain of two, in which each applies the norm for itself.
    """
    norm, *body = nodes
    if not (norm.op is OpType.RMS_NORM_MUL and len({buffers[n].width for n in norm.inputs}) == 1):
        yield from ([found] for found in _projections(nodes, buffers))
        return
    (source, gain), eps = norm.inputs, float(params_of(norm)["eps"])

    def normed(rest: Sequence[Node]) -> Iterator[Projection]:
        for found in _projections(rest, buffers) if rest else ():
            if found.x == norm.outputs[0] and not found.gathers:
                yield replace(found, x=source, gain=gain, eps=eps)

    for found in normed(body):
        first = replace(found, nodes=[norm, *found.nodes])
        after = normed(body[len(found.nodes) :])
        yield from ([first, gate] for gate in after if gate.logits == found.result)
        yield [first]


def _projections(nodes: Sequence[Node], buffers: _Buffers) -> Iterator[Projection]:
    first = nodes[0]
    if first.op is OpType.MOE_GATE:
        yield _experts(first)
    elif first.op is OpType.SOFTMAX_TOPK:
        if not (_follows(nodes[1:], OpType.MOE_GATE) and nodes[1].inputs[1] == first.outputs[0]):
            return
        if buffers[nodes[1].inputs[2]].shape[0] == buffers[first.inputs[0]].width:
            over_all = params_of(first)["over"] == "all"
            yield replace(
                _experts(nodes[1]), nodes=nodes[:2], logits=first.inputs[0], over_all=over_all
            )
    elif first.op is OpType.MOE_GATHER:
        x, routes, down = first.inputs
        plain = Projection([first], x, [down], first.outputs[0], routes=routes, gathers=True)
        yield from _with_residual(plain, nodes, buffers)
    elif first.op in _MATMULS:
        x, matrix = first.inputs
        products = list(takewhile(lambda n: n.op in _MATMULS and n.inputs[0] == x, nodes[:3]))
        yield from _qkv(products, nodes, buffers)
        yield from _gated(products, nodes)
        yield from _with_residual(
            Projection([first], x, [matrix], first.outputs[0]), nodes, buffers
        )


def _follows(nodes: Sequence[Node], *ops: OpType) -> bool:
    return tuple(node.op for node in nodes[: len(ops)]) == ops


def _experts(gate: Node) -> Projection:
    x, routes, *stacks = gate.inputs
    return Projection([gate], x, stacks, gate.outputs[0], Epilogue.GATED, routes=routes)


def _with_residual(
    plain: Projection, nodes: Sequence[Node], buffers: _Buffers
) -> Iterator[Projection]:
    if _follows(nodes[1:], OpType.ADD) and plain.result in (add := nodes[1]).inputs:
        other = add.inputs[1 - add.inputs.index(plain.result)]
        if buffers[other].shape == buffers[plain.result].shape:
            result, epilogue = add.outputs[0], Epilogue.RESIDUAL
            yield replace(plain, nodes=nodes[:2], result=result, epilogue=epilogue, extra=other)
    yield plain


def _gated(products: list[Node], nodes: Sequence[Node]) -> Iterator[Projection]:
    matrices = {node.outputs[0]: node.inputs[1] for node in products}
    if len(products) != 2 or len(nodes) < 3 or set((gated := nodes[2]).inputs) != matrices.keys():
        return
    if gated.op in (OpType.SWIGLU, OpType.GEGLU):
        x, ordered = products[0].inputs[0], [matrices[name] for name in gated.inputs]
        gelu = gated.op is OpType.GEGLU
        yield Projection(nodes[:3], x, ordered, gated.outputs[0], Epilogue.GATED, gelu=gelu)


def _qkv(products: list[Node], nodes: Sequence[Node], buffers: _Buffers) -> Iterator[Projection]:
    parts, taken = [node.outputs[0] for node in products], 3
    if len(parts) != 3 or buffers[parts[1]].shape != buffers[parts[2]].shape:
        return

    def take(op: OpType, first: int, end: int, window: int = 0) -> list[Node]:
        """A node for each of these parts, from those that come next, or none at all."""
        nonlocal taken
        near = nodes[taken : taken + (window or end - first)]
        by_part = {node.inputs[0]: node for node in near if node.op is op}
        if by_part.keys() != set(parts[first:end]):
            return []
        found = [by_part[name] for name in parts[first:end]]
        parts[first:end] = [node.outputs[0] for node in found]
        taken += 0 if window else len(found)
        return found

    biases = [node.inputs[1] for node in take(OpType.ADD, 0, 3)]
    norms = take(OpType.RMS_NORM_MUL, 0, 2)
    # The two rotations and the two writes may come in any order.
    ropes = take(OpType.ROPE, 0, 2, window=4)
    rotations = {(rope.inputs[1], params_of(rope)["style"]) for rope in ropes}
    if len(rotations) != 1 or any(len(buffers[name].shape) != 1 for name in biases):
        return
    frequencies, style = rotations.pop()
    gains, eps = [norm.inputs[1] for norm in norms], {params_of(norm)["eps"] for norm in norms}
    if len(eps) > 1 or any(buffers[gain].width != 2 * buffers[frequencies].width for gain in gains):
        return
    uncached = Projection(
        nodes[: taken + 2],
        products[0].inputs[0],
        [node.inputs[1] for node in products],
        parts[0],
        Epilogue.QKV,
        frequencies,
        keys_and_values=parts[1:],
        halves=style == "halves",
        heads=Heads(biases, gains, float(min(eps, default=0))) if biases or gains else None,
    )
    if take(OpType.KV_CACHE_WRITE, 1, 3, window=4) and parts[1] != parts[2]:
        yield replace(uncached, nodes=nodes[: taken + 4], keys_and_values=parts[1:])
    if _follows(nodes[taken:], OpType.ROPE, OpType.ROPE):
        yield uncached
