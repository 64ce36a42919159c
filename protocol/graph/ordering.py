"""Which nodes wait for which, and an order that honours it."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, BufferKind
from lahar.protocol.graph.nodes import Edge, Node

_MAX_CYCLE_SHOWN = 20


def dependencies(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> list[list[int]]:
    """Each node's declared dependencies, then those that its buffers imply.

    A node follows the producer of each input. State is written many times, so its readers and
    writers keep the order in which they were added.
    """
    state = {name for name, buffer in buffers.items() if buffer.kind is BufferKind.STATE}
    writer = {name: node.id for node in nodes for name in node.outputs if name not in state}
    readers: dict[str, list[int]] = defaultdict(list)
    found = []
    for node in nodes:
        waits = [*node.depends_on, *(writer[name] for name in node.inputs if name in writer)]
        for name in node.inputs:
            if name in state and name in node.outputs:
                waits += readers.pop(name, [])
                writer[name] = node.id
            elif name in state:
                readers[name].append(node.id)
        found.append(list(dict.fromkeys(waits)))
    return found


def edges(waits_for: Sequence[Sequence[int]]) -> list[Edge]:
    return [
        Edge(from_id=dependency, to_id=node_id)
        for node_id, waits in enumerate(waits_for)
        for dependency in waits
    ]


def topological_order(nodes: Sequence[Node], waits_for: Sequence[Sequence[int]]) -> list[int]:
    """Kahn's algorithm with a FIFO queue, by ascending id."""
    dependents: list[list[int]] = [[] for _ in nodes]
    for node_id, waits in enumerate(waits_for):
        for dependency in waits:
            dependents[dependency].append(node_id)
    unmet = [len(waits) for waits in waits_for]
    ready = deque(node_id for node_id, count in enumerate(unmet) if not count)
    order = []
    while ready:
        order.append(ready.popleft())
        for dependent in dependents[order[-1]]:
            unmet[dependent] -= 1
            if not unmet[dependent]:
                ready.append(dependent)
    if len(order) < len(nodes):
        names = [repr(nodes[node_id].name) for node_id in _a_cycle(waits_for, unmet)]
        shown = names if len(names) <= _MAX_CYCLE_SHOWN else [*names[:_MAX_CYCLE_SHOWN], "..."]
        raise GraphError(f"the graph has a cycle: {' -> '.join([*shown, names[0]])}")
    return order


def _a_cycle(waits_for: Sequence[Sequence[int]], unmet: Sequence[int]) -> list[int]:
    # Every node that never became ready waits for another such node.
    node_id = next(node_id for node_id, count in enumerate(unmet) if count)
    visited: dict[int, int] = {}
    while node_id not in visited:
        visited[node_id] = len(visited)
        node_id = next(dependency for dependency in waits_for[node_id] if unmet[dependency])
    return list(visited)[visited[node_id] :][::-1]
