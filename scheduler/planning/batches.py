"""Node batches, and the units of them that must stay on one worker."""

from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import groupby
from typing import TypeAlias

from lahar.protocol.graph import BufferKind, Graph, Node

Nodes: TypeAlias = Sequence[Node]
"""Consecutive nodes, in topological order, with one domain and one layer."""

Unit: TypeAlias = list[Nodes]


def node_batches(graph: Graph) -> list[Nodes]:
    """A node that is ready early waits for its layer's turn, so that layers stay in one piece."""
    nodes, rank = graph.nodes, {id: at for at, id in enumerate(graph.topological_order())}
    sorter = TopologicalSorter(dict(enumerate(graph.dependencies())))
    sorter.prepare()
    ready: list[tuple[int, int, int]] = []
    ordered = []
    while sorter:
        for id in sorter.get_ready():
            heappush(
                ready, (-1 if (layer := nodes[id].layer_index) is None else layer, rank[id], id)
            )
        ordered.append(nodes[heappop(ready)[-1]])
        sorter.done(ordered[-1].id)
    return batches_of(ordered)


def batches_of(ordered: Iterable[Node]) -> list[Nodes]:
    return [list(nodes) for _, nodes in groupby(ordered, lambda n: (n.domain, n.layer_index))]


def units_of(graph: Graph, batches: Sequence[Nodes], workers: int) -> list[Unit]:
    """Joins the batches between the first and last use of a state, which has a single home."""
    uses = [
        {
            name
            for node in batch
            for name in node.inputs
            if graph.buffers[name].kind is BufferKind.STATE
        }
        for batch in batches
    ]
    last_use = {name: index for index, names in enumerate(uses) for name in names}
    units: list[Unit] = []
    reach = -1
    for index, batch in enumerate(batches):
        if index > reach:
            units.append([])
        units[-1].append(batch)
        reach = max([reach, *(last_use[name] for name in uses[index])])
    return _with_ends_attached(units, workers)


def _with_ends_attached(units: list[Unit], workers: int) -> list[Unit]:
    """An embedding or an output head is not worth a worker while there are layers to go round."""
    layered = [
        index for index, unit in enumerate(units) if any(b[0].layer_index is not None for b in unit)
    ]
    if len(layered) < max(workers, 2):
        return units
    first, last = layered[0], layered[-1]
    head = [batch for unit in units[: first + 1] for batch in unit]
    tail = [batch for unit in units[last:] for batch in unit]
    return [head, *units[first + 1 : last], tail]
