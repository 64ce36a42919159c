"""Splits a graph over the workers, in proportion to the memory that each has free."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.messages import Register
from lahar.protocol.steps import Limits
from lahar.scheduler.planning.batches import Unit, node_batches, units_of
from lahar.scheduler.planning.memory import Demand, Footprint, limits_for
from lahar.scheduler.planning.stages import StagePlan, wire_stages
from lahar.scheduler.reports.units import counted, size

# Bisection on the fullest worker's share stops at this relative precision.
_PRECISION = 1e-3


@dataclass(frozen=True)
class Placement:
    stages: Sequence[StagePlan]
    limits: Limits

    @property
    def devices(self) -> int:
        """How many stages can work at once."""
        return len({stage.worker.device.uuid for stage in self.stages})


def free_bytes(workers: Sequence[Register], used_bytes: Mapping[str, int]) -> list[int]:
    """What each worker may still take. Those on one device share what is left of it."""
    sharers = Counter(worker.device.uuid for worker in workers)
    left: Counter[str] = Counter()
    for worker in workers:
        left[worker.device.uuid] = max(left[worker.device.uuid], worker.device.free_bytes)
    for worker in workers:
        left[worker.device.uuid] -= used_bytes.get(worker.name, 0)

    def room(worker: Register) -> int:
        share = left[worker.device.uuid] // sharers[worker.device.uuid]
        if worker.max_memory is None:
            return share
        return min(share, worker.max_memory - used_bytes.get(worker.name, 0))

    return [max(0, room(worker)) for worker in workers]


def place(
    graph: Graph,
    demand: Demand,
    workers: Sequence[Register],
    used_bytes: Mapping[str, int],
    *,
    balanced: bool = True,
) -> Placement:
    """`graph` must be valid. Every worker with room gets a stage, while the batches last."""
    if any(node.op.value == "custom" for node in graph.nodes):
        workers = [worker for worker in workers if worker.runs_custom]
        if not workers:
            raise LaharError(
                f"{graph.name} has a custom node, which only a Vulkan worker that allows them "
                "runs; set allow_custom_kernels, or --allow-custom-kernels"
            )
    limits = limits_for(graph, demand, min(w.device.max_buffer_bytes for w in workers))
    units = units_of(graph, node_batches(graph), len(workers))
    rooms = free_bytes(workers, used_bytes)

    def fill(share: float, spread: bool) -> list[tuple[Register, Unit, int]] | None:
        """Gives each worker in turn the units that fit in `share` of its room."""
        filled, taken = [], 0
        for index, (worker, room) in enumerate(zip(workers, rooms, strict=True)):
            footprint = Footprint(graph, limits, worker.device.is_host)
            held_back = len(workers) - 1 - index if spread else 0
            stage: Unit = []
            stage_bytes = 0
            for unit in units[taken : max(taken + 1, len(units) - held_back)]:
                total = footprint.add(node for batch in unit for node in batch)
                # A stage's first unit may exceed the share, so that a small worker is not skipped.
                if total > (share * room if stage else room):
                    break
                stage += unit
                stage_bytes = total
                taken += 1
            if stage:
                filled.append((worker, stage, stage_bytes))
        return filled if taken == len(units) else None

    spread = fill(1, True) is not None
    if (best := fill(1, spread)) is None:
        raise _too_big(graph, limits, workers, rooms)
    low, high = 0.0, 1.0
    while balanced and len(workers) > 1 and high - low > _PRECISION * high > _PRECISION**5:
        middle = (low + high) / 2
        if found := fill(middle, spread):
            best, high = found, middle
        else:
            low = middle
    return Placement(wire_stages(graph, best), limits)


def _too_big(
    graph: Graph, limits: Limits, workers: Sequence[Register], rooms: list[int]
) -> LaharError:
    on_host = all(worker.device.is_host for worker in workers)
    needed = Footprint(graph, limits, on_host).add(graph.nodes)
    context = f" at a context of {limits.context:,}" if limits.kv_pages else ""
    each = ", ".join(f"{w.name} {size(room)}" for w, room in zip(workers, rooms, strict=True))
    return LaharError(
        f"{graph.name} does not fit in memory: it needs about {size(needed)}{context}, in whole "
        f"layers, and the free memory of {counted(len(workers), 'worker')} is: {each}. "
        "Add a worker, raise max_memory, lower the context, or use a smaller quantisation"
    )
