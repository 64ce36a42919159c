"""Timing events. `timing.jsonl` holds one a line, and reports are built from them alone."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from lahar.protocol.graph import ExecDomain, HardwareInfo
from lahar.protocol.values import Count, Frozen

VERSION = 1


class StagePlacement(Frozen):
    stage: Count
    worker: str
    device: str
    hardware: HardwareInfo
    layers: tuple[Count, Count] | None
    """The first and last layer, if any of the stage's nodes has one."""
    batches: tuple[tuple[Count, ...], ...]
    """The node ids of each node batch."""
    weight_bytes: Count


class Placed(Frozen):
    """A graph was loaded. This comes before the other events of its program."""

    event: Literal["placed"] = "placed"
    program: Count
    graph: str
    stages: tuple[StagePlacement, ...]
    load_ns: Count


class DispatchInfo(Frozen):
    """A kernel launch, a copy or a NumPy call."""

    kernel: str
    domain: ExecDomain
    nodes: tuple[Count, ...]
    """The nodes that it covers. Several dispatches may share a node."""
    workgroups: tuple[Count, Count, Count] = (1, 1, 1)
    threads_per_workgroup: Count = 1


class Recorded(Frozen):
    """The dispatches that a stage runs for one shape of step. It precedes their first timings."""

    event: Literal["recorded"] = "recorded"
    program: Count
    stage: Count
    recording: Count
    """Unique within the stage."""
    dispatches: tuple[DispatchInfo, ...]


class StageSpan(Frozen):
    """One stage's part in one step. Instants are on the worker's monotonic clock."""

    stage: Count
    worker: str
    received_ns: Count
    """The scheduler's message arrived."""
    started_ns: Count
    """Earlier steps were launched, and the results of earlier stages had arrived."""
    submitted_ns: Count
    """The last work was handed to the device."""
    finished_ns: Count
    """The results were read back."""
    gpu_ns: Count | None
    """Between the GPU's own timestamps. None if the stage has no GPU or the GPU has no clock."""
    host_ns: Count
    """In NumPy ops."""
    setup_ns: Count = 0
    """Compiling, tuning and recording, which the first step of each shape pays."""
    sent_bytes: Count = 0
    """Activations sent to later stages."""
    recording: Count | None = None
    dispatch_ns: tuple[Count, ...] = ()
    """On sampled steps, the time of each dispatch of `recording`."""


class StepTimed(Frozen):
    """A step finished. Instants are on the scheduler's monotonic clock. Steps can overlap."""

    event: Literal["step"] = "step"
    program: Count
    step: Count
    phase: Literal["prefill", "decode", "graph"]
    """`prefill` if any of its tokens came from a prompt, `graph` for a submitted graph's step."""
    tokens: Count
    sequences: Count
    depth: Count
    """The longest sequence's length after the step."""
    issued_ns: Count
    finished_ns: Count
    stages: tuple[StageSpan, ...]


TimingEvent: TypeAlias = Annotated[Placed | Recorded | StepTimed, Field(discriminator="event")]
