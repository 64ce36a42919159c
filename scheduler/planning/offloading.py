"""Chooses the weights that a stage keeps in the host's memory, and predicts what that costs.

They leave the device cheapest first: embedding tables, of which a token reads one row; then
experts, behind a cache; and last, matrices that every step must copy. A run of layers has only
totals here, so that all runs can be judged at once.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lahar.protocol.graph import Buffer, BufferKind, ExecDomain, Graph, Node, OpType
from lahar.protocol.graph.drafter import without_drafter
from lahar.protocol.graph.tensor_types import device_row_bytes
from lahar.protocol.offload import ExpertGroup, Offload, expert_groups
from lahar.protocol.timing import Offloaded
from lahar.protocol.values import Array

# A trained router's misses, against those of random routes, are this factor times a power of how
# many steps' experts the cache holds. It fits hit rates of 67% at 6.4 steps and 81% at 12.8.
_LOCALITY, _LOCALITY_POWER = 1.1, -0.575


def hit_rate(cached_share: Array, used_share: Array) -> Array:
    """The shares are of the experts: those that the cache holds, and those that a step uses."""
    steps_held = np.maximum(cached_share / np.maximum(used_share, 1e-9), 1)
    misses = (1 - cached_share) * np.minimum(1, _LOCALITY * steps_held**_LOCALITY_POWER)
    return np.asarray(1 - misses)


@dataclass(frozen=True)
class Movable:
    """One unit's weights that may leave the device."""

    tables: list[Buffer]
    groups: list[ExpertGroup]
    matrices: list[Buffer]


def movables(graph: Graph, units: Sequence[Sequence[Node]]) -> list[Movable]:
    """Weights that one node reads. The output head stays, since its copy would be as large."""
    buffers = graph.buffers
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    plain = {node.id for node in without_drafter([n for unit in units for n in unit])[0]}

    def is_movable(weight: Buffer) -> bool:
        return weight.kind is BufferKind.WEIGHT and readers[weight.name] == 1

    def second_operands(nodes: Iterable[Node], *ops: OpType) -> list[Buffer]:
        chosen = (n for n in nodes if n.op in ops and buffers[n.inputs[0]].axis != "sampled")
        return [weight for node in chosen if is_movable(weight := buffers[node.inputs[1]])]

    def movable(unit: Sequence[Node]) -> Movable:
        nodes = [n for n in unit if n.id in plain and n.domain is not ExecDomain.CPU_HOST]
        groups = expert_groups(nodes, buffers)
        return Movable(
            second_operands(nodes, OpType.EMBED),
            [g for g in groups if g.routes < g.experts and all(map(is_movable, g.weights))],
            second_operands(nodes, OpType.MATMUL, OpType.DMMV),
        )

    return [*map(movable, units)]


