"""How large a step may be, and how much memory a stage takes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lahar.protocol.codec import MAX_FRAME_BYTES
from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Axis, Buffer, BufferKind, ExecDomain, Extents, Graph, Node
from lahar.protocol.graph.tensor_types import device_row_bytes
from lahar.protocol.steps import Limits, pages_for
from lahar.protocol.values import Array
from lahar.scheduler.planning.pools import sequences_expected, state_groups

DEFAULT_STEP_TOKENS = 512

_MIN_STEP_ROWS = 64
_SHARED_POOL_TOKENS = 32_768
# Operands, results and partial sums that are alive at once, in sizes of the largest activation.
_SCRATCH_BUFFERS = 6
# Each expert's tokens are padded to a whole tile.
_EXPERT_TILE = 64
# Past any device, and far from overflowing a sum.
_VAST = 2**48
_RESIDENT = (BufferKind.WEIGHT, BufferKind.STATE)


@dataclass(frozen=True)
class Demand:
    """The room that a client asks for."""

    context: int
    sequences: int
    step_tokens: int | None
    kv_pages: int | None = None
    """By default, room for every sequence."""
    is_served: bool = False
    """Then the context and the default pool shrink to fit."""
    least_context: int = 0
    wished_context: int = 0
    """Worth using slower workers for. It is no less than `least_context`."""
    takes_turns: bool = False
    """Whether other models are served too. Then its default pool leaves them room."""
    usual_step_tokens: int = DEFAULT_STEP_TOKENS
    is_step_inherited: bool = False
    """Whether `step_tokens` is an earlier placement's choice, and not the client's."""

    @property
    def most_pages(self) -> int:
        """Of a served model's default pool."""
        pages = self.sequences * pages_for(self.context)
        shared = pages_for(max(self.context, _SHARED_POOL_TOKENS))
        return min(pages, shared) if self.takes_turns else pages

    @classmethod
    def served(cls, context: int, sequences: int, kv_tokens: int | None, is_fixed: bool) -> Self:
        least = context if is_fixed else 0
        return cls(context, sequences, None, kv_tokens and pages_for(kv_tokens), True, least, least)


def limits_for(graph: Graph, demand: Demand, max_buffer_bytes: int) -> Limits:
    def most(axis: Axis) -> int:
        rows = (b.nbytes({axis: 1}) for b in graph.buffers.values() if b.axis == axis)
        return min(max_buffer_bytes, MAX_FRAME_BYTES) // max(rows, default=1)

    wanted = max(demand.usual_step_tokens, demand.sequences)
    default = min(wanted, demand.context * demand.sequences, most("tokens"))
    step_tokens = demand.step_tokens or max(1, default)
    if step_tokens > most("tokens") or not most("sampled"):
        raise GraphError(
            f"a step of {step_tokens:,} tokens is past the workers' limit on one buffer; "
            f"this graph can take {most('tokens') if most('sampled') else 0:,} at a time"
        )
    step_rows = min(max(_MIN_STEP_ROWS, demand.sequences), step_tokens, most("sampled"))
    if not (groups := state_groups(graph)):
        return Limits(
            context=demand.context, kv_pages=0, step_tokens=step_tokens, step_rows=step_rows
        )
    kv_pages = demand.kv_pages or demand.sequences * pages_for(demand.context)
    sequences = min(
        demand.sequences, sequences_expected(kv_pages, demand.context, demand.least_context)
    )
    return Limits(
        context=demand.context,
        kv_pages=kv_pages,
        window_pages=groups.window_pages(kv_pages, sequences, step_tokens, max_buffer_bytes),
        recurrent_slots=groups.recurrent_slots(sequences, max_buffer_bytes),
        step_tokens=step_tokens,
        step_rows=step_rows,
    )


class Footprint:
    """The memory of a stage on one kind of device, as nodes are added to it."""

    def __init__(self, graph: Graph, limits: Limits, on_host: bool) -> None:
        self._buffers = graph.buffers
        self._on_host = on_host
        self._limits = limits
        self._extents: Extents = {"tokens": limits.most_tokens, "sampled": limits.step_rows}
        self.resident: dict[str, int] = {}
        """The bytes of each weight and state."""
        self.scratch_bytes = 0
        self._resident_bytes = 0

    def add(self, nodes: Iterable[Node]) -> int:
        """Returns the total so far."""
        for node in nodes:
            if self._on_host or node.domain is not ExecDomain.CPU_HOST:
                self._count([self._buffers[name] for name in (*node.inputs, *node.outputs)])
        return self._resident_bytes + self.scratch_bytes

    def _count(self, operands: Sequence[Buffer]) -> None:
        for buffer in operands:
            if buffer.kind not in _RESIDENT:
                size = buffer.nbytes(self._extents) + self._regrouped_bytes(operands)
                self.scratch_bytes = max(self.scratch_bytes, _SCRATCH_BUFFERS * size)
            elif buffer.name not in self.resident:
                self.resident[buffer.name] = self._stored_bytes(buffer)
                self._resident_bytes += self.resident[buffer.name]

    def _stored_bytes(self, buffer: Buffer) -> int:
        if buffer.kind is BufferKind.STATE:
            return buffer.nbytes(self._limits.extents_of(buffer))
        if self._on_host:
            return 4 * math.prod(buffer.sized({}))
        return buffer.rows({}) * device_row_bytes(buffer.type, buffer.width)

    def _regrouped_bytes(self, operands: Sequence[Buffer]) -> int:
        """A node on a stack of experts sorts a copy of its tokens by expert."""
        stacks = [
            b.sized({}) for b in operands if b.kind is BufferKind.WEIGHT and len(b.shape) == 3
        ]
        if not stacks or self._on_host:
            return 0
        routed = (b.rows(self._extents) for b in operands if b.kind not in _RESIDENT)
        experts, *sides = stacks[0]
        return (max(routed) + _EXPERT_TILE * experts) * max(sides)


def span_bytes(
    graph: Graph, limits: Limits, on_host: bool, units: Sequence[Sequence[Node]]
) -> Array:
    """The footprint of the units between each two cuts, by first cut and last."""
    changes, scratch = np.zeros((2, len(units) + 2, len(units) + 1), np.int64)
    last_use: dict[str, int] = {}
    for at, unit in enumerate(units):
        footprint = Footprint(graph, limits, on_host)
        footprint.add(unit)
        scratch[: at + 1, at + 1] = min(footprint.scratch_bytes, _VAST)
        # A span pays for a buffer at its first use there.
        for name, size in footprint.resident.items():
            changes[last_use.get(name, -1) + 1, at + 1] += min(size, _VAST)
            changes[at + 1, at + 1] -= min(size, _VAST)
            last_use[name] = at
    return np.asarray(changes.cumsum(0).cumsum(1) + np.maximum.accumulate(scratch, axis=1))[:-1]
