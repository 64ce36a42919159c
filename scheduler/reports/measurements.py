"""Running totals of one program's timing events."""

import itertools
import operator
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import assert_never

from lahar.protocol.timing import (
    DispatchInfo,
    Placed,
    Recorded,
    StagePlacement,
    StageSpan,
    StepTimed,
    TimingEvent,
)
from lahar.scheduler.reports.clocks import Clocks
from lahar.scheduler.reports.distribution import Distribution
from lahar.scheduler.reports.gaps import GapTotals
from lahar.scheduler.reports.intervals import IntervalUnion
from lahar.scheduler.reports.tracing import Traced, Tracer

STEPS_KEPT = 500
"""At each end of a run."""

# Clocks are set afresh for each window of steps, and after a pause in which they may drift.
_WINDOW_STEPS, _PAUSE_NS = 16, 10**9
_LEAD_UP_STEPS = 4


@dataclass(frozen=True, eq=False)
class DispatchList:
    """A stage's list of dispatches. Equal lists share one instance, which hashes by identity."""

    stage: int
    dispatches: tuple[DispatchInfo, ...]
    launch_ns: int
    placement: StagePlacement | None
    reloads: int
    """How often the program had been placed again by then."""


@dataclass
class RecordingTotals:
    """Sums over the sampled steps that ran one recording."""

    worker: str
    dispatch_ns: list[int]
    spreads: list[Distribution]
    is_first_run: bool
    """A driver may compile in the first run, so the next sample replaces it."""
    samples: int = 0
    tokens: int = 0
    sequences: int = 0
    depth: int = 0
    sizes: Counter[str] = field(default_factory=Counter)

    def add(self, step: StepTimed, span: StageSpan) -> None:
        self.dispatch_ns = list(map(operator.add, self.dispatch_ns, span.dispatch_ns))
        for spread, ns in zip(self.spreads, span.dispatch_ns, strict=True):
            spread.add(ns)
        self.samples += 1
        self.tokens += step.tokens
        self.sequences += step.sequences
        self.depth += step.depth
        self.sizes.update(step.sizes)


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
    untraced: int = 0
    drafted: int = 0
    accepted: int = 0
    fetched_bytes: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    sampled_steps: int = 0
    wall_ns: int = 0
    setup_ns: int = 0
    """The part of `wall_ns` that setup took."""
    workers: dict[str, WorkerTotals] = field(default_factory=lambda: defaultdict(WorkerTotals))
    recordings: dict[DispatchList, RecordingTotals] = field(default_factory=dict)
    gaps: GapTotals = field(default_factory=GapTotals)


@dataclass(frozen=True)
class Kept:
    """A step on the timeline, with the recording of each stage that it sampled."""

    traced: Traced
    recordings: dict[int, DispatchList]


