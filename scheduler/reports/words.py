"""Sentences that the terminal and the pages share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from lahar.protocol.graph import ExecDomain
from lahar.protocol.timing import StagePlacement
from lahar.scheduler.reports.measured import DispatchTime, Fetches, Gaps, Measured, PhaseTime
from lahar.scheduler.reports.units import counted, duration, figure, listed, percent, size

NO_FINDINGS = "No link, worker or kernel stands out."
BANDWIDTH = "memory bandwidth"

_CAUSES = {
    "gpu": "the GPU's work takes",
    "host": "NumPy's arithmetic takes",
    "mask": "waiting for a grammar's masks takes",
    "wire": "messages between processes take",
    "gpu_idle": "waiting for the GPU to start and to signal takes",
    "worker": "launching steps and reading results back takes",
    "queue": "waiting for a worker's process takes",
    "scheduler": "the scheduler takes",
    "client": "waiting for the client takes",
}
_LEAST_PART_PCT = 2


def headline(name: str, phase: PhaseTime) -> str | None:
    """What a token costs, what takes most of it, and how near that is to the hardware's limit."""
    if not ((gaps := phase.gaps) and gaps.mean_ns > 0 and gaps.parts):
        return None
    shares = Counter[str]()
    for part in gaps.parts:
        shares[part.kind] += round(10 * part.share_pct)
    ((kind, permille),) = shares.most_common(1)
    cost = f"A {_unit(name, phase)} takes {duration(gaps.mean_ns)}"
    if permille < 1000 * gaps.unexplained_ns_per_gap / gaps.mean_ns:
        return f"{cost}, and the log does not say where most of that goes."
    rows = [
        row for row in phase.dispatches if (row.domain is ExecDomain.CPU_HOST) == (kind == "host")
    ]
    reached = ceiling_reached(rows) if kind in ("gpu", "host") else None
    limit = f", {near_the_limit(*reached)}" if reached else ""
    return f"{cost}; {_CAUSES[kind]} {min(100, permille / 10):.0f}% of that{limit}."


def ceiling_reached(rows: Sequence[DispatchTime]) -> tuple[float, str] | None:
    """The share of the nearer ceiling that these dispatches usually reach, and its name."""
    known = [row for row in rows if row.bandwidth_pct is not None and row.mean_ns]
    if not (total_ns := sum(row.ns_per_step * row.p50_ns / row.mean_ns for row in known)):
        return None
    return max(
        (sum((row.bandwidth_pct or 0) * row.ns_per_step for row in known) / total_ns, BANDWIDTH),
        (
            sum((row.compute_pct or 0) * row.ns_per_step for row in known) / total_ns,
            "arithmetic rate",
        ),
    )


def near_the_limit(pct: float, ceiling: str) -> str:
    if pct > 100 and ceiling == BANDWIDTH:
        return "faster than the device's memory, since the data fits its caches"
    return f"at {percent(min(100, pct))} of the device's {ceiling}"


def speed(name: str, phase: PhaseTime) -> str:
    steps = f"{counted(phase.steps, 'step')} of {duration(phase.ns_per_step)}"
    has_tokens = name != "graph" and phase.tokens
    parts = [f"{counted(phase.tokens, 'token')} in {steps}" if has_tokens else steps]
    if has_tokens and phase.tokens_per_s:
        parts.insert(0, f"{figure(phase.tokens_per_s)} tokens/s")
    if phase.drafted_tokens:
        guesses = counted(phase.drafted_tokens, "guessed token")
        parts.append(f"{phase.accepted_tokens:,} of {guesses} right")
    if phase.setup_ns:
        parts.append(f"plus {duration(phase.setup_ns)} of setup")
    return ", ".join(parts)


def _unit(name: str, phase: PhaseTime) -> str:
    return "token" if name == "decode" and phase.tokens == phase.steps else "step"


def path_parts(gaps: Gaps, least_pct: float = _LEAST_PART_PCT) -> Iterator[tuple[str, str, float]]:
    """Each one's kind, label and time. Small parts are summed, as noise can make one negative."""
    large = [part for part in gaps.parts if part.share_pct >= least_pct]
    rows = [(str(part.kind), part.label, part.ns_per_gap) for part in large]
    if 100 * gaps.unexplained_ns_per_gap >= least_pct * gaps.mean_ns > 0:
        rows.append(("unexplained", "unexplained", gaps.unexplained_ns_per_gap))
    yield from rows
    if (rest_ns := gaps.mean_ns - sum(ns for _, _, ns in rows)) >= 1:
        yield "setup", "everything else", rest_ns


