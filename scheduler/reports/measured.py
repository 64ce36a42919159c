"""The `measured` section of a report. The fields are its keys."""

from typing import Literal

from lahar.protocol.graph import BottleneckKind, ExecDomain, HardwareInfo
from lahar.protocol.values import Frozen
from lahar.scheduler.reports.tracing import Kind

_KINDS = {
    "gpu": "GPU kernels",
    "gpu_idle": "GPU idle",
    "host": "NumPy",
    "worker": "host work",
    "mask": "grammar",
}


class DispatchTime(Frozen):
    stage: int
    worker: str
    kernel: str
    domain: ExecDomain
    node_ids: tuple[int, ...]
    nodes: tuple[str, ...]
    workgroups: tuple[int, int, int]
    threads_per_workgroup: int
    samples: int
    mean_ns: float
    p50_ns: float
    p99_ns: float
    ns_per_step: float
    """Less than `mean_ns` if only some of the phase's shapes of step have this dispatch."""
    typical_ns_per_step: float = 0
    """The same from its median, and scaled down if the stage's would exceed its usual step."""
    share_pct: float
    achieved_gbps: float | None
    achieved_gflops: float | None
    peak_gbps: float | None
    peak_gflops: float | None
    bandwidth_pct: float | None
    compute_pct: float | None
    bottleneck: BottleneckKind
    static_bottleneck: BottleneckKind | None


class KernelTime(Frozen):
    kernel: str
    domain: ExecDomain
    dispatches_per_step: float
    ns_per_step: float
    share_pct: float
    achieved_gbps: float | None
    achieved_gflops: float | None
    bandwidth_pct: float | None
    compute_pct: float | None
    p50_ns_per_step: float
    error_ns: float
    """Of `p50_ns_per_step`."""
    typical_ns_per_step: float = 0


class LayerTime(Frozen):
    layer_index: int | None
    gpu_ns_per_step: float
    host_ns_per_step: float
    share_pct: float


class DomainTime(Frozen):
    domain: ExecDomain
    ns_per_step: float
    share_pct: float


class WorkerTime(Frozen):
    worker: str
    gpu_ns_per_step: float | None
    host_ns_per_step: float
    untimed_ns_per_step: float
    """Time in stages that have no GPU clock, less their host and setup time."""
    setup_ns: int
    sent_bytes: int

    @property
    def ns_per_step(self) -> float:
        return (self.gpu_ns_per_step or 0) + self.host_ns_per_step + self.untimed_ns_per_step


class PartTime(Frozen):
    kind: Kind
    worker: str | None
    """None is the scheduler or the client."""
    to: str | None
    """The far end of a wire, where None is the scheduler."""
    ns_per_gap: float
    error_ns: float
    share_pct: float
    hidden_ns_per_gap: float

    @property
    def label(self) -> str:
        return part_label(self.kind, self.worker, self.to)


def part_label(kind: Kind, worker: str | None, to: str | None) -> str:
    if kind == "wire":
        return f"wire {worker or 'scheduler'} → {to or 'scheduler'}"
    return f"{_KINDS.get(kind, kind)} {worker or ''}".strip()


class Gaps(Frozen):
    """The times between results, and what their critical path was doing."""

    clock: Literal["client", "scheduler"]
    count: int
    explained: int
    """Those whose parts add up to within 5% of them."""
    counted: int
    """Those that the fields below describe."""
    is_warm: bool
    mean_ns: float
    error_ns: float
    p50_ns: float
    p99_ns: float
    unexplained_ns_per_gap: float
    parts: tuple[PartTime, ...]


class Fetches(Frozen):
    """Of weights in the host's memory."""

    expert_hits: int
    expert_misses: int
    bytes_per_step: float
    ns_per_step: float
    """In the sampled steps."""


class PhaseTime(Frozen):
    steps: int
    tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    wasted_tokens: int = 0
    """Guesses that were wrong, or followed a wrong one. The rates leave them out."""
    sampled_steps: int
    wall_ns: int
    setup_ns: int
    tokens_per_s: float | None
    tokens_per_s_with_setup: float | None
    ns_per_step: float
    other_ns_per_step: float
    """What the workers' times leave of a step: the wire, queueing and Python."""
    overlap_ns_per_step: float
    """By how much the workers' times exceed a step, because they ran at once."""
    workers: tuple[WorkerTime, ...]
    domains: tuple[DomainTime, ...]
    layers: tuple[LayerTime, ...]
    kernels: tuple[KernelTime, ...]
    dispatches: tuple[DispatchTime, ...]
    fetches: Fetches | None = None
    gaps: Gaps | None
    critical_nodes: tuple[int, ...]
    sampling_extra_ns: float | None
    sampling_overhead_pct: float | None


class PlacedStage(Frozen):
    stage: int
    worker: str
    device: str
    hardware: HardwareInfo
    layers: tuple[int, int] | None
    node_count: int
    weight_bytes: int


class ClockOffset(Frozen):
    clock: Literal["worker", "gpu"]
    worker: str
    offset_ns: int
    uncertainty_ns: int


class Finding(Frozen):
    kind: str
    phase: str
    worker: str | None
    at_stake_ns: int
    ns_per_gap: float
    share_pct: float
    title: str
    advice: str
    gain_ns_per_gap: float | None = None
    """What following the advice should save."""


class Measured(Frozen):
    load_ns: int | None
    stages: tuple[PlacedStage, ...]
    phases: dict[str, PhaseTime]
    findings: tuple[Finding, ...]
    clocks: tuple[ClockOffset, ...]
    reloads: int
    reload_ns: int
    missing_steps: int
    untraced_steps: int = 0
    """Of a very long log. They count in the rates, but not in the critical path."""
    headline: str | None = None

    @property
    def clock_doubt_ns(self) -> int | None:
        return max((x.uncertainty_ns for x in self.clocks if x.clock == "worker"), default=None)
