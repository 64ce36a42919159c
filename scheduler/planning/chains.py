"""Places a model's layers for speed: states the problem for `search`, and reads its answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import BufferKind, Graph, Node
from lahar.protocol.messages import Register
from lahar.protocol.steps import Limits
from lahar.protocol.values import Array
from lahar.scheduler.planning.batches import Unit
from lahar.scheduler.planning.costs import ns_per_work, speeds_of, turn_ns, work_of
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import span_bytes
from lahar.scheduler.planning.offloading import Amounts, Offloading, Totals, movables
from lahar.scheduler.planning.placement import Placement, assemble
from lahar.scheduler.planning.pools import largest_state_bytes
from lahar.scheduler.planning.search import Problem, Search
from lahar.scheduler.planning.stages import StagePlan
from lahar.scheduler.reports.units import figure, size

Pins = Mapping[str, tuple[int, int]]


def place_chain(
    graph: Graph,
    units: Sequence[Unit],
    limits: Limits,
    fleet: Fleet,
    streams: int | None,
    pins: Pins,
    *,
    may_offload: bool = False,
) -> Placement | None:
    """For the throughput of `streams`, or else for latency. None if no chain works."""
    workers, nodes = fleet.workers, [[node for batch in unit for node in batch] for unit in units]
    kinds = {worker.device.is_host for worker in workers}
    memory = {is_host: span_bytes(graph, limits, is_host, nodes) for is_host in kinds}
    pinned = _pinned_cuts(nodes, workers, pins)
    state_bytes = largest_state_bytes(graph, limits)
    totals = Totals.of(movable := movables(graph, nodes)) if may_offload else None
    amounts = [
        Amounts.of(totals, memory[False] - room, host_room) if totals and host_room else None
        for room, host_room in zip(fleet.rooms(), fleet.host_rooms(), strict=True)
    ]
    fetch_ns = [
        each.fetched_bytes(streams or 1) / worker.device.bus_gbps if each else 0.0
        for worker, each in zip(workers, amounts, strict=True)
    ]
    fits = [
        _allowed(number, pinned, len(units))
        & (own.fits if (own := amounts[number]) else memory[worker.device.is_host] <= room)
        & (state_bytes <= worker.device.max_buffer_bytes)
        for number, (worker, room) in enumerate(zip(workers, fleet.rooms(), strict=True))
    ]
    problem = _problem(graph, nodes, fleet, streams)
    search = Search(replace(problem, fits=fits, pins=pinned, fetch_ns=fetch_ns))
    if not (chain := search.run()).order:
        return None
    parts = [
        (
            workers[number],
            [batch for unit in units[first:last] for batch in unit],
            int(memory[workers[number].device.is_host][first, last]),
        )
        for number, first, last in zip(chain.order, chain.cuts, chain.cuts[1:], strict=False)
    ]

    def why_unused(number: int, worker: Register, room: int) -> str:
        if state_bytes > worker.device.max_buffer_bytes:
            return f"its device cannot bind one layer's KV cache, of {size(state_bytes)}"
        if not search.capacity[number]:
            has_free = _allowed(number, pinned, len(units)).any()
            return (
                f"its {size(room)} of free memory holds no layer"
                if has_free
                else "every layer is pinned"
            )
        if (with_ns := search.best_with[number]) < math.inf:
            if with_ns < 1.005 * chain.round_ns:
                return "no plan with it is faster"
            rates = (figure((streams or 1) * 1e9 / ns) for ns in (with_ns, chain.round_ns))
            return "the best plan with it gives {} tokens a second, against {}".format(*rates)
        missing = fleet.missing_links(worker.name)
        return str(missing[0]) if missing else "no plan has a place for it"

    unused = {
        worker.name: why_unused(number, worker, room)
        for number, (worker, room) in enumerate(zip(workers, fleet.rooms(), strict=True))
        if number not in chain.order
    }
    placement = assemble(graph, parts, limits, fleet)

    def offloaded(stage: StagePlan, number: int, first: int, last: int) -> StagePlan:
        own, bus_gbps = amounts[number], stage.worker.device.bus_gbps
        if not (
            own and (found := Offloading.of(movable[first:last], own.at(first, last), bus_gbps))
        ):
            return stage
        return replace(stage, offloading=found, memory_bytes=stage.memory_bytes - found.freed_bytes)

    stages = [*map(offloaded, placement.stages, chain.order, chain.cuts, chain.cuts[1:])]
    return replace(placement, stages=stages, unused=unused)


def predict(graph: Graph, placement: Placement, fleet: Fleet, streams: int | None = None) -> float:
    """Decoded tokens a second, of one stream or summed over `streams`."""
    stages = placement.stages
    nodes = [stage.nodes for stage in stages]
    problem = _problem(graph, nodes, replace(fleet, workers=[s.worker for s in stages]), streams)
    own_unit = [np.diag(np.arange(len(stages)) == stage.index, 1) for stage in stages]
    fetch_ns = [s.offloading.step_ns(streams or 1) if s.offloading else 0.0 for s in stages]
    chain = Search(replace(problem, fits=own_unit, fetch_ns=fetch_ns)).cut(
        tuple(range(len(stages)))
    )
    return (streams or 1) * 1e9 / chain.round_ns


def _problem(
    graph: Graph, units: Sequence[Sequence[Node]], fleet: Fleet, streams: int | None
) -> Problem:
    workers = fleet.workers
    rates = np.array([ns_per_work(worker) for worker in workers])

    def before_each_cut(tokens: int) -> Array:
        work = np.array([work_of(graph, unit, tokens, tokens) for unit in units], float)
        return np.pad((rates @ work.T).cumsum(axis=1), ((0, 0), (1, 0)))

    links = [[fleet.link(source.name, target.name) for target in workers] for source in workers]
    home = [fleet.link(worker.name, None) for worker in workers]
    return Problem(
        one_ns=(one_ns := before_each_cut(1)),
        all_ns=before_each_cut(streams) if streams else one_ns,
        fits=(),
        crossing_bytes=_crossing_bytes(graph, units),
        handover_ns=[speeds_of(worker).handover_ns for worker in workers],
        latency_ns=np.array([[to.latency_ns if to else np.inf for to in row] for row in links])
        + [[turn_ns(a, b) for b in workers] for a in workers],
        ns_per_byte=np.array([[1 / to.gbps if to else 0.0 for to in row] for row in links]),
        scheduler_ns=[2 * link.latency_ns if link else 0 for link in home],
        devices=[worker.device.uuid for worker in workers],
        streams=streams,
    )


def _crossing_bytes(graph: Graph, units: Sequence[Sequence[Node]]) -> Array:
    last_read = {name: at for at, unit in enumerate(units) for n in unit for name in n.inputs}
    crossing = np.zeros(len(units) + 1)
    for at, unit in enumerate(units):
        for made in (graph.buffers[node.outputs[0]] for node in unit):
            if made.kind is not BufferKind.STATE:
                cuts = slice(at + 1, last_read.get(made.name, at) + 1)
                crossing[cuts] += made.nbytes({"tokens": 1, "sampled": 1})
    return crossing


def _pinned_cuts(
    units: Sequence[Sequence[Node]], workers: Sequence[Register], pins: Pins
) -> dict[int, tuple[int, int]]:
    """The pins of absent workers lapse."""
    home = {node.layer_index: at for at, unit in enumerate(units) for node in unit}
    for name, layers in pins.items():
        if not home.keys() >= set(layers):
            last = max((layer for layer in home if layer is not None), default=0)
            raise LaharError(
                f"worker {name!r} is pinned to layers {layers[0]} to {layers[1]}, but the model's "
                f"are 0 to {last}"
            )
    return {
        number: (home[pins[worker.name][0]], home[pins[worker.name][1]] + 1)
        for number, worker in enumerate(workers)
        if worker.name in pins
    }


def _allowed(worker: int, pinned: Mapping[int, tuple[int, int]], units: int) -> Array:
    first, last = np.ogrid[: units + 1, : units + 1]
    if worker in pinned:
        return np.asarray((first == pinned[worker][0]) & (last == pinned[worker][1]))
    allowed = first < last
    for start, end in pinned.values():
        allowed &= (last <= start) | (first >= end)
    return np.asarray(allowed)
