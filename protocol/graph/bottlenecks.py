"""The rules that estimate what limits one node on one device."""

import math
from enum import StrEnum

from lahar.protocol.graph.nodes import ExecDomain, HardwareInfo, Node, OpCost

_WAVES_TO_FILL_A_COMPUTE_UNIT = 4
_LOW_CEILING_PCT = 35
_TINY_LAUNCH_WORKGROUPS = 8
_SMALL_LAUNCH_WORKGROUPS = 32
_SMALL_LAUNCH_BYTES = 256 * 1024
_LOW_INTENSITY = 2
_HIGH_INTENSITY = 8


class BottleneckKind(StrEnum):
    """What most likely limits a node."""

    HOST_SYNC = "host_sync"
    TRANSFER = "transfer"
    OCCUPANCY = "occupancy"
    LAUNCH_LATENCY = "launch_latency"
    MEMORY_BANDWIDTH = "memory_bandwidth"
    COMPUTE = "compute"
    UNKNOWN = "unknown"

    @property
    def reason(self) -> str:
        return _REASONS[self]


_REASONS = {
    BottleneckKind.HOST_SYNC: "Later work waits for the host at this node.",
    BottleneckKind.TRANSFER: "It is a copy, so it takes as long as its bytes take to move.",
    BottleneckKind.OCCUPANCY: "It launches too few waves to keep the compute units busy.",
    BottleneckKind.LAUNCH_LATENCY: "It is so small that starting it outweighs running it.",
    BottleneckKind.MEMORY_BANDWIDTH: "It does little arithmetic per byte, so memory sets its pace.",
    BottleneckKind.COMPUTE: "It does much arithmetic per byte, so arithmetic sets its pace.",
    BottleneckKind.UNKNOWN: "Memory and arithmetic are too evenly matched to tell; measure it.",
}


def arithmetic_intensity(cost: OpCost) -> float:
    return cost.flops / cost.total_bytes if cost.total_bytes else 0.0


def bandwidth_time_us(cost: OpCost, hardware: HardwareInfo) -> float | None:
    """How long the bytes take at full bandwidth."""
    if not (cost.total_bytes and hardware.bandwidth_gbps):
        return None
    time_us = cost.total_bytes / (hardware.bandwidth_gbps * 1000)
    return time_us if math.isfinite(time_us) else None


def bandwidth_ceiling_pct(node: Node, workgroups: int, hardware: HardwareInfo) -> float | None:
    """The share of the bandwidth that a launch of this many workgroups can use."""
    is_known = hardware.compute_units and hardware.wave_size
    if node.domain is not ExecDomain.GPU_COMPUTE or not is_known:
        return None
    waves = workgroups * math.ceil(node.threads_per_workgroup / hardware.wave_size)
    return min(100.0, 100 * waves / (_WAVES_TO_FILL_A_COMPUTE_UNIT * hardware.compute_units))


def classify(
    node: Node, cost: OpCost, workgroups: int, ceiling_pct: float | None
) -> BottleneckKind:
    if node.requires_host_sync or node.domain is ExecDomain.CPU_HOST:
        return BottleneckKind.HOST_SYNC
    if node.domain is ExecDomain.GPU_TRANSFER:
        return BottleneckKind.TRANSFER
    if ceiling_pct is not None and ceiling_pct < _LOW_CEILING_PCT:
        return BottleneckKind.OCCUPANCY
    is_small = workgroups <= _SMALL_LAUNCH_WORKGROUPS and cost.total_bytes <= _SMALL_LAUNCH_BYTES
    if is_small or workgroups <= _TINY_LAUNCH_WORKGROUPS:
        return BottleneckKind.LAUNCH_LATENCY
    intensity = arithmetic_intensity(cost)
    if intensity < _LOW_INTENSITY:
        return BottleneckKind.MEMORY_BANDWIDTH
    return BottleneckKind.COMPUTE if intensity >= _HIGH_INTENSITY else BottleneckKind.UNKNOWN
