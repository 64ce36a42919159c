"""Timing events. `timing.jsonl` holds one a line, and reports are built from them alone."""

from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field

from lahar.protocol.graph import ExecDomain, HardwareInfo
from lahar.protocol.values import Count, Frozen

VERSION = 1


class Offloaded(Frozen):
    """What a stage keeps in the host's memory, and what the planner expects that to cost."""

    host_bytes: Count
    bus_gbps: float
    cached_share: float | None
    """Of the offloaded experts, if there are any, that the device's cache holds."""
    assumed_hit_rate: float | None
    token_ns: float
    """The time that fetching adds to each token of one stream."""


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
    offloaded: Offloaded | None = None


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
    peak_gflops: Annotated[float, Field(ge=0)] = 0
    """The device's measured rate for this kernel's kind of arithmetic. Zero means unknown."""
    sampled_only: bool = False
    """Whether it left out the tokens that are not sampled, although its nodes take them all."""


class Recorded(Frozen):
    """The dispatches that a stage runs for one shape of step. It precedes their first timings."""

    event: Literal["recorded"] = "recorded"
    program: Count
    stage: Count
    recording: Count
    """Unique within the stage."""
    dispatches: tuple[DispatchInfo, ...]
    launch_ns: Count = 0
    """What a dispatch that does nothing takes on this GPU, if that is known."""
    device_uuid: str | None = None
    """Stages with the same one take turns on a GPU."""


class GpuRun(NamedTuple):
    """One submission. The middle two instants are on the GPU's clock."""

    submitted_ns: Count
    began_ns: Count
    ended_ns: Count
    signalled_ns: Count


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
    draft_ns: Count = 0
    """The part of `gpu_ns` and `host_ns` that the graph's drafter took."""
    mask_ns: Count = 0
    """The device stood idle until a grammar's masks came. `gpu_ns` leaves that out."""
    fetched_bytes: Count = 0
    """Weights that crossed the bus from the host's memory."""
    expert_hits: Count = 0
    """Offloaded experts that the step used, and that the device's cache held."""
    expert_misses: Count = 0
    sent_bytes: Count = 0
    """Activations sent to later stages."""
    recording: Count | None = None
    dispatch_ns: tuple[Count, ...] = ()
    """On sampled steps, the time of each dispatch of `recording`."""
    gpu_runs: tuple[GpuRun, ...] = ()
    """One for each run of GPU nodes between host nodes and host syncs."""
    arrived_ns: Count | None = None
    """The last message that it needed from another stage arrived."""
    source: Count | None = None
    """The stage that sent that message, if it held activations."""
    fed_by: Count | None = None
    """The step that sampled them, if it held tokens."""
    sent_tokens: Count = 0
    """Sampled tokens sent to the stage that embeds them."""
    drawn_ns: Count | None = None
    """Its tokens were sent ahead, while it still had to draft."""
    reported_ns: Count | None = None
    """The results had been passed on, and this span was sent to the scheduler."""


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
    sampled: Count = 0
    """How many of its tokens got an output row."""
    drafted: Count = 0
    """How many of its tokens were guesses."""
    accepted: Count = 0
    """How many of those were right, and followed no wrong one."""
    committed: Count | None = None
    """How many of the tokens that it sampled joined an answer. Older logs lack it."""
    sizes: dict[str, Count] | None = None
    """Of the graph's named dimensions."""
    drawn_ns: Count | None = None
    """Its tokens arrived ahead of its report."""
    returned_ns: tuple[Count, ...] = ()
    """Each stage's report arrived."""
    delivered_ns: Count | None = None
    """The client had the result, by its own clock. Only a client's log holds this."""


class RequestTimes(NamedTuple):
    """Where a request's time has gone so far."""

    queue_ns: Count = 0
    """Until a step first took part of its prompt."""
    prefill_ns: Count = 0
    """From then to its first token."""
    decode_ns: Count = 0
    paused_ns: Count = 0
    """Before tokens that a preemption or a move held up. It includes computing its state again."""
    preemptions: Count = 0
    moves: Count = 0


class RequestTimed(Frozen):
    """A request for tokens ended. Only a scheduler's log holds these."""

    event: Literal["request"] = "request"
    program: Count
    outcome: Literal["stop", "length", "closed", "failed"]
    prompt_tokens: Count
    cached_tokens: Count
    tokens: Count
    queue_ns: Count
    prefill_ns: Count
    decode_ns: Count
    paused_ns: Count
    preemptions: Count
    moves: Count


TimingEvent: TypeAlias = Annotated[Placed | Recorded | StepTimed, Field(discriminator="event")]
