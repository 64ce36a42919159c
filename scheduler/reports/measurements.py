"""Running totals of one program's timing events."""

import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import assert_never

from lahar.protocol.timing import DispatchInfo, Placed, Recorded, StageSpan, StepTimed, TimingEvent
from lahar.scheduler.reports.intervals import IntervalUnion


@dataclass(frozen=True, eq=False)
class Recording:
    """A stage's list of dispatches. Equal lists share one instance, which hashes by identity."""

    stage: int
    dispatches: tuple[DispatchInfo, ...]


@dataclass
class RecordingTotals:
    """Sums over the sampled steps that ran one recording."""

    worker: str
    dispatch_ns: list[int]
    samples: int = 0
    tokens: int = 0
    sequences: int = 0
    depth: int = 0

    def add(self, step: StepTimed, span: StageSpan) -> None:
        self.dispatch_ns = list(map(operator.add, self.dispatch_ns, span.dispatch_ns))
        self.samples += 1
        self.tokens += step.tokens
        self.sequences += step.sequences
        self.depth += step.depth


@dataclass
class WorkerTotals:
    gpu_ns: int | None = None
    host_ns: int = 0
    untimed_ns: int = 0
    setup_ns: int = 0
    sent_bytes: int = 0

    def add(self, span: StageSpan, busy_ns: int) -> None:
        if span.gpu_ns is None:
            self.untimed_ns += max(0, busy_ns - span.host_ns - span.setup_ns)
        else:
            self.gpu_ns = (self.gpu_ns or 0) + span.gpu_ns
        self.host_ns += span.host_ns
        self.setup_ns += span.setup_ns
        self.sent_bytes += span.sent_bytes


@dataclass
class PhaseTotals:
    steps: int = 0
    tokens: int = 0
    sampled_steps: int = 0
    wall_ns: int = 0
    setup_ns: int = 0
    """The part of `wall_ns` that setup took."""
    workers: dict[str, WorkerTotals] = field(default_factory=lambda: defaultdict(WorkerTotals))
    recordings: dict[Recording, RecordingTotals] = field(default_factory=dict)


class Measurements:
    """Sums one program's events. Memory grows with the shapes of step, not with the steps.

    Events of other programs are ignored. By default the program is that of the first event.
    """

    def __init__(self, program: int | None = None) -> None:
        self.program = program
        self.placed: Placed | None = None
        self.phases: dict[str, PhaseTotals] = {}
        self._recordings: dict[tuple[int, int | None], Recording] = {}
        self._distinct: dict[tuple[int, tuple[DispatchInfo, ...]], Recording] = {}
        # One clock for all phases: a decode step that is issued behind a prefill step must not
        # be charged for it.
        self._wall = IntervalUnion()
        self._busy: dict[str, IntervalUnion] = defaultdict(IntervalUnion)

    @property
    def recordings(self) -> list[Recording]:
        """The distinct recordings, oldest first."""
        return list(self._distinct.values())

    def add(self, event: TimingEvent) -> None:
        if self.program is None:
            self.program = event.program
        if event.program != self.program:
            return
        match event:
            case StepTimed():
                self._add_step(event)
            case Recorded():
                self._recordings[event.stage, event.recording] = self._distinct.setdefault(
                    (event.stage, event.dispatches), Recording(event.stage, event.dispatches)
                )
            case Placed():
                self.placed = event
            case _:
                assert_never(event)

    def _add_step(self, step: StepTimed) -> None:
        if step.phase not in self.phases:
            self.phases[step.phase] = PhaseTotals()
        phase = self.phases[step.phase]
        wall_ns = self._wall.add(step.issued_ns, step.finished_ns)
        phase.steps += 1
        phase.tokens += step.tokens
        phase.wall_ns += wall_ns
        phase.setup_ns += _setup_share_ns(step, wall_ns)
        is_sampled = False
        for span in step.stages:
            busy_ns = self._busy[span.worker].add(span.started_ns, span.finished_ns)
            phase.workers[span.worker].add(span, busy_ns)
            if recording := self._sampled_recording(span):
                is_sampled = True
                if recording not in phase.recordings:
                    zeros = [0] * len(recording.dispatches)
                    phase.recordings[recording] = RecordingTotals(span.worker, zeros)
                phase.recordings[recording].add(step, span)
        phase.sampled_steps += is_sampled

    def _sampled_recording(self, span: StageSpan) -> Recording | None:
        """None too if the recording is unknown, as it is to a listener who joined late."""
        found = self._recordings.get((span.stage, span.recording)) if span.dispatch_ns else None
        return found if found and len(found.dispatches) == len(span.dispatch_ns) else None


def _setup_share_ns(step: StepTimed, wall_ns: int) -> int:
    """Workers can set up at the same time, so their sum is capped to leave room for the work."""
    setup_ns = sum(span.setup_ns for span in step.stages)
    if not setup_ns:
        return 0
    slowest_ns = max((span.gpu_ns or 0) + span.host_ns for span in step.stages)
    return min(setup_ns, max(0, wall_ns - slowest_ns))
