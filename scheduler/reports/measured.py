"""The `measured` section of a report. The fields are its keys."""

from lahar.protocol.graph import ExecDomain, HardwareInfo
from lahar.protocol.values import Frozen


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
    ns_per_step: float
    """Less than `mean_ns` if only some of the phase's shapes of step have this dispatch."""
    share_pct: float
    achieved_gbps: float | None


class KernelTime(Frozen):
    kernel: str
    domain: ExecDomain
    dispatches_per_step: float
    ns_per_step: float
    share_pct: float
    achieved_gbps: float | None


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


class PhaseTime(Frozen):
    steps: int
    tokens: int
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


class PlacedStage(Frozen):
    stage: int
    worker: str
    device: str
    hardware: HardwareInfo
    layers: tuple[int, int] | None
    node_count: int
    weight_bytes: int


class Measured(Frozen):
    load_ns: int | None
    stages: tuple[PlacedStage, ...]
    phases: dict[str, PhaseTime]