class Measurements:
    """Sums one program's events. Memory grows with the shapes of step, not with the steps.

    Events of other programs are ignored. By default the program is that of the first event.
    A program that is placed again, as after a failover, adds to the same sums.
    """

    def __init__(self, program: int | None = None) -> None:
        self.program = program
        self.placed: Placed | None = None
        """The latest placement."""
        self.load_ns: int | None = None
        self.reloads = self.reload_ns = self.missing_steps = 0
        self.device_uuids: dict[str, str] = {}
        self._phases: dict[str, PhaseTotals] = {}
        self._distinct: dict[object, DispatchList] = {}
        self._opening: list[Kept] = []
        self._closing: deque[Kept] = deque(maxlen=STEPS_KEPT)
        self._lead_up: deque[Traced] = deque(maxlen=_LEAD_UP_STEPS)
        self._window: list[tuple[StepTimed, dict[int, DispatchList]]] = []
        self._span_ids = itertools.count()
        self._start_placement()

    @property
    def recordings(self) -> list[DispatchList]:
        """The distinct recordings, oldest first."""
        return list(self._distinct.values())

    @property
    def highest_node(self) -> int:
        """Of those that the events name, or -1."""
        stages = self.placed.stages if self.placed else ()
        placed = (node for stage in stages for batch in stage.batches for node in batch)
        run = (node for each in self.recordings for x in each.dispatches for node in x.nodes)
        return max(itertools.chain(placed, run), default=-1)

    @property
    def phases(self) -> dict[str, PhaseTotals]:
        self._trace_window()
        return self._phases

    @property
    def kept(self) -> list[Kept]:
        """The first and the last steps."""
        self._trace_window()
        return [*self._opening, *self._closing]

    @property
    def clocks(self) -> Clocks:
        self._trace_window()
        return self._tracer.clocks

    def add(self, event: TimingEvent, *, traces: bool = True) -> None:
        """Tracing a step's critical path takes most of the time that it costs."""
        if self.program is None:
            self.program = event.program
        if event.program != self.program:
            return
        match event:
            case StepTimed():
                self._add_step(event, traces)
            case Recorded():
                self._add_recording(event)
            case Placed():
                # A rotated log repeats the placement.
                if event != self.placed:
                    self._place(event)
            case _:
                assert_never(event)

    def _place(self, placed: Placed) -> None:
        self._trace_window()
        if self.placed:
            self.reloads += 1
            self.reload_ns += placed.load_ns
        else:
            self.load_ns = placed.load_ns
        self.placed = placed
        self._start_placement()
        for phase in self._phases.values():
            phase.gaps.placed_again()

    def _start_placement(self) -> None:
        """Steps and recordings are numbered afresh, and a worker's name may have a new clock."""
        self._tracer = Tracer(self.placed, self._span_ids)
        self._recordings: dict[tuple[int, int | None], DispatchList] = {}
        self._last_step: int | None = None
        self._lead_up.clear()
        # One clock for all phases: a decode step that is issued behind a prefill step must not
        # be charged for it.
        self._wall = IntervalUnion()
        self._busy: dict[str, IntervalUnion] = defaultdict(IntervalUnion)

    def _add_recording(self, event: Recorded) -> None:
        stages = self.placed.stages if self.placed else ()
        placement = next((stage for stage in stages if stage.stage == event.stage), None)
        self._recordings[event.stage, event.recording] = self._distinct.setdefault(
            (self.reloads, event.stage, event.dispatches),
            DispatchList(event.stage, event.dispatches, event.launch_ns, placement, self.reloads),
        )
        if placement and event.device_uuid:
            self.device_uuids[placement.worker] = event.device_uuid

    def _trace_window(self) -> None:
        window, self._window = self._window, []
        steps = self._tracer.trace([step for step, _ in window]) if window else []
        for traced, (step, recordings) in zip(steps, window, strict=True):
            self._phases[step.phase].gaps.add(traced, self._lead_up)
            self._lead_up.append(traced)
            kept = self._opening if len(self._opening) < STEPS_KEPT else self._closing
            kept.append(Kept(traced, recordings))

    def _add_step(self, step: StepTimed, traces: bool) -> None:
        if step.phase not in self._phases:
            self._phases[step.phase] = PhaseTotals()
        if self._last_step is not None:
            self.missing_steps += max(0, step.step - self._last_step - 1)
        self._last_step, phase = step.step, self._phases[step.phase]
        wall_ns = self._wall.add(step.issued_ns, step.finished_ns)
        phase.steps += 1
        phase.tokens += step.tokens
        phase.drafted += (drafted := min(step.drafted, step.tokens))
        phase.accepted += min(step.accepted, drafted)
        phase.wall_ns += wall_ns
        phase.setup_ns += _setup_share_ns(step, wall_ns)
        sampled = {}
        for span in step.stages:
            busy_ns = self._busy[span.worker].add(span.started_ns, span.finished_ns)
            phase.workers[span.worker].add(span, busy_ns)
            phase.fetched_bytes += span.fetched_bytes
            phase.expert_hits += span.expert_hits
            phase.expert_misses += span.expert_misses
            if recording := self._sampled_recording(span):
                sampled[span.stage] = recording
                totals = phase.recordings.get(recording)
                if totals is None or totals.is_first_run:
                    zeros = [0] * len(recording.dispatches)
                    phase.recordings[recording] = RecordingTotals(
                        span.worker,
                        zeros,
                        [Distribution() for _ in zeros],
                        is_first_run=totals is None and span.setup_ns > 0,
                    )
                phase.recordings[recording].add(step, span)
        phase.sampled_steps += bool(sampled)
        if not traces:
            phase.untraced += 1
            return
        if self._window and step.issued_ns - self._window[-1][0].finished_ns > _PAUSE_NS:
            self._trace_window()
        self._window.append((step, sampled))
        if len(self._window) == _WINDOW_STEPS:
            self._trace_window()

    def _sampled_recording(self, span: StageSpan) -> DispatchList | None:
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
