"""What a graph's nodes move and compute in steps of a given size, and what limits them."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Protocol, TypeAlias

from lahar.protocol.graph import (
    BottleneckKind,
    BufferKind,
    ExecDomain,
    Extents,
    Graph,
    OpCost,
    OpType,
)
from lahar.scheduler.reports.measurements import Measurements

_READS_EVERY_KEY = frozenset({OpType.FLASH_ATTN, OpType.TQ_ATTENTION, OpType.TQ_DECOMPRESS_VALUES})
_SATURATED_PCT, _SUBSTANTIAL_PCT = 50, 25
_LAUNCHES_IN_A_SHORT_DISPATCH = 2

NodeCosts: TypeAlias = Callable[[str, int], OpCost]
"""A node's cost in the mean step of a phase."""


class StepSizes(Protocol):
    tokens: int
    sequences: int
    depth: int
    sizes: Counter[str]


def mean_extents(totals: StepSizes, steps: int) -> Extents:
    return {
        "tokens": round(totals.tokens / steps),
        "sampled": round(totals.sequences / steps),
        "slots": round(totals.depth / steps),
        **{name: max(1, round(size / steps)) for name, size in totals.sizes.items()},
    }


def node_costs(graph: Graph, measurements: Measurements) -> NodeCosts:
    @cache
    def cost(phase: str, node: int) -> OpCost:
        load = measurements.phases[phase].gaps.load
        return graph.cost(node, mean_extents(load, max(1, load.steps)))

    return cost


def moved_bytes(graph: Graph, node_id: int, cost: OpCost, *, is_widened: bool) -> int:
    """NumPy holds every weight in f32."""
    operands = (graph.buffers[name] for name in graph.nodes[node_id].inputs)
    weights = [operand for operand in operands if operand.kind is BufferKind.WEIGHT]
    if not (is_widened and weights):
        return cost.total_bytes
    type = max(weights, key=lambda weight: weight.nbytes({})).type
    widened_bytes = cost.weight_bytes * 4 * type.block_elements // type.block_bytes
    return cost.total_bytes - cost.weight_bytes + widened_bytes


def is_cost_known(graph: Graph, node_id: int, extents: Extents, *, is_batched: bool) -> bool:
    node = graph.nodes[node_id]
    if not graph.buffers:
        # A graph that was read from a report has the costs of one token, at an assumed depth.
        return extents["tokens"] <= 1 and node.op not in _READS_EVERY_KEY
    # A step tells only its longest sequence's depth, which is not how much KV cache it read.
    only_read = (graph.buffers[name] for name in node.inputs if name not in node.outputs)
    return not (is_batched and any(buffer.kind is BufferKind.STATE for buffer in only_read))


def measured_bottleneck(
    domain: ExecDomain,
    bandwidth_pct: float | None,
    compute_pct: float | None,
    launches: float | None,
    estimate: BottleneckKind | None,
) -> BottleneckKind:
    """`launches` is a dispatch's time over that of one that does nothing."""
    if domain is ExecDomain.CPU_HOST:
        return BottleneckKind.HOST_SYNC
    if domain is ExecDomain.GPU_TRANSFER:
        return BottleneckKind.TRANSFER
    used_pct, nearest = max(
        (bandwidth_pct or 0, BottleneckKind.MEMORY_BANDWIDTH),
        (compute_pct or 0, BottleneckKind.COMPUTE),
    )
    if used_pct >= _SATURATED_PCT:
        return nearest
    if launches is not None and launches <= _LAUNCHES_IN_A_SHORT_DISPATCH:
        return BottleneckKind.LAUNCH_LATENCY
    if used_pct >= _SUBSTANTIAL_PCT:
        return nearest
    return estimate if estimate is BottleneckKind.OCCUPANCY else BottleneckKind.UNKNOWN
