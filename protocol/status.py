"""What a scheduler tells of itself."""

from lahar.protocol.values import Count, Frozen


class WorkerStatus(Frozen):
    name: str
    pid: int
    device: str
    memory_bytes: Count
    used_bytes: Count
    layers: tuple[Count, Count] | None
    """Of the served model, or else of the graph loaded last."""
    unused: str | None = None
    """Why that model or graph has no stage here."""


class LinkStatus(Frozen):
    """One direction of a link, as it was measured."""

    source: str
    target: str | None
    """None is the scheduler."""
    address: str | None = None
    latency_ns: float | None = None
    bytes_per_s: float | None = None
    problem: str | None = None
    """Why there is no link, in place of the three above."""


class ServingStatus(Frozen):
    running: Count
    waiting: Count
    kv_tokens: Count
    kv_tokens_used: Count
    """Without those that only the prefix cache holds."""
    preemptions: Count
    recurrent_slots: Count = 0
    recurrent_slots_used: Count = 0
    """Without those that only the prefix cache holds."""


class ClusterStatus(Frozen):
    workers: tuple[WorkerStatus, ...]
    graphs: tuple[str, ...]
    """The names of those that are loaded."""
    serving: ServingStatus | None = None
    links: tuple[LinkStatus, ...] = ()
    dropped_events: Count = 0
    """Events that did not reach the scheduler's timing log."""