def offloading(stages: Iterable[StagePlacement]) -> Iterator[str]:
    """What each stage keeps in the host's memory, and what that should cost."""
    for stage in stages:
        if not (own := stage.offloaded):
            continue
        cost = f"about {duration(own.token_ns)} a token" if own.token_ns else "no time"
        cache = ""
        if own.cached_share is not None:
            cache = (
                f" The GPU caches {own.cached_share:.0%} of those experts, and this assumes that "
                f"{own.assumed_hit_rate:.0%} of the ones needed are among them."
            )
        yield (
            f"{stage.worker} keeps {size(own.host_bytes)} of weights in host memory, for lack of "
            f"room on its GPU. That adds {cost}, on a bus of {figure(own.bus_gbps)} GB/s.{cache}"
        )


def fetching(fetches: Fetches) -> str:
    text = f"A step fetches {size(fetches.bytes_per_step)} from host memory"
    if fetches.ns_per_step:
        text += f", in {duration(fetches.ns_per_step)}"
    if used := fetches.expert_hits + fetches.expert_misses:
        text += f". The cache held {fetches.expert_hits / used:.0%} of the experts needed"
    return f"{text}."


def gap_lengths(name: str, phase: PhaseTime, gaps: Gaps) -> str:
    unit, when = _unit(name, phase), "after warm-up" if gaps.is_warm else "all during warm-up"
    if gaps.counted > 1:
        when += f"; median {duration(gaps.p50_ns)}, slowest 1% {duration(gaps.p99_ns)}"
    return f"{duration(gaps.mean_ns)} a {unit} ({counted(gaps.counted, unit)}, {when})"


def accuracy(phase: PhaseTime) -> Iterator[str]:
    if phase.fetches:
        yield fetching(phase.fetches)
    if gaps := phase.gaps:
        steps = counted(gaps.count, "step")
        yield f"The parts add up, to within 5%, in {gaps.explained:,} of {steps}."
    if phase.sampled_steps:
        sampled = f"Each kernel was timed in {counted(phase.sampled_steps, 'step')}"
        extra_ns, share_pct = phase.sampling_extra_ns, phase.sampling_overhead_pct
        if extra_ns is None or share_pct is None:
            yield f"{sampled}, at an unknown cost."
        elif extra_ns <= 0:
            yield f"{sampled}, which were no slower for it."
        else:
            added = f"{duration(extra_ns)} to each, or {percent(share_pct)} in all"
            yield f"{sampled}, which added {added}."


def caveats(measured: Measured) -> Iterator[str]:
    if measured.reloads:
        yield (
            f"The graph was placed again {counted(measured.reloads, 'time')}, as after a lost "
            f"worker or a restart. That took {duration(measured.reload_ns)}, which no step counts."
        )
    if measured.untraced_steps:
        yield (
            f"The log is long, so the critical path is of an even sample, which leaves out "
            f"{counted(measured.untraced_steps, 'step')}."
        )
    if measured.missing_steps:
        yield f"The log lacks {counted(measured.missing_steps, 'step')}."


def differences(graphs: tuple[str, str], before: Measured, after: Measured) -> Iterator[str]:
    """How two runs are unlike, which a comparison of their times does not show."""

    def placement(run: Measured) -> str:
        workers = counted(len({stage.worker for stage in run.stages}), "worker")
        return f"{workers} on {listed(sorted({stage.device for stage in run.stages}))}"

    are_known = before.stages and after.stages
    if are_known and graphs[0] != graphs[1]:
        yield "The graph went from {} to {}.".format(*graphs)
    if are_known and placement(before) != placement(after):
        yield f"The placement went from {placement(before)} to {placement(after)}."
    if lone := sorted(before.phases.keys() ^ after.phases.keys()):
        yield f"Only one of the runs has {listed(lone)} steps."


def clock_accuracy(measured: Measured) -> str | None:
    if (doubt_ns := measured.clock_doubt_ns) is None:
        return None
    return f"Workers' clocks are known to within {duration(doubt_ns)}."
