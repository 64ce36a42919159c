"""Follows the critical path through a program's steps.

Each instant of a step waits for the latest of a few earlier ones, and carries the time that its
path has spent in each part. A gap between tokens is explained by the difference between two such
paths. Time that no span covers is in neither, and so is left unexplained.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from lahar.protocol.steps import MAX_STEPS_IN_FLIGHT
from lahar.protocol.timing import GpuRun, Placed, StageSpan, StepTimed
from lahar.scheduler.reports.clocks import CLIENT, SCHEDULER, Clock, Clocks, Crossing

Kind: TypeAlias = Literal[
    "queue", "worker", "setup", "host", "gpu_idle", "gpu", "mask", "wire", "scheduler", "client"
]

_REMEMBERED = 2 * MAX_STEPS_IN_FLIGHT


class Part(NamedTuple):
    kind: Kind
    place: Clock
    to: Clock | None = None
    """The far end of a wire."""


_CLIENT = Part("client", CLIENT)


class Span(NamedTuple):
    """Its instants are on the scheduler's timeline."""

    id: int
    after: int | None
    """The span that it waited for."""
    part: Part
    start_ns: int
    end_ns: int
    stage: int | None
    sent_ns: int | None = None
    """When a wire's message left. The span starts later if the receiver was busy."""


@dataclass(frozen=True)
class Traced:
    step: StepTimed
    spans: Sequence[Span]
    last_span: int | None
    result_ns: int
    is_warm: bool
    """Whether neither it nor a step in flight ahead of it paid for setup."""
    continues: bool
    """Whether its path can lead back into the step before."""
    gap_ns: int | None
    """From the result before, or from its issue if nothing was running. None if that is unknown."""
    parts: Mapping[Part, int]

    @property
    def unexplained_ns(self) -> int:
        return (self.gap_ns or 0) - sum(self.parts.values())


class _Mark(NamedTuple):
    at_ns: int
    clock: Clock
    path: Mapping[Part, int]
    span: int | None


class _Awaited(NamedTuple):
    step: int
    stage: int
    arrived_ns: int


class _Pause(NamedTuple):
    """The GPU had run a step's layers, and idled until its masks came."""

    until_ns: int
    ns: int


