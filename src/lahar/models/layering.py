"""Divides a graph that has no layers into some, for placing, pins and reports."""

import numpy as np

from lahar.protocol.graph import BufferKind, Graph, OpType

_HEAVY = (OpType.BATCHED_MATMUL, OpType.CONV)
# In heavy nodes. A residual block or a transformer's layer has no more.
_REACH = 4


def assign_layers(graph: Graph) -> None:
    """A layer begins at a heavy node before which no more buffers cross than at any nearby."""
    nodes, buffers = graph.nodes, graph.buffers
    last_read = {name: node.id for node in nodes for name in node.inputs}
    changes = np.zeros(len(nodes) + 1, int)
    for node in nodes:
        if buffers[name := node.outputs[0]].kind is not BufferKind.WEIGHT and name in last_read:
            changes[node.id + 1] += 1
            changes[last_read[name] + 1] -= 1
    heavy = [node.id for node in nodes if node.op in _HEAVY]
    crossing = changes.cumsum()[heavy]
    starts = [
        id
        for at, id in enumerate(heavy[1:], 1)
        if crossing[at] <= crossing[max(1, at - _REACH) : at + _REACH + 1].min()
    ]
    for id, layer in enumerate(np.searchsorted(starts, range(len(nodes)), "right").tolist()):
        graph.set_layer_index(id, layer)
