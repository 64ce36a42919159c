"""What a scheduler tells of itself."""

from typing import Literal

from lahar.protocol.values import Count, Frozen


class WorkerStatus(Frozen):
    name: str
    pid: int
    device: str
    memory_bytes: Count
    used_bytes: Count
    layers: tuple[Count, Count] | None
    """Of the served model that was used last, or else of the graph loaded last."""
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
    drafted_tokens: Count = 0
    accepted_tokens: Count = 0


class ModelStatus(Frozen):
    name: str
    state: Literal["loaded", "loading", "unloaded"]
    """One that is moving between workers, or waiting for its turn on them, is loading."""
    problem: str | None = None
    """Why its last load failed."""
    fingerprint: str | None = None
    """A hash of its weights and settings, once it has been loaded."""
    kv_cache: str = "f16"
    drafts: bool = False
    """Whether its MTP block is in use."""
    serving: ServingStatus | None = None


EventKind = Literal["joined", "lost", "drained", "loaded", "moved"]


class ClusterEvent(Frozen):
    time: float
    """In seconds since 1970."""
    kind: EventKind
    text: str


class ClusterStatus(Frozen):
    workers: tuple[WorkerStatus, ...]
    graphs: tuple[str, ...]
    """The names of those that are loaded."""
    serving: ServingStatus | None = None
    """Of the served model that was used last."""
    models: tuple[ModelStatus, ...] = ()
    links: tuple[LinkStatus, ...] = ()
    dropped_events: Count = 0
    """Events that did not reach the scheduler's timing log."""
    events: tuple[ClusterEvent, ...] = ()
    """The latest, oldest first."""
