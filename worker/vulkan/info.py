"""What a physical device offers, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lahar.protocol.errors import LaharError

MAX_BINDINGS = 21
MAX_GROUPS_PER_AXIS = 65535
FEW_REGISTERS = 128


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    kind: Literal["discrete", "integrated", "virtual", "software", "other"]
    uuid: str
    driver: str
    problem: str | None
    """Why Lahar cannot use it."""
    memory_bytes: int
    free_bytes: int
    compute_units: int
    """0 unless a vendor extension tells."""
    subgroup_size: int
    pins_subgroups: bool
    """Whether pipelines can demand `subgroup_size`. If not, it is the smallest that may run."""
    registers: int
    """For each thread. Variants that need more are not offered."""
    sinks_loads: bool
    """Whether its compiler moves a load down to its first use, unless the load is coherent."""
    transposes_tiles: bool
    """Whether a cooperative matrix loads as fast from either order in shared memory."""
    max_threads: int
    max_shared_bytes: int
    max_binding_bytes: int
    max_allocation_bytes: int
    alignment: int
    queue_family: int
    timestamp_bits: int
    timestamp_period_ns: float
    int8_dot: bool
    """Whether packed 8-bit dot products are accelerated."""
    tile: int
    """The N and the K of its f16 cooperative matrices, or 0."""
    tile_height: int
    """Their M."""
    fragments: bool
    """Whether it has 16 x 8 x 16 cooperative matrices too. A probe can still rule them out."""
    extensions: frozenset[str]

    @property
    def has_few_registers(self) -> bool:
        return self.registers <= FEW_REGISTERS


def choose_device(devices: Sequence[DeviceInfo], wanted: str, turn: int = 0) -> DeviceInfo:
    """The device that `wanted` names: "auto", an index, a UUID, or part of a name.

    Local workers pass their number as `turn`, and so spread over the devices that match.
    """
    if wanted == "auto":
        usable = [device for device in devices if not device.problem]
        gpus = [device for device in usable if device.kind != "software"]
        found = [gpu for gpu in gpus if gpu.kind == "discrete"] or gpus or usable or list(devices)
    elif any(device.uuid == wanted for device in devices):
        found = [device for device in devices if device.uuid == wanted and not device.problem]
    elif wanted.isdecimal():
        found = [device for device in devices if str(device.index) == wanted]
    else:
        found = [device for device in devices if wanted.lower() in device.name.lower()]
    if not found:
        known = ", ".join(f"{device.index} ({device.name})" for device in devices)
        raise LaharError(f"no device matches {wanted!r}; choose from auto, cpu, {known}")
    distinct = list({device.uuid: device for device in reversed(found)}.values())[::-1]
    chosen = distinct[turn % len(distinct)]
    if chosen.problem:
        raise LaharError(f"cannot use {chosen.name}: {chosen.problem}")
    return chosen


def physical_gpus(devices: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Each usable GPU once, though several drivers may offer it. Discrete ones come first."""
    gpus = [device for device in devices if device.kind != "software" and not device.problem]
    distinct = {gpu.uuid: gpu for gpu in reversed(gpus)}.values()
    return sorted(distinct, key=lambda gpu: (gpu.kind != "discrete", gpu.index))