class Tracer:
    """Takes the steps of one placement, in order."""

    def __init__(self, placed: Placed | None, ids: Iterator[int]) -> None:
        self.clocks = Clocks()
        stages = placed.stages if placed else ()
        self._on_cpu = {stage.stage for stage in stages if stage.device == "cpu"}
        self._ids = ids
        self._spans: list[Span] = []
        self._stage: int | None = None
        self._cold_until_ns = -1
        self._forget()

    def _forget(self) -> None:
        self._steps: deque[StepTimed] = deque(maxlen=_REMEMBERED)
        self._finished: dict[tuple[int, int], _Mark] = {}
        self._launched: dict[tuple[int, str], _Mark] = {}
        self._freed: dict[Clock, deque[_Mark]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._runs: dict[Clock, deque[tuple[GpuRun, _Mark]]] = defaultdict(lambda: deque(maxlen=16))
        self._retired: deque[tuple[_Mark, int]] = deque(maxlen=_REMEMBERED)
        self._last_issued: _Mark | None = None
        self._last_result: _Mark | None = None

    def trace(self, steps: Sequence[StepTimed]) -> list[Traced]:
        """The steps' messages set the clocks, so the more steps, the tighter."""
        known = {step.step: step for step in (*self._steps, *steps)}
        crossings = (crossing for step in steps for crossing in _crossings(step, known))
        client_ns = self.clocks.offsets_ns.get(CLIENT, 0)
        self.clocks.update(crossings, steps[0].issued_ns, steps[-1].finished_ns)
        if (last := self._last_result) and last.clock == CLIENT:
            # Deliveries are measured from the quickest so far, and two are about to be compared.
            ns = last.path.get(_CLIENT, 0) + client_ns - self.clocks.offsets_ns[CLIENT]
            self._last_result = last._replace(path={**last.path, _CLIENT: ns})
        return [self._trace(step, known) for step in steps]

    def _trace(self, step: StepTimed, known: Mapping[int, StepTimed]) -> Traced:
        if self._steps and step.step != self._steps[-1].step + 1:
            self._forget()
        self._spans, self._stage, before = [], None, self._last_result
        # A decode step continues a sequence, so its client has been waiting since the last token.
        is_fresh = not before or (step.phase != "decode" and _is_idle(self._steps[-1], step))
        issued = _Mark(step.issued_ns, SCHEDULER, {}, None) if is_fresh else self._issued(step)
        if is_fresh:
            self._forget()
        self._last_issued, reports = issued, []
        # Stages that share a worker need not run in the order of their numbers.
        stages = zip(step.stages, _returns(step), strict=False)
        for span, returned_ns in sorted(stages, key=lambda pair: self._start_ns(pair[0])):
            self._stage = span.stage
            reported = self._run_stage(step, span, issued, _awaited(step, span, known))
            reports.append(self._carry(reported, SCHEDULER, returned_ns))
        self._stage = None
        returned = _latest(reversed(reports)) or issued
        result = self._then(returned, "scheduler", step.finished_ns)
        self._retired.append((returned, step.finished_ns))
        self._freed[SCHEDULER].append(result)
        if step.delivered_ns is not None:
            result = self._span(result, _CLIENT, CLIENT, step.delivered_ns)
        self._steps.append(step)
        self._last_result = result
        if any(span.setup_ns for span in step.stages):
            self._cold_until_ns = step.finished_ns
        is_warm = step.issued_ns > self._cold_until_ns
        result_ns = result.at_ns - self.clocks.offsets_ns[result.clock]
        traced = partial(Traced, step, self._spans, result.span, result_ns, is_warm, not is_fresh)
        if not before and step.step:
            return traced(None, {})
        origin = before if before and not is_fresh else issued
        parts = {part: ns - origin.path.get(part, 0) for part, ns in result.path.items()}
        parts |= {part: -ns for part, ns in origin.path.items() if part not in parts}
        return traced(result_ns - (origin.at_ns - self.clocks.offsets_ns[origin.clock]), parts)

    def _start_ns(self, span: StageSpan) -> int:
        return span.started_ns - self.clocks.offsets_ns[Clock("worker", span.worker)]

    def _issued(self, step: StepTimed) -> _Mark:
        assert self._last_issued
        for returned, finished_ns in reversed(self._retired):
            if returned.at_ns <= step.issued_ns <= finished_ns or (
                not step.returned_ns and returned.at_ns <= step.issued_ns
            ):
                return self._then(returned, "scheduler", step.issued_ns)
        cause = _latest([self._last_issued, *self._freed[SCHEDULER]], step.issued_ns)
        # A step whose masks follow it waits for no client.
        part = Part("scheduler", SCHEDULER) if any(x.mask_ns for x in step.stages) else _CLIENT
        return self._span(cause or self._last_issued, part, SCHEDULER, step.issued_ns)

    def _run_stage(
        self, step: StepTimed, span: StageSpan, issued: _Mark, awaited: _Awaited | None
    ) -> _Mark:
        clock = Clock("worker", span.worker)
        needs = [self._carry(issued, clock, span.received_ns)]
        if awaited and (sent := self._finished.get((awaited.step, awaited.stage))):
            needs.append(self._carry(sent, clock, awaited.arrived_ns))
        if launched := self._launched.get((span.stage, span.worker)):
            needs.append(launched)
        started = self._then(_latest(needs) or needs[0], "queue", span.started_ns)
        if span.gpu_runs or (span.gpu_ns is None and span.stage in self._on_cpu):
            finished = self._work(span, started)
        else:
            finished = self._unplaced_work(step, span, started)
        if span.drawn_ns and step.drawn_ns:
            ran = _latest((ended for _, ended in self._runs[clock]), span.drawn_ns) or started
            drawn = self._carry(self._then(ran, "worker", span.drawn_ns), SCHEDULER, step.drawn_ns)
            self._retired.append((drawn, min(step.returned_ns, default=step.finished_ns)))
        self._finished[step.step, span.stage] = finished
        self._finished.pop((step.step - _REMEMBERED, span.stage), None)
        reported = self._then(finished, "worker", span.reported_ns or span.finished_ns)
        self._freed[clock].extend((self._launched[span.stage, span.worker], reported))
        return reported

    def _work(self, span: StageSpan, mark: _Mark) -> _Mark:
        """A stretch on the CPU leads up to each run, from the last submission or fence before."""
        runs = span.gpu_runs
        ends_on_gpu = bool(runs) and runs[-1].signalled_ns > span.submitted_ns
        last_ns = span.finished_ns if ends_on_gpu else span.submitted_ns
        ends = [*(run.submitted_ns for run in runs), last_ns]
        paused_ns = _paused_ns(span)
        timed = _share_out(span, paused_ns, [*_stretches_ns(span, ends)])
        paused = next((x for x in reversed(runs) if x.ended_ns - x.began_ns >= paused_ns > 0), None)
        instants = [mark]
        for inside, end_ns, run in itertools.zip_longest(timed, ends, runs):
            mark = _latest(reversed(instants), end_ns) or mark
            for kind, ns in inside:
                mark = self._then(mark, kind, mark.at_ns + ns)
            mark = self._then(mark, "worker", end_ns)
            if run:
                pause = _Pause(span.submitted_ns, paused_ns) if run is paused else None
                handed_over, mark = self._run_on_gpu(mark, run, pause)
                instants += handed_over, mark
                if ends_on_gpu and run is runs[-1]:
                    launched = self._then(handed_over, "worker", span.submitted_ns)
                    self._launched[span.stage, span.worker] = launched
        if not ends_on_gpu:
            self._launched[span.stage, span.worker] = mark
        return self._then(mark, "queue", span.finished_ns)

    def _run_on_gpu(
        self, submitted: _Mark, run: GpuRun, pause: _Pause | None
    ) -> tuple[_Mark, _Mark]:
        """When the worker could submit the last of it, and when it saw the fence."""
        clock, earlier = submitted.clock, self._runs[submitted.clock]
        began_ns = self.clocks.began_ns(clock, run)
        behind = next((x for x in reversed(earlier) if x[0].submitted_ns < run.submitted_ns), None)
        if behind and behind[1].at_ns > submitted.at_ns:
            idle_ns = run.began_ns - behind[0].ended_ns
            began = self._span(behind[1], Part("gpu_idle", clock), clock, began_ns, idle_ns)
        else:
            began = self._then(submitted, "gpu_idle", began_ns)
        ended_ns = began_ns + run.ended_ns - run.began_ns
        if pause:
            resumed_ns = min(max(pause.until_ns, began_ns + pause.ns), ended_ns)
            waiting = self._then(began, "gpu", resumed_ns - pause.ns)
            began = submitted = self._then(waiting, "mask", resumed_ns)
        earlier.append((run, ended := self._then(began, "gpu", ended_ns)))
        return submitted, self._then(ended, "gpu_idle", run.signalled_ns)

    def _unplaced_work(self, step: StepTimed, span: StageSpan, mark: _Mark) -> _Mark:
        """Without the GPU's instants only durations are known, and the rest goes unexplained."""
        mark = self._then(mark, "setup", mark.at_ns + span.setup_ns)
        mark = self._then(mark, "host", mark.at_ns + span.host_ns)
        if not span.host_ns:
            mark = self._then(mark, "worker", span.submitted_ns)
        self._launched[span.stage, span.worker] = mark._replace(at_ns=span.submitted_ns)
        ahead = self._finished.get((step.step - 1, span.stage))
        mark = ahead if ahead and ahead.at_ns > span.submitted_ns else mark
        gpu = Part("gpu", mark.clock)
        return self._span(mark, gpu, mark.clock, span.finished_ns, span.gpu_ns or 0)

    def _carry(self, sent: _Mark, target: Clock, arrived_ns: int) -> _Mark:
        """A message that sat unread behind the receiver's own work was not held up by the wire."""
        if sent.clock == target:
            return self._then(sent, "worker", arrived_ns)
        busy = _latest(self._freed[target], arrived_ns)
        due_ns = sent.at_ns + self.clocks.least_lag_ns(sent.clock, target)
        cause = busy if busy and busy.at_ns > due_ns else sent
        sent_ns = sent.at_ns - self.clocks.offsets_ns[sent.clock]
        return self._span(
            cause, Part("wire", sent.clock, target), target, arrived_ns, None, sent_ns
        )

    def _then(self, mark: _Mark, kind: Kind, end_ns: int) -> _Mark:
        if end_ns == mark.at_ns:
            return mark
        return self._span(mark, Part(kind, mark.clock), mark.clock, end_ns, end_ns - mark.at_ns)

    def _span(
        self,
        mark: _Mark,
        part: Part,
        clock: Clock,
        end_ns: int,
        ns: int | None = None,
        sent_ns: int | None = None,
    ) -> _Mark:
        offsets = self.clocks.offsets_ns
        shared_ns = end_ns - offsets[clock]
        if ns is None:
            ns = shared_ns - (mark.at_ns - offsets[mark.clock])
        if ns <= 0:
            return _Mark(end_ns, clock, mark.path, mark.span)
        id = next(self._ids)
        self._spans.append(
            Span(id, mark.span, part, shared_ns - ns, shared_ns, self._stage, sent_ns)
        )
        return _Mark(end_ns, clock, {**mark.path, part: mark.path.get(part, 0) + ns}, id)


def _latest(marks: Iterable[_Mark], until_ns: int = 2**63) -> _Mark | None:
    found = None
    for mark in marks:
        if mark.at_ns <= until_ns and (found is None or mark.at_ns > found.at_ns):
            found = mark
    return found


def _is_idle(before: StepTimed, step: StepTimed) -> bool:
    return step.issued_ns > before.finished_ns


def _returns(step: StepTimed) -> Iterable[int]:
    return itertools.chain(step.returned_ns, itertools.repeat(step.finished_ns))


def _stretches_ns(span: StageSpan, ends: Sequence[int]) -> Iterator[int]:
    for count, end_ns in enumerate(ends):
        before = (
            ns for run in span.gpu_runs[:count] for ns in (run.submitted_ns, run.signalled_ns)
        )
        yield end_ns - max((ns for ns in before if ns <= end_ns), default=span.started_ns)


def _paused_ns(span: StageSpan) -> int:
    """The part of its wait for masks that lies inside a run on the GPU."""
    runs_ns = sum(run.ended_ns - run.began_ns for run in span.gpu_runs)
    return min(span.mask_ns, max(0, runs_ns - (span.gpu_ns or 0)))


def _share_out(span: StageSpan, paused_ns: int, lengths: list[int]) -> list[list[tuple[Kind, int]]]:
    """Setup, masks and NumPy ops are timed for a whole stage. They go to its longest stretches."""
    inside: list[list[tuple[Kind, int]]] = [[] for _ in lengths]
    totals: dict[Kind, int] = {
        "setup": span.setup_ns,
        "mask": span.mask_ns - paused_ns,
        "host": span.host_ns,
    }
    for kind, left_ns in totals.items():
        while left_ns and (longest := max(lengths)) > 0:
            at, taken_ns = lengths.index(longest), min(left_ns, longest)
            inside[at].append((kind, taken_ns))
            lengths[at] -= taken_ns
            left_ns -= taken_ns
    return inside


def _awaited(step: StepTimed, span: StageSpan, known: Mapping[int, StepTimed]) -> _Awaited | None:
    """The last message that a stage needed from another."""
    if span.reported_ns is None:
        # Older logs do not say. Their stages formed a chain, whose end fed its start.
        if span.stage:
            return _Awaited(step.step, span.stage - 1, span.started_ns)
        before = known.get(step.step - 1)
        if before and step.phase == "decode" and before.sequences == step.sequences == 1:
            is_split = len(step.stages) > 1 and span.started_ns > before.stages[0].finished_ns
            return (
                _Awaited(before.step, len(step.stages) - 1, span.started_ns) if is_split else None
            )
    elif span.arrived_ns is not None and span.source is not None:
        return _Awaited(step.step, span.source, span.arrived_ns)
    elif span.arrived_ns is not None and span.fed_by is not None and span.fed_by in known:
        for sampler in known[span.fed_by].stages:
            if sampler.sent_tokens:
                return _Awaited(span.fed_by, sampler.stage, span.arrived_ns)
    return None


def _crossings(step: StepTimed, known: Mapping[int, StepTimed]) -> Iterator[Crossing]:
    for span, returned_ns in zip(step.stages, _returns(step), strict=False):
        clock, gpu = Clock("worker", span.worker), Clock("gpu", span.worker)
        yield SCHEDULER, step.issued_ns, clock, span.received_ns
        yield clock, span.reported_ns or span.finished_ns, SCHEDULER, returned_ns
        for run in span.gpu_runs:
            yield clock, run.submitted_ns, gpu, run.began_ns
            yield gpu, run.ended_ns, clock, run.signalled_ns
        # What an older log leaves to guesswork must not set a clock.
        if (awaited := _awaited(step, span, known)) and (span.reported_ns or span.stage):
            for sender in known[awaited.step].stages:
                if sender.stage == awaited.stage:
                    yield Clock("worker", sender.worker), sender.finished_ns, clock, awaited[2]
    if step.delivered_ns is not None:
        yield SCHEDULER, step.finished_ns, CLIENT, step.delivered_ns
