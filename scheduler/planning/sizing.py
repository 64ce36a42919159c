"""Sizes a served model's KV pool, and any model's long steps, from the memory that is free."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import inf

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, Graph
from lahar.protocol.messages import Register
from lahar.protocol.steps import PAGE_TOKENS, Limits, pages_for
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import Demand, Footprint, limits_for
from lahar.scheduler.planning.placement import Placement, fits, spread
from lahar.scheduler.planning.pools import state_groups, states_among

RESERVED_TOKENS = 8192
"""Layers are placed so as to leave a pool this large. Only a wish for more uses slower workers."""

# Of the pages that would fit. The prefix cache fills the pool in time, and the host's memory is
# also for other programs.
_GPU_SHARE, _HOST_SHARE = 0.9, 0.25
_LONG_STEP_TOKENS = 2048


def place_to_fit(graph: Graph, demand: Demand, fleet: Fleet) -> Placement:
    """Spreads it, with the largest pool that all the workers have room for."""
    pages = demand.kv_pages or _pages(
        graph, demand, fleet.workers, lambda pages: fits(graph, _with_pages(demand, pages), fleet)
    )
    return _finished(spread(graph, _with_pages(demand, pages), fleet), demand)


def place_with_reserve(
    graph: Graph, demand: Demand, fleet: Fleet, place: Callable[[Demand], Placement | None]
) -> Placement | None:
    """Lets `place` choose with a modest pool, and grows that into what its stages leave free."""
    reserve = pages_for(max(RESERVED_TOKENS, demand.wished_context))
    pages = demand.kv_pages or min(demand.most_pages, reserve)
    fewest = demand.kv_pages or max(1, pages_for(demand.least_context))
    while not (placement := place(_with_pages(demand, pages))):
        if pages <= fewest:
            return None
        pages = max(fewest, pages // 2)
    is_sized = demand.kv_pages or placement.offloads
    return _finished(placement if is_sized else _grown(graph, demand, fleet, placement), demand)


def with_long_steps(graph: Graph, demand: Demand, fleet: Fleet, placement: Placement) -> Placement:
    """On one GPU, if they take at most half of what it has left.

    Several stages are better off with short steps, which keep them all busy.
    """
    (stage, *others), limits = placement.stages, placement.limits
    device, is_fixed = stage.worker.device, demand.step_tokens and not demand.is_step_inherited
    if others or device.uses_host_memory or placement.offloads or is_fixed or demand.takes_turns:
        return placement
    wish = replace(demand, step_tokens=None, kv_pages=limits.kv_pages, context=limits.context)
    usual = min(_LONG_STEP_TOKENS, limits.context)
    long = limits_for(graph, replace(wish, usual_step_tokens=usual), device.max_buffer_bytes)
    most_pages = state_groups(graph).most_kv_pages(long.step_tokens, device.max_buffer_bytes)
    changes = {"long_step_tokens": long.step_tokens, "window_pages": long.window_pages}
    limits = limits.model_copy(update=changes)
    used = Footprint(graph, limits, on_host=False).add(stage.nodes)
    room = fleet.rooms()[fleet.workers.index(stage.worker)]
    fits_well = used - stage.memory_bytes <= room - used and limits.kv_pages <= (most_pages or inf)
    if long.step_tokens <= limits.step_tokens or not fits_well:
        return placement
    return replace(placement, stages=[replace(stage, memory_bytes=used)], limits=limits)


def _grown(graph: Graph, demand: Demand, fleet: Fleet, placement: Placement) -> Placement:
    stages = placement.stages
    workers = [stage.worker for stage in stages]
    room = {worker.name: room for worker, room in zip(fleet.workers, fleet.rooms(), strict=True)}
    max_buffer_bytes = min(worker.device.max_buffer_bytes for worker in workers)
    # A longer context can only make steps larger, so these limits have the most scratch memory.
    roomiest = limits_for(graph, replace(demand, kv_pages=1), max_buffer_bytes)
    states = [states_among(graph, stage.reads) for stage in stages]
    without_state = [
        Footprint(graph, roomiest, stage.worker.device.is_host).add(stage.nodes)
        - _state_bytes(own, roomiest)
        for stage, own in zip(stages, states, strict=True)
    ]

    def limits(pages: int) -> Limits:
        return limits_for(graph, _with_pages(demand, pages), max_buffer_bytes)

    def memory(pages: int) -> list[int]:
        sized = limits(pages)
        return [n + _state_bytes(own, sized) for n, own in zip(without_state, states, strict=True)]

    def has_room(pages: int) -> bool:
        return all(used <= room[w.name] for w, used in zip(workers, memory(pages), strict=True))

    if (pages := _pages(graph, demand, workers, has_room)) <= placement.limits.kv_pages:
        return placement
    grown = [replace(s, memory_bytes=used) for s, used in zip(stages, memory(pages), strict=True)]
    return replace(placement, stages=grown, limits=limits(pages))


def _state_bytes(states: Iterable[Buffer], limits: Limits) -> int:
    return sum(state.nbytes(limits.extents_of(state)) for state in states)


def _pages(
    graph: Graph, demand: Demand, workers: Sequence[Register], has_room: Callable[[int], bool]
) -> int:
    on_host = any(w.device.uses_host_memory and w.max_memory is None for w in workers)
    share = _HOST_SHARE if on_host else _GPU_SHARE
    max_buffer_bytes = min(worker.device.max_buffer_bytes for worker in workers)
    step_tokens = limits_for(graph, demand, max_buffer_bytes).step_tokens
    wanted = demand.most_pages
    wanted = min(wanted, state_groups(graph).most_kv_pages(step_tokens, max_buffer_bytes) or wanted)
    fitting = bisect_left(range(1, int(wanted / share) + 3), True, key=lambda n: not has_room(n))
    needed = min(fitting, pages_for(demand.wished_context))
    return max(1, min(wanted, max(needed, int(fitting * share))))


def _with_pages(demand: Demand, pages: int) -> Demand:
    return replace(demand, kv_pages=pages, context=min(demand.context, pages * PAGE_TOKENS))


def _finished(placement: Placement, demand: Demand) -> Placement:
    """No more than the demand's sequences run at once."""
    limits = placement.limits
    if limits.context < demand.least_context:
        raise LaharError(
            f"the KV cache holds {limits.context:,} tokens, too few for a context of "
            f"{demand.least_context:,}; lower the context, or add memory or workers"
        )
    return replace(placement, limits=limits.model_copy(update={"max_running": demand.sequences}))