class Totals(NamedTuple):
    """In bytes, for each run of units: by its first cut and its last."""

    tables: Array
    experts: Array
    routed: Array
    """What one token uses of the experts."""
    matrices: Array
    unit_experts: int
    """The most in any unit. A step needs as much room on the device for their copies."""
    unit_matrices: int

    @classmethod
    def of(cls, units: Sequence[Movable]) -> Self:
        sizes = np.array(
            [
                (
                    _bytes(unit.tables),
                    sum(_bytes(group.weights) for group in unit.groups),
                    sum(_bytes(g.weights) * g.routes // g.experts for g in unit.groups),
                    _bytes(unit.matrices),
                )
                for unit in units
            ],
            float,
        )
        before = np.pad(sizes.cumsum(0), ((1, 0), (0, 0))).T
        tables, experts, routed, matrices = (np.maximum(0, x - x[:, None]) for x in before)
        return cls(tables, experts, routed, matrices, *map(int, sizes.max(0)[1::2]))


class Amounts(NamedTuple):
    """What each run of units must move to the host to fit a worker, in bytes."""

    fits: Array
    tables: Array
    experts: Array
    uncached: Array
    """Of those experts."""
    matrices: Array
    copies: Array
    """Room on the device for what a step fetches."""
    used_share: Array
    """Of the experts, by one token."""

    @classmethod
    def of(cls, totals: Totals, excess: Array, host_room: int) -> Self:
        """Weights move whole, so a unit's worth of the host's room is kept for rounding up."""
        tables = np.where((excess > 0) & (totals.tables <= host_room), totals.tables, 0)
        excess, room = excess - tables, host_room - tables
        usable = np.where(totals.experts <= room, totals.experts, room - totals.unit_experts)
        used_share = totals.routed / np.maximum(totals.experts, 1)
        moves = (excess > 0) & (usable * (1 - used_share) > totals.unit_experts)
        experts, copies = usable * moves, totals.unit_experts * moves
        uncached = np.clip(excess + copies, 0, experts * (1 - used_share))
        excess = excess + copies - uncached
        room = room - np.minimum(totals.experts, experts + copies) - totals.unit_matrices
        matrices = (excess > 0) * (excess + totals.unit_matrices)
        fits = (matrices == 0) | (matrices <= np.minimum(totals.matrices, room))
        copies = copies + totals.unit_matrices * (matrices > 0)
        return cls(fits, tables, experts, uncached, matrices, copies, used_share)

    def at(self, first: int, last: int) -> "Amounts":
        return Amounts(*(each[first, last] for each in self))

    def fetched_bytes(self, streams: int) -> Array:
        """In a step with a token of each stream."""
        used_share = 1 - (1 - self.used_share) ** streams
        misses = 1 - hit_rate(self.cached_share, used_share)
        return np.asarray(self.experts * used_share * misses + self.matrices)

    @property
    def cached_share(self) -> Array:
        return np.asarray(1 - self.uncached / np.maximum(self.experts, 1))


@dataclass(frozen=True)
class Offloading:
    """A stage's."""

    offload: Offload
    amounts: Amounts
    """Of the weights that were chosen."""
    bus_gbps: float

    @classmethod
    def of(cls, units: Sequence[Movable], wanted: Amounts, bus_gbps: float) -> Self | None:
        tables = [table for unit in units for table in unit.tables if wanted.tables]
        groups = [group for unit in units for group in unit.groups]
        groups = groups[: _needed((_bytes(g.weights) for g in groups), wanted.experts)]
        matrices = [matrix for unit in units for matrix in unit.matrices]
        matrices = matrices[: _needed((_bytes([each]) for each in matrices), wanted.matrices)]
        experts = sum(_bytes(group.weights) for group in groups)
        slots = list(_slots(groups, experts - float(wanted.uncached)))
        cached = sum(_bytes(g.weights) * n // g.experts for g, n in zip(groups, slots, strict=True))
        offload = Offload(
            weights=tuple(weight.name for weight in (*tables, *matrices)),
            slots={w.name: n for g, n in zip(groups, slots, strict=True) for w in g.weights},
        )
        chosen = {"experts": experts, "uncached": experts - cached, "matrices": _bytes(matrices)}
        amounts = wanted._replace(**{name: np.array(size) for name, size in chosen.items()})
        return cls(offload, amounts, bus_gbps) if offload.names else None

    @property
    def host_bytes(self) -> int:
        return int(self.amounts.tables + self.amounts.experts + self.amounts.matrices)

    @property
    def freed_bytes(self) -> int:
        """On the device."""
        amounts = self.amounts
        return int(amounts.tables + amounts.uncached + amounts.matrices - amounts.copies)

    def step_ns(self, streams: int) -> float:
        return float(self.amounts.fetched_bytes(streams)) / self.bus_gbps

    def described(self) -> Offloaded:
        share, has_experts = self.amounts.cached_share, bool(self.amounts.experts)
        return Offloaded(
            host_bytes=self.host_bytes,
            bus_gbps=self.bus_gbps,
            cached_share=float(share) if has_experts else None,
            assumed_hit_rate=float(hit_rate(share, self.amounts.used_share))
            if has_experts
            else None,
            token_ns=self.step_ns(1),
        )


def _bytes(weights: Iterable[Buffer]) -> int:
    return sum(weight.rows({}) * device_row_bytes(weight.type, weight.width) for weight in weights)


def _needed(sizes: Iterable[int], total: Array) -> int:
    """How many of the first sizes reach the total."""
    return int(np.searchsorted(np.cumsum([0, *sizes]), total))


def _slots(groups: Sequence[ExpertGroup], room: float) -> Iterator[int]:
    """Each gets one token's experts, and an equal share of what the room has beyond those."""
    each = [_bytes(group.weights) // group.experts for group in groups]
    spare = room - sum(size * g.routes for size, g in zip(each, groups, strict=True))
    rest = sum(size * (g.experts - g.routes) for size, g in zip(each, groups, strict=True))
    for size, group in zip(each, groups, strict=True):
        others = group.experts - group.routes
        more = min(others, max(0, math.floor(others * spare / rest)))
        spare, rest = spare - more * size, rest - others * size
        yield group.routes + more
