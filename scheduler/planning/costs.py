"""Predicts the time of work on a device, from what the device measured."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from lahar.protocol.graph import BufferKind, Extents, Graph, Node
from lahar.protocol.graph.drafter import without_drafter
from lahar.protocol.measures import Speeds
from lahar.protocol.messages import Register

DEPTH = 128
"""Predictions are for sequences of this length."""

# For a device of which only the bandwidth is known.
_ASSUMED_GBPS, _ASSUMED_NODE_NS, _ASSUMED_HANDOVER_NS, _ASSUMED_FLOPS_PER_BYTE = 100, 2e3, 1e5, 30
# What an H100 takes. No worker can measure it alone.
_ASSUMED_TURN_NS = 3e5


class Work(NamedTuple):
    nodes: int
    quantised_bytes: int
    plain_bytes: int
    widened_bytes: int
    """Both kinds as the host holds them, with weights in f32."""
    further_flops: int
    """Those of the tokens after a step's first."""


def work_of(graph: Graph, nodes: Iterable[Node], tokens: int, sampled: int) -> Work:
    """A step in which each sampled row has a sequence of its own, and nothing is drafted."""
    extents: Extents = {"tokens": tokens, "sampled": sampled, "slots": DEPTH}
    count = quantised = plain = widened = flops = 0
    for node in without_drafter(list(nodes))[0]:
        cost = graph.cost(node.id, extents)
        operands = [graph.buffers[name] for name in node.inputs]
        weights = [operand for operand in operands if operand.kind is BufferKind.WEIGHT]
        has_state = any(operand.kind is BufferKind.STATE for operand in operands)
        state_bytes = cost.read_bytes * max(1, sampled) if has_state else 0
        count += 1
        plain += state_bytes
        widened += state_bytes
        rows = sampled if any(operand.axis == "sampled" for operand in operands) else tokens
        flops += cost.flops * max(0, rows - 1) // max(1, rows)
        if weights:
            type = max(weights, key=lambda weight: math.prod(weight.sized({}))).type
            quantised += cost.weight_bytes * type.is_quantised
            plain += cost.weight_bytes * (not type.is_quantised)
            widened += cost.weight_bytes * 4 * type.block_elements // type.block_bytes
    return Work(count, quantised, plain, widened, flops)


def roofline_ns(graph: Graph, nodes: Iterable[Node], worker: Register) -> float:
    """For any graph: a node takes as long as the slower of its bytes and its arithmetic."""
    speeds, costs = speeds_of(worker), (graph.cost(node.id) for node in nodes)
    return sum(
        speeds.node_ns + max(cost.total_bytes / speeds.plain_gbps, cost.flops / speeds.tflops / 1e3)
        for cost in costs
    )


def speeds_of(worker: Register) -> Speeds:
    return worker.speeds or assumed_speeds(worker.device.hardware.bandwidth_gbps or _ASSUMED_GBPS)


def turn_ns(source: Register, target: Register) -> float:
    """A GPU's switch from one process to another."""
    shares_a_gpu = source.device.uuid == target.device.uuid and not target.device.is_host
    return _ASSUMED_TURN_NS * shares_a_gpu


def assumed_speeds(gbps: float) -> Speeds:
    return Speeds(
        node_ns=_ASSUMED_NODE_NS,
        quantised_gbps=gbps,
        plain_gbps=gbps,
        tflops=gbps * _ASSUMED_FLOPS_PER_BYTE / 1000,
        handover_ns=_ASSUMED_HANDOVER_NS,
    )


def ns_per_work(worker: Register) -> tuple[float, ...]:
    """For each field of `Work`."""
    speeds = speeds_of(worker)
    stored = 1 / speeds.quantised_gbps, 1 / speeds.plain_gbps, 0.0
    per_byte = (0.0, 0.0, 1 / speeds.plain_gbps) if worker.device.is_host else stored
    return speeds.node_ns, *per_byte, 1 / (1000 * speeds.tflops)
