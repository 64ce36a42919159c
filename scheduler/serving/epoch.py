"""One placement of a program, from its loading until a worker is lost."""

from collections.abc import Callable
from dataclasses import dataclass

from lahar.protocol import messages as m
from lahar.protocol.timing import Placed, Recorded
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.planning.stages import StagePlan
from lahar.scheduler.serving.loading import Loader
from lahar.scheduler.serving.pipeline import Pipeline


@dataclass(frozen=True)
class Assignment:
    """Where an epoch is to run."""

    number: int
    placement: Placement
    peers: list[bytes]
    """By stage."""


class Epoch:
    def __init__(
        self,
        assignment: Assignment,
        send: Callable[[bytes, m.Message], None],
        by_shortcut: Callable[[m.Register, m.Message], bool],
    ) -> None:
        self.number, self.placement, self.peers = (
            assignment.number,
            assignment.placement,
            assignment.peers,
        )
        self.pipeline = Pipeline(assignment.number, assignment.placement, self._in_any_order)
        self.loader: Loader | None = None
        self.history: list[Placed | Recorded] = []
        """What a reader of its steps' timings needs first. Empty while it loads."""
        self._send, self._by_shortcut = send, by_shortcut
        self._steps_done = [0] * len(assignment.peers)
        self._stuck_s = 0.0

    def uses(self, worker: str) -> bool:
        return any(stage.worker.name == worker for stage in self.placement.stages)

    def to_stage(self, message: m.StageMessage) -> None:
        self._send(self.peers[message.stage], message)

    def _in_any_order(self, message: m.StageMessage) -> None:
        if not self._by_shortcut(self.placement.stages[message.stage].worker, message):
            self.to_stage(message)

    def note_done(self, stage: int) -> None:
        self._steps_done[stage] += 1
        self._stuck_s = 0.0

    def tick(self, seconds: float) -> tuple[StagePlan, float] | None:
        """The stage that the oldest step waits for, and how long no stage has finished one."""
        if (fewest := min(self._steps_done)) == self.pipeline.next_step:
            return None
        self._stuck_s += seconds
        return self.placement.stages[self._steps_done.index(fewest)], self._stuck_s

    def drop(self) -> None:
        for stage in self.placement.stages:
            self.to_stage(m.DropStage(epoch=self.number, stage=stage.index))
