"""What got slower or faster between two runs, beyond their noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, get_args

from lahar.protocol.values import Frozen
from lahar.scheduler.reports.measured import Measured, PartTime, PhaseTime, part_label
from lahar.scheduler.reports.tracing import Kind

FEWEST_SAMPLES = 5

_STANDARD_ERRORS = 3
# Two runs differ by more than the steps of one do, so smaller changes than these are never named.
_LEAST_CHANGE, _LEAST_SHARE_OF_STEP = 0.05, 0.01

_Table = Literal["gap", "part", "kernel"]


class Change(Frozen):
    table: _Table
    name: str
    before_ns: float
    after_ns: float
    noise_ns: float
    verdict: Literal["slower", "faster", "same", "too_few_samples"]


class PhaseChanges(Frozen):
    tokens_per_step_before: float
    tokens_per_step_after: float
    changes: tuple[Change, ...]
    """By table, with the largest changes first."""


class Comparison(Frozen):
    format: str = "lahar-comparison"
    version: int = 1
    phases: dict[str, PhaseChanges]


class _Figure(NamedTuple):
    ns: float = 0
    error_ns: float = 0
    doubt_ns: float = 0
    """From the clocks, which no number of samples shrinks."""


def compare(before: Measured, after: Measured) -> Comparison:
    return Comparison(
        phases={
            name: _compare_phase(name, before, after)
            for name in after.phases
            if name in before.phases
        }
    )


def _compare_phase(name: str, *runs: Measured) -> PhaseChanges:
    before, after = (run.phases[name] for run in runs)
    old, new = (
        dict(_figures(run.phases[name], run.clock_doubt_ns or 0, names))
        for run, names in zip(runs, _shared_names(before, after), strict=True)
    )
    gaps = min(x.gaps.counted if x.gaps and x.gaps.is_warm else 0 for x in (before, after))
    samples = {"gap": gaps, "part": gaps, "kernel": min(before.sampled_steps, after.sampled_steps)}
    step_ns = max(x.gaps.mean_ns if x.gaps else 0 for x in (before, after))
    changes = [_change(key, old, new, samples[key[0]], step_ns) for key in old | new]
    changes.sort(key=lambda x: (get_args(_Table).index(x.table), -abs(x.after_ns - x.before_ns)))
    return PhaseChanges(
        tokens_per_step_before=before.tokens / before.steps,
        tokens_per_step_after=after.tokens / after.steps,
        changes=tuple(changes),
    )


def _shared_names(before: PhaseTime, after: PhaseTime) -> tuple[dict[str, str], dict[str, str]]:
    """Each run's workers by their names in the later run, or none if they cannot be paired.

    A worker's default name changes when it restarts.
    """
    old, new = ([each.worker for each in phase.workers] for phase in (before, after))
    if len(old) != len(new):
        return {}, {}
    same = {name: name for name in new}
    renamed = zip((x for x in old if x not in new), (x for x in new if x not in old), strict=True)
    return same | dict(renamed), same


def _figures(
    phase: PhaseTime, clock_doubt_ns: int, names: Mapping[str, str]
) -> Iterator[tuple[tuple[_Table, str], _Figure]]:
    if gaps := phase.gaps:
        yield ("gap", "whole gap"), _Figure(gaps.mean_ns, gaps.error_ns)
        yield ("part", "unexplained"), _Figure(gaps.unexplained_ns_per_gap)
        by_kind: dict[Kind, list[PartTime]] = defaultdict(list)
        for part in gaps.parts:
            by_kind[part.kind].append(part)
            if names:
                label = part_label(
                    part.kind, names.get(part.worker or ""), names.get(part.to or "")
                )
                doubt_ns = clock_doubt_ns if part.kind == "wire" else 0
                yield ("part", label), _Figure(part.ns_per_gap, part.error_ns, doubt_ns)
        # What a clock's error adds to one wire it takes from the next, so their sum is free of it.
        for kind, parts in by_kind.items():
            total = _Figure(sum(x.ns_per_gap for x in parts), sum(x.error_ns for x in parts))
            if kind == "wire":
                yield ("part", "all wires"), total
            elif not names:
                yield ("part", part_label(kind, None, None)), total
    for kernel in phase.kernels:
        yield ("kernel", kernel.kernel), _Figure(kernel.p50_ns_per_step, kernel.error_ns)


def _change(
    key: tuple[_Table, str],
    old: Mapping[tuple[_Table, str], _Figure],
    new: Mapping[tuple[_Table, str], _Figure],
    samples: int,
    step_ns: float,
) -> Change:
    before, after = old.get(key, _Figure()), new.get(key, _Figure())
    noise_ns = max(
        _STANDARD_ERRORS * math.hypot(before.error_ns, after.error_ns),
        before.doubt_ns + after.doubt_ns,
        _LEAST_CHANGE * max(before.ns, after.ns),
        _LEAST_SHARE_OF_STEP * step_ns,
    )
    return Change(
        table=key[0],
        name=key[1],
        before_ns=before.ns,
        after_ns=after.ns,
        noise_ns=noise_ns,
        verdict="too_few_samples"
        if samples < FEWEST_SAMPLES
        else "same"
        if abs(after.ns - before.ns) <= noise_ns
        else "slower"
        if after.ns > before.ns
        else "faster",
    )
