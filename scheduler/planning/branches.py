"""Puts a graph's independent branches on different workers, so that they run at the same time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from lahar.protocol.graph import BufferKind, Graph
from lahar.scheduler.planning.batches import batches_of
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import Demand, Footprint, limits_for
from lahar.scheduler.planning.placement import Placement, assemble

# A fork costs hops, so it must take this share off the whole graph's work.
_WORTHWHILE = 0.1
_FLOPS_PER_BYTE = 8
_MAX_DEPTH = 8

_Nodes: TypeAlias = list[int]
"""Ids, in topological order."""


def place_branches(graph: Graph, demand: Demand, fleet: Fleet) -> Placement | None:
    """None if no fork is worth its hops, or a worker would run out of memory."""
    has_state = any(buffer.kind is BufferKind.STATE for buffer in graph.buffers.values())
    if len(fleet.workers) < 2 or demand.is_served or has_state:
        return None
    if any(node.requires_host_sync for node in graph.nodes):
        return None
    limits = limits_for(graph, demand, min(w.device.max_buffer_bytes for w in fleet.workers))
    costs = (graph.cost(n.id, {"tokens": 1, "sampled": 1, "slots": 0}) for n in graph.nodes)
    forks = _Forks(graph.dependencies(), [c.total_bytes + c.flops / _FLOPS_PER_BYTE for c in costs])
    stages = list(forks.divide(graph.topological_order(), range(len(fleet.workers))))
    if len(stages) == 1:
        return None
    parts, taken, rooms = [], Counter[int](), fleet.rooms()
    for number, ids in stages:
        worker, nodes = fleet.workers[number], [graph.nodes[id] for id in ids]
        memory_bytes = Footprint(graph, limits, worker.device.is_host).add(nodes)
        parts.append((worker, batches_of(nodes), memory_bytes))
        taken[number] += memory_bytes
    fits = all(total <= rooms[number] for number, total in taken.items())
    return assemble(graph, parts, limits, fleet) if fits else None


class _Forks:
    def __init__(self, dependencies: Sequence[Sequence[int]], work: Sequence[float]) -> None:
        self._dependencies = dependencies
        self._work = work
        self._least_gain = _WORTHWHILE * sum(work)

    def divide(
        self, nodes: _Nodes, workers: Sequence[int], depth: int = 0
    ) -> Iterator[tuple[int, _Nodes]]:
        """Stages in an order that they can run in, each with its worker."""
        serial: _Nodes = []
        for part in self._series(nodes) if len(workers) > 1 and depth < _MAX_DEPTH else [nodes]:
            lanes = self._lanes(part, len(workers))
            if sum(map(self._sum, lanes[1:])) <= self._least_gain:
                serial += part
                continue
            if serial:
                yield workers[0], serial
                serial = []
            for lane, team in zip(lanes, self._teams(lanes, workers), strict=True):
                yield from self.divide(lane, team, depth + 1)
        if serial:
            yield workers[0], serial

    def _series(self, nodes: _Nodes) -> Iterator[_Nodes]:
        """Cuts at each node that every other node either precedes or follows."""
        place = {id: at for at, id in enumerate(nodes)}
        before = {id: [d for d in self._dependencies[id] if d in place] for id in nodes}
        after = defaultdict(list)
        for id in nodes:
            for earlier in before[id]:
                after[earlier].append(id)
        joints = _funnels(nodes, before) & _funnels(nodes[::-1], after)
        return (list(run) for _, run in groupby(nodes, lambda id: id if id in joints else None))

    def _lanes(self, nodes: _Nodes, most: int) -> list[_Nodes]:
        """Its unconnected parts, packed into lanes of even work. The fullest comes first."""
        leader = {id: id for id in nodes}

        def find(id: int) -> int:
            while leader[id] != id:
                leader[id] = leader[leader[id]]
                id = leader[id]
            return id

        for id in nodes:
            for earlier in filter(leader.__contains__, self._dependencies[id]):
                leader[find(earlier)] = find(id)
        parts = defaultdict(list)
        for id in nodes:
            parts[find(id)].append(id)
        lanes: list[_Nodes] = [[] for _ in range(min(most, len(parts)))]
        loads = [0.0] * len(lanes)
        for part in sorted(parts.values(), key=self._sum, reverse=True):
            emptiest = loads.index(min(loads))
            lanes[emptiest] += part
            loads[emptiest] += self._sum(part)
        return sorted(filter(None, lanes), key=self._sum, reverse=True)

    def _teams(self, lanes: list[_Nodes], workers: Sequence[int]) -> list[list[int]]:
        teams, loads = [[worker] for worker in workers[: len(lanes)]], list(map(self._sum, lanes))
        for worker in workers[len(lanes) :]:
            teams[max(range(len(teams)), key=lambda n: loads[n] / len(teams[n]))].append(worker)
        return teams

    def _sum(self, nodes: _Nodes) -> float:
        return sum(self._work[id] for id in nodes)


def _funnels(nodes: _Nodes, before: dict[int, list[int]]) -> set[int]:
    """The nodes that every earlier one leads to."""
    loose_ends: set[int] = set()
    found = set()
    for id in nodes:
        loose_ends.difference_update(before[id])
        if not loose_ends:
            found.add(id)
        loose_ends.add(id)
    return found
