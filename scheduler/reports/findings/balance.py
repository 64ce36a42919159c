"""Findings that weigh one worker against another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Self

from lahar.scheduler.reports.findings.evidence import Claim, Evidence, Remedy, pins
from lahar.scheduler.reports.units import duration, figure

_SLOWER, _HEAVIER = 1.5, 1.25
# A far smaller stage is slower for each byte on any device, because of its fixed costs.
_LEAST_COMPARABLE = 0.05
# Of the workers' summed time. A shorter gap shows that their steps overlap.
_OVERLAPPED = 0.9


@dataclass
class Paces:
    """By worker, in a mean step."""

    busy_ns: dict[str, float]
    working_ns: dict[str, float]
    """Without the fixed cost of a step."""
    work: Mapping[str, float]
    """Bytes or operations, whichever explains the times better."""
    other_work: Mapping[str, float]

    @classmethod
    def of(cls, evidence: Evidence, host_ns: Mapping[str | None, float]) -> Self | None:
        load, workers = evidence.totals.gaps.load, evidence.workers
        if not load.steps or len(workers) < 2:
            return None
        busy = {x: max(1, load.busy_ns[x] / load.steps - host_ns.get(x, 0)) for x in workers}
        fixed_ns = min(load.launching_ns[x] for x in workers) / load.steps
        working = {x: max(1, busy[x] - fixed_ns) for x in workers}
        if not evidence.knows_work:
            are_alike = len({stage.device for stage in evidence.stages}) == 1
            return cls(busy, working, working, working) if are_alike else None

        def spread(work: Mapping[str, float]) -> float:
            paces = [working[x] / work[x] for x in workers]
            return max(paces) / min(paces)

        kinds = sorted((work for work in evidence.work if all(work.values())), key=spread)
        return cls(busy, working, kinds[0], kinds[-1]) if kinds else None

    @property
    def best(self) -> str:
        return min(self.work, key=self.pace)

    def pace(self, worker: str) -> float:
        return self.working_ns[worker] / self.work[worker]

    def share(self, worker: str) -> float:
        return self.work[worker] / sum(self.work.values())


def on_one_worker(evidence: Evidence, paces: Paces | None = None) -> Remedy | None:
    """As the planner has it, a stage's time is its work at its device's pace."""
    if not (paces := paces or Paces.of(evidence, {})):
        return None
    best = paces.best
    step_ns = paces.working_ns[best] / paces.share(best)
    if any(stage.device == "cpu" for stage in evidence.stages if stage.worker == best):
        step_ns += paces.busy_ns[best] - paces.working_ns[best]  # No GPU hides its fixed cost.
    return evidence.alone_on(best, step_ns)


def imbalance(evidence: Evidence, host_ns: Mapping[str | None, float]) -> Iterator[Claim]:
    """A worker's excess time is split into being slower, and having more to do."""
    if paces := Paces.of(evidence, host_ns):
        yield from _slow_workers(evidence, paces)
        yield from _lopsided_split(evidence, paces)


def _slow_workers(evidence: Evidence, paces: Paces) -> Iterator[Claim]:
    work, other, best = paces.work, paces.other_work, paces.best
    for worker, working_ns in paces.working_ns.items():
        # Stages differ in their mix of bytes and operations, so it must be slower by both.
        more_work = max(work[worker] / work[best], other[worker] / other[best])
        ratio = working_ns / paces.working_ns[best] / more_work
        if ratio < _SLOWER or work[worker] < _LEAST_COMPARABLE * work[best]:
            continue
        on_path_ns = min(working_ns, evidence.on_path(worker, "gpu", "host", "worker"))
        remedies = filter(None, (_rebalanced(evidence, paces), on_one_worker(evidence, paces)))
        remedy = max(remedies, key=lambda each: each.gain_ns, default=Remedy())
        devices = {stage.device for stage in evidence.stages if stage.worker in (worker, best)}
        cause = (
            "Its device is another kind." if len(devices) > 1 else "Look for another load on it."
        )
        yield Claim(
            "slow_worker",
            worker,
            on_path_ns * (1 - 1 / ratio),
            f"{worker} is {figure(ratio)} times as slow as {best} for the same work",
            f"It takes {duration(paces.busy_ns[worker])} for {paces.share(worker):.0%} of the "
            f"work. {cause}",
            remedy,
        )


def _lopsided_split(evidence: Evidence, paces: Paces) -> Iterator[Claim]:
    busy = paces.busy_ns
    heaviest, mean_ns = max(busy, key=busy.__getitem__), fmean(busy.values())
    extra_ns = (paces.work[heaviest] - fmean(paces.work.values())) * paces.pace(paces.best)
    if busy[heaviest] < _HEAVIER * mean_ns or paces.share(heaviest) * len(busy) < _HEAVIER:
        return
    remedy = _rebalanced(evidence, paces) or Remedy(
        "An even split would speed up long prompts and several streams, but not this run, whose "
        "stages take turns."
    )
    yield Claim(
        "lopsided_split",
        heaviest,
        min(extra_ns, busy[heaviest] - mean_ns),
        f"The split is lopsided: {heaviest} has {paces.share(heaviest):.0%} of the work",
        f"Its stage takes {duration(busy[heaviest])}, and the lightest "
        f"{duration(min(busy.values()))}.",
        remedy,
    )


def _rebalanced(evidence: Evidence, paces: Paces) -> Remedy | None:
    """Layers in proportion to speed. It gains only where the stages work at once."""
    layers = [layer for stage in evidence.stages for layer in stage.layers or ()]
    workers, busy = evidence.workers, paces.busy_ns
    if not layers or evidence.gaps.mean_ns > _OVERLAPPED * sum(busy.values()):
        return None
    first, count = min(layers), max(layers) + 1 - min(layers)
    speeds = [1 / paces.pace(worker) for worker in workers]
    cuts = [0, *(round(count * reached / sum(speeds)) for reached in accumulate(speeds))]
    spans = {w: (a, b) for w, a, b in zip(workers, cuts, cuts[1:], strict=False) if b > a}
    longest_ns = max(
        paces.working_ns[w] / paces.share(w) * (b - a) / count + busy[w] - paces.working_ns[w]
        for w, (a, b) in spans.items()
    )
    setting = pins({worker: (first + a, first + b - 1) for worker, (a, b) in spans.items()})
    gain_ns = min(evidence.gaps.mean_ns, max(busy.values())) - longest_ns
    return Remedy(f"Even it out, with {setting}.", gain_ns) if gain_ns > 0 else None
