"""A placement, and the simplest one: over all workers, by their free memory or their speed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph, OpType
from lahar.protocol.graph.general_signatures import GENERAL_SIGNATURES
from lahar.protocol.messages import Route
from lahar.protocol.steps import Limits
from lahar.scheduler.planning.batches import Unit, node_batches, units_of
from lahar.scheduler.planning.costs import roofline_ns
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import Demand, Footprint, limits_for
from lahar.scheduler.planning.stages import Part, StagePlan, wire_stages
from lahar.scheduler.reports.units import counted, size

# Bisection on the fullest worker's share stops at this relative precision.
_PRECISION = 1e-3


@dataclass(frozen=True)
class Placement:
    stages: Sequence[StagePlan]
    limits: Limits
    feed: Route | None = None
    """From the stage that samples to the one that embeds."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """Why each other worker has no stage."""
    choice: str | None = None
    """Why it does or does not use the host's memory, if it had the choice."""

    @property
    def offloads(self) -> bool:
        return any(stage.offloading for stage in self.stages)

    @property
    def devices(self) -> int:
        """How many stages can work at once."""
        return len({stage.worker.device.uuid for stage in self.stages})


class TooBig(LaharError):
    def __init__(self, name: str, facts: str) -> None:
        super().__init__(
            f"{name} does not fit in memory: {facts}. "
            "Add a worker, raise max_memory, lower the context, or use a smaller quantisation"
        )
        self.facts = facts


def assemble(graph: Graph, parts: Sequence[Part], limits: Limits, fleet: Fleet) -> Placement:
    stages = wire_stages(graph, parts, fleet)
    first_with = {node.op: stage for stage in reversed(stages) for node in stage.nodes}
    feed = None
    if (sampler := first_with.get(OpType.SAMPLE)) and (reader := first_with.get(OpType.EMBED)):
        address = fleet.address(sampler.worker.name, reader.worker.name)
        feed = Route(stage=reader.index, address=address, buffers=())
    return Placement(stages, limits, feed)


def spread(graph: Graph, demand: Demand, fleet: Fleet) -> Placement:
    """Every worker with room gets a stage, while the batches last."""
    filler = _Filler(graph, demand, fleet)
    leaves_some = filler.fill(1, True) is not None
    if (best := filler.fill(1, leaves_some)) is None:
        raise too_big(graph, filler.limits, fleet)
    low, high = 0.0, 1.0
    while len(fleet.workers) > 1 and high - low > _PRECISION * high > _PRECISION**5:
        middle = (low + high) / 2
        if found := filler.fill(middle, leaves_some):
            best, high = found, middle
        else:
            low = middle
    return assemble(graph, best, filler.limits, fleet)


def fits(graph: Graph, demand: Demand, fleet: Fleet) -> bool:
    """Whether `spread` would find room."""
    filler = _Filler(graph, demand, fleet)
    return bool(filler.fill(1, False) or filler.fill(1, True))


class _Filler:
    def __init__(self, graph: Graph, demand: Demand, fleet: Fleet) -> None:
        workers = fleet.workers
        self.limits = limits_for(graph, demand, min(w.device.max_buffer_bytes for w in workers))
        self._graph = graph
        self._units = units_of(graph, node_batches(graph), len(workers))
        self._offers = list(zip(workers, fleet.rooms(), strict=True))
        self._shares = None
        # A language model's time follows its bytes. That of other graphs need not.
        if any(node.cost or node.op in GENERAL_SIGNATURES for node in graph.nodes):
            nodes = [[node for batch in unit for node in batch] for unit in self._units]
            times = np.array([[roofline_ns(graph, own, w) for own in nodes] for w in workers])
            self._shares = times / max(1, times.sum(axis=1).max())

    def fill(self, share: float, leaves_some: bool) -> list[Part] | None:
        """Gives each worker in turn the units that fit in `share` of its room, or else of the time.

        With `leaves_some`, one unit is held back for each later worker.
        """
        filled: list[Part] = []
        units, taken = self._units, 0
        for index, (worker, room) in enumerate(self._offers):
            footprint = Footprint(self._graph, self.limits, worker.device.is_host)
            held_back = len(self._offers) - 1 - index if leaves_some else 0
            stage: Unit = []
            stage_bytes, first = 0, taken
            for unit in units[taken : max(taken + 1, len(units) - held_back)]:
                total = footprint.add(node for batch in unit for node in batch)
                # A stage's first unit may exceed the share, so that a small worker is not skipped.
                if self._shares is None:
                    is_over = total > share * room
                else:
                    is_over = share < 1 and self._shares[index, first : taken + 1].sum() > share
                if total > room or (stage and is_over):
                    break
                stage += unit
                stage_bytes = total
                taken += 1
            if stage:
                filled.append((worker, stage, stage_bytes))
        return filled if taken == len(units) else None


def too_big(graph: Graph, limits: Limits, fleet: Fleet) -> TooBig:
    workers = fleet.workers
    needed = Footprint(graph, limits, all(w.device.is_host for w in workers)).add(graph.nodes)
    context = f" at a context of {limits.context:,}" if limits.kv_pages else ""
    each = ", ".join(f"{w.name} {size(n)}" for w, n in zip(workers, fleet.rooms(), strict=True))
    host = sum(fleet.host_rooms())
    return TooBig(
        graph.name,
        f"it needs about {size(needed)}{context}, in whole layers, and the free memory of "
        f"{counted(len(workers), 'worker')} is: {each}"
        + (f"; {size(host)} of host memory does not make up for that" if host else ""),
    )
