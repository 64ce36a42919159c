"""What has lately happened to the workers and the models, for an operator to read."""

import time
from collections import deque

from lahar.protocol.status import ClusterEvent, EventKind
from lahar.protocol.timing import Placed
from lahar.scheduler.reports.units import duration, listed

EVENTS_KEPT = 100


class Journal:
    def __init__(self) -> None:
        self.events: deque[ClusterEvent] = deque(maxlen=EVENTS_KEPT)

    def add(self, kind: EventKind, text: str) -> None:
        self.events.append(ClusterEvent(time=time.time(), kind=kind, text=text))

    def placed(self, placed: Placed, paused_s: float | None, reason: str) -> None:
        """`paused_s` is how long it could not run, if it has moved."""
        workers = listed([*dict.fromkeys(stage.worker for stage in placed.stages)])
        if paused_s is None:
            self.add("loaded", f"{placed.graph} loaded on {workers} in {duration(placed.load_ns)}")
        else:
            recovery = f"and ran again after {duration(paused_s * 1e9)}"
            self.add("moved", f"{placed.graph} moved to {workers}, {recovery}: {reason}")
