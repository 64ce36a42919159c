"""Sizes a served model's KV pool from the memory that is free."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.messages import Register
from lahar.protocol.steps import PAGE_TOKENS, pages_for
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.placement import Placement, place

# Of the pages that would fit. The prefix cache fills the pool in time, and the host's memory is
# also for other programs.
_GPU_SHARE, _HOST_SHARE = 0.9, 0.25


def place_to_fit(
    graph: Graph, demand: Demand, workers: Sequence[Register], used_bytes: Mapping[str, int]
) -> Placement:
    """Lowers the demand's KV pool to what fits, and its context to the pool.

    No more than the demand's sequences run at once.
    """

    def with_pages(pages: int) -> Demand:
        return replace(demand, kv_pages=pages, context=min(demand.context, pages * PAGE_TOKENS))

    def overflows(pages: int) -> bool:
        try:
            place(graph, with_pages(pages), workers, used_bytes, balanced=False)
        except LaharError:
            return True
        return False

    pages = demand.kv_pages
    if pages is None:
        on_host = any(w.device.uses_host_memory and w.max_memory is None for w in workers)
        share = _HOST_SHARE if on_host else _GPU_SHARE
        wanted = min(demand.sequences * pages_for(demand.context), _bindable_pages(graph, workers))
        fitting = bisect_left(range(1, int(wanted / share) + 3), True, key=overflows)
        pages = max(1, min(wanted, int(fitting * share)))
    placement = place(graph, with_pages(pages), workers, used_bytes)
    rows = min(placement.limits.step_rows, demand.sequences)
    return replace(placement, limits=placement.limits.model_copy(update={"step_rows": rows}))


def _bindable_pages(graph: Graph, workers: Sequence[Register]) -> int:
    states = (buffer for buffer in graph.buffers.values() if buffer.axis == "slots")
    page_bytes = max((state.nbytes({"slots": PAGE_TOKENS}) for state in states), default=1)
    return min(worker.device.max_buffer_bytes for worker in workers) // page_bytes
