"""Groups nodes that one kernel can do together. These are patterns of dataflow, not models.

Groups come in *waves*. Those of a wave need nothing of each other, so the GPU runs them side by
side, with no barrier between them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

from lahar.protocol.graph import Buffer, Node
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dataflow import Dataflow
from lahar.worker.kernels.gemm import finished_at
from lahar.worker.kernels.groups import Alone, Group, Projection
from lahar.worker.kernels.matrix_patterns import projections_at
from lahar.worker.kernels.row_patterns import heads_at, merged, norms_at

# How far past the earliest node a wave reaches. That bounds the work, and the memory in use.
_REACH = 32


def fuse(
    nodes: Sequence[Node],
    buffers: Mapping[str, Buffer],
    exported: Collection[str],
    fits: Callable[[Projection], bool],
) -> Iterator[Group]:
    """`nodes` are in an order that they can run in, and so are the groups."""
    flow = Dataflow(nodes, buffers, exported)
    uncredited = dict(flow.folded)
    done: set[int] = set()

    def matches(node: Node) -> Iterator[Group]:
        fitting = (found for found in projections_at(node, flow) if fits(found))
        groups: Iterator[Group] = chain(
            fitting, heads_at(node, flow), norms_at(node, flow), finished_at(node, flow)
        )
        yield from (group for group in groups if _is_sound(group))
        yield Alone([node])

    def is_ready(group: Group) -> bool:
        inside = {node.id for node in group.nodes}
        return all(id in done or id in inside for own in inside for id in flow.waits_for[own])

    def taken(group: Group) -> Group:
        for node in group.nodes:
            flow.take(node)
        if not (isinstance(group, Projection) and (norm := flow.folded.get(group.x))):
            return group
        credited = [norm] if uncredited.pop(group.x, None) else []
        (x, gain), eps = norm.inputs, float(params_of(norm)["eps"])
        return replace(group, nodes=[*credited, *group.nodes], x=x, gain=gain, eps=eps)

    while near := list(islice(flow.left.values(), _REACH)):
        # A node waits until its best match is ready, unless nothing else can run meanwhile.
        ready = (node for node in near if node.id in flow.left and flow.waits_for[node.id] <= done)
        wave = [taken(best) for node in ready if is_ready(best := next(matches(node)))]
        wave = wave or [taken(next(filter(is_ready, matches(near[0]))))]
        done.update(node.id for group in wave for node in group.nodes)
        yield from merged(wave)


def _is_sound(group: Group) -> bool:
    """It must not read from memory what it makes, nor hold both ends of a declared dependency."""
    ids, made = {node.id for node in group.nodes}, {node.outputs[0] for node in group.nodes}
    return made.isdisjoint(group.given) and all(ids.isdisjoint(n.depends_on) for n in group.nodes)
