"""Running totals of one phase's gaps between tokens."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from lahar.protocol.timing import StepTimed
from lahar.scheduler.reports.distribution import Distribution, Tally
from lahar.scheduler.reports.tracing import Part, Traced

TOLERANCE = 0.05
STEPS_SHOWN = 48

_WORK = frozenset({"gpu", "host", "worker", "wire", "scheduler"})
_PAIRS_KEPT = 255


class GapSums:
    """Setup is left out of both the gaps and their parts."""

    def __init__(self) -> None:
        self.lengths = Distribution()
        self.tally = Tally()
        self.parts: dict[Part, Tally] = defaultdict(Tally)
        self.work_ns: Counter[Part] = Counter()
        """On the path or off it."""
        self.quickest_ns: dict[Part, int] = {}
        """Of each wire's messages."""
        self.unexplained_ns = 0

    def add(self, traced: Traced, gap_ns: int) -> None:
        for part, ns in traced.parts.items():
            if part.kind == "setup":
                gap_ns -= ns
            elif ns:
                self.parts[part].add(ns)
        for span in traced.spans:
            if span.part.kind in _WORK:
                self.work_ns[span.part] += span.end_ns - span.start_ns
            if span.sent_ns is not None:
                ns = span.end_ns - span.sent_ns
                self.quickest_ns[span.part] = min(ns, self.quickest_ns.get(span.part, ns))
        self.lengths.add(gap_ns)
        self.tally.add(gap_ns)
        self.unexplained_ns += traced.unexplained_ns


@dataclass
class Yield:
    """What some steps cost the workers, and the tokens that they added to answers."""

    steps: int = 0
    tokens: int = 0
    busy_ns: int = 0
    links_ns: int = 0
    """On the way from one worker to another."""


class Workloads:
    """What the workers of one placement did in its steps."""

    def __init__(self) -> None:
        self.steps = self.tokens = self.sequences = self.depth = 0
        self.sizes: Counter[str] = Counter()
        self.busy_ns: Counter[str] = Counter()
        self.launching_ns: Counter[str] = Counter()
        """The part of `busy_ns` that does not grow with a worker's share of the graph."""
        self.gpu_runs: Counter[int] = Counter()
        self.plain, self.guessing = Yield(), Yield()

    def add(self, traced: Traced) -> None:
        step = traced.step
        self.steps += 1
        self.tokens += step.tokens
        self.sequences += step.sequences
        self.depth += step.depth
        self.sizes.update(step.sizes)
        own = self.guessing if step.drafted else self.plain
        for span in traced.spans:
            if span.part.place.worker and span.part.to and span.part.to.worker:
                own.links_ns += span.end_ns - span.start_ns
            if span.part.kind in ("gpu", "host", "worker"):
                self.busy_ns[span.part.place.worker] += span.end_ns - span.start_ns
            if span.part.kind == "worker":
                self.launching_ns[span.part.place.worker] += span.end_ns - span.start_ns
        own.steps, own.tokens = own.steps + 1, own.tokens + (step.committed or 0)
        for stage in step.stages:
            own.busy_ns += (stage.gpu_ns or 0) + stage.host_ns
            self.gpu_runs[stage.stage] += len(stage.gpu_runs)


class GapTotals:
    """Setup delays whatever runs beside it, so cold steps count only if there are no others."""

    def __init__(self) -> None:
        self.count = self.explained = 0
        self.at_client = False
        self.recent: deque[Traced] = deque(maxlen=STEPS_SHOWN)
        self.slowest: Sequence[Traced] = ()
        """The warm step with the longest gap, after those that led up to it."""
        self._warm, self._cold = GapSums(), GapSums()
        self._warm_load, self._cold_load = Workloads(), Workloads()
        self._sampled: deque[StepTimed] = deque(maxlen=4)
        self._plain: StepTimed | None = None
        self._extras_ns: deque[int] = deque(maxlen=_PAIRS_KEPT)

    @property
    def is_warm(self) -> bool:
        return self._warm.lengths.count > 0

    @property
    def sums(self) -> GapSums:
        return self._warm if self.is_warm else self._cold

    @property
    def load(self) -> Workloads:
        return self._warm_load if self._warm_load.steps else self._cold_load

    @property
    def sampling_extra_ns(self) -> float | None:
        """How much longer workers take over a sampled step than over the nearest like it."""
        return median(self._extras_ns) if self._extras_ns else None

    def placed_again(self) -> None:
        self._warm_load, self._cold_load, self._plain = Workloads(), Workloads(), None
        self._sampled.clear()

    def add(self, traced: Traced, lead_up: Sequence[Traced]) -> None:
        step, is_warm = traced.step, traced.is_warm
        self.recent.append(traced)
        (self._warm_load if is_warm else self._cold_load).add(traced)
        self._pair(step)
        if (gap_ns := traced.gap_ns) is None:
            return
        self.count += 1
        self.explained += abs(traced.unexplained_ns) <= TOLERANCE * gap_ns
        self.at_client = step.delivered_ns is not None
        (self._warm if is_warm else self._cold).add(traced, gap_ns)
        if is_warm and not (self.slowest and gap_ns <= (self.slowest[-1].gap_ns or 0)):
            self.slowest = (*lead_up, traced)

    def _pair(self, step: StepTimed) -> None:
        if any(span.dispatch_ns for span in step.stages):
            self._sampled.append(step)
        else:
            self._plain = step
        if plain := self._plain:
            for sampled in [each for each in self._sampled if each.tokens == plain.tokens]:
                self._sampled.remove(sampled)
                self._extras_ns.append(_working_ns(sampled) - _working_ns(plain))


def _working_ns(step: StepTimed) -> int:
    """On the GPU, in NumPy, and from the GPU's last signal until the report."""
    return sum(
        (span.gpu_ns or 0)
        + span.host_ns
        + (
            span.reported_ns - max(span.gpu_runs[-1].signalled_ns, span.submitted_ns)
            if span.gpu_runs and span.reported_ns
            else 0
        )
        for span in step.stages
    )
