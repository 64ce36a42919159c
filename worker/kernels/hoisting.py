"""Moves `select_rows` ahead of the nodes before it that treat each token alone.

In a language model those are the last layer's feed-forward block, which a prompt then runs for one
token and not for hundreds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.worker.kernels.dataflow import MATMULS
from lahar.worker.kernels.dispatch import SampledOnly
from lahar.worker.kernels.matrix_patterns import TOPKS

_PRODUCTS = {*MATMULS, OpType.MOE_GATE, OpType.MOE_GATHER}
_GATES = {OpType.SWIGLU, OpType.GEGLU, OpType.SIGMOID_MUL}
_ROW_BY_ROW = {*_PRODUCTS, *_GATES, *TOPKS, OpType.RMS_NORM_MUL, OpType.ADD, OpType.MUL}


class Hoisted(NamedTuple):
    nodes: list[Node]
    buffers: dict[str, Buffer]
    """Those that it adds."""
    lost: frozenset[str]
    """The graph's buffers that are no longer computed."""


def hoisted(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> Hoisted | None:
    select = next((node for node in nodes if node.op is OpType.SELECT_ROWS), None)
    if not (select and (found := _tail(select, nodes, buffers))):
        return None
    source, tail = found
    lost = frozenset(node.outputs[0] for node in tail)
    names = {name: f"{name} (sampled)" for name in {source, *lost} - {select.inputs[0]}}
    added = {
        new: buffers[old].model_copy(
            update={"name": new, "shape": ("sampled", *buffers[old].shape[1:])}
        )
        for old, new in names.items()
    }
    names[select.inputs[0]] = select.outputs[0]

    def on_sampled(node: Node) -> Node:
        own = {"inputs": node.inputs, "outputs": node.outputs}
        renamed = {key: tuple(names.get(name, name) for name in old) for key, old in own.items()}
        return SampledOnly.model_construct(**dict(node)).model_copy(update=renamed)

    early = select.model_copy(update={"inputs": (source,), "outputs": (names[source],)})
    moved = [early, *map(on_sampled, tail)]
    others = (node for node in nodes if node.outputs[0] not in lost)
    arranged = [each for node in others for each in (moved if node is select else [node])]
    return None if added.keys() & buffers.keys() else Hoisted(arranged, added, lost)


def _tail(
    select: Node, nodes: Sequence[Node], buffers: Mapping[str, Buffer]
) -> tuple[str, list[Node]] | None:
    """The most nodes that serve only `select`, and start from one buffer. It comes with them."""
    readers: dict[str, set[int]] = defaultdict(set)
    for node in nodes:
        for name in node.inputs:
            readers[name].add(node.id)
    ordered = {id for node in nodes if node.depends_on for id in (node.id, *node.depends_on)}
    found, tail, inside, needed = None, list[Node](), {select.id}, {select.inputs[0]}
    for node in reversed(nodes if select.id not in ordered else ()):
        if (name := node.outputs[0]) not in needed:
            continue
        if node.op not in _ROW_BY_ROW or node.id in ordered or not readers[name] <= inside:
            break
        tail.insert(0, node)
        inside.add(node.id)
        needed = needed - {name} | {each for each in node.inputs if buffers[each].axis}
        if len(needed) == 1 and any(each.op in _PRODUCTS for each in tail):
            source = buffers[next(iter(needed))]
            found = (source.name, tail[:]) if source.shape == ("tokens", source.width) else found
    return found
