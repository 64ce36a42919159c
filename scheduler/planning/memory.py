"""How large a step may be, and how much memory a stage takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lahar.protocol.codec import MAX_FRAME_BYTES
from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Axis, BufferKind, ExecDomain, Extents, Graph, Node
from lahar.protocol.steps import PAGE_TOKENS, Limits, pages_for

DEFAULT_STEP_TOKENS = 512

_MIN_STEP_ROWS = 64
# Repacking aligns quantised blocks, which makes them a little larger.
_REPACKED = 1.03
# Operands, results and partial sums that are alive at once, in sizes of the largest activation.
_SCRATCH_BUFFERS = 6
_RESIDENT = (BufferKind.WEIGHT, BufferKind.STATE)


@dataclass(frozen=True)
class Demand:
    """The room that a client asks for."""

    context: int
    sequences: int
    step_tokens: int | None
    kv_pages: int | None = None
    """By default, room for every sequence."""


def limits_for(graph: Graph, demand: Demand, max_buffer_bytes: int) -> Limits:
    def most(axis: Axis) -> int:
        rows = (b.nbytes({axis: 1}) for b in graph.buffers.values() if b.axis == axis)
        return min(max_buffer_bytes, MAX_FRAME_BYTES) // max(rows, default=1)

    has_state = any(
        graph.buffers[name].kind is BufferKind.STATE for node in graph.nodes for name in node.inputs
    )
    wanted = max(DEFAULT_STEP_TOKENS, demand.sequences)
    default = min(wanted, demand.context * demand.sequences, most("tokens"))
    step_tokens = demand.step_tokens or max(1, default)
    if step_tokens > most("tokens") or not most("sampled"):
        raise GraphError(
            f"a step of {step_tokens:,} tokens is past the workers' limit on one buffer; "
            f"this graph can take {most('tokens') if most('sampled') else 0:,} at a time"
        )
    return Limits(
        context=demand.context,
        kv_pages=(demand.kv_pages or demand.sequences * pages_for(demand.context))
        if has_state
        else 0,
        step_tokens=step_tokens,
        step_rows=min(max(_MIN_STEP_ROWS, demand.sequences), step_tokens, most("sampled")),
    )


class Footprint:
    """The memory of a stage on one kind of device, as nodes are added to it."""

    def __init__(self, graph: Graph, limits: Limits, on_host: bool) -> None:
        self._buffers = graph.buffers
        self._on_host = on_host
        self._extents: Extents = {
            "tokens": limits.step_tokens,
            "sampled": limits.step_rows,
            "slots": limits.kv_pages * PAGE_TOKENS,
        }
        self._seen: set[str] = set()
        self._resident_bytes = 0
        self._largest_bytes = 0

    def add(self, nodes: Iterable[Node]) -> int:
        """Returns the total so far."""
        for node in nodes:
            if self._on_host or node.domain is not ExecDomain.CPU_HOST:
                for name in {*node.inputs, *node.outputs} - self._seen:
                    self._count(name)
        return self._resident_bytes + _SCRATCH_BUFFERS * self._largest_bytes

    def _count(self, name: str) -> None:
        self._seen.add(name)
        buffer = self._buffers[name]
        size = buffer.nbytes(self._extents)
        if buffer.kind not in _RESIDENT:
            self._largest_bytes = max(self._largest_bytes, size)
        elif self._on_host and buffer.kind is BufferKind.WEIGHT:
            self._resident_bytes += 4 * math.prod(buffer.sized({}))
        else:
            self._resident_bytes += (
                math.ceil(size * _REPACKED) if buffer.type.is_quantised else size
            )
