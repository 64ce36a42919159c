"""Sentences that the terminal and the pages share."""

from collections.abc import Iterable, Iterator

from lahar.protocol.graph import ExecDomain
from lahar.protocol.timing import StagePlacement
from lahar.scheduler.reports.measured import Fetches, Gaps, Measured, PhaseTime
from lahar.scheduler.reports.units import counted, duration, figure, listed, percent, size

NO_FINDINGS = "No link, worker or kernel stands out."


def speed(phase: PhaseTime) -> str:
    steps = f"{counted(phase.steps, 'step')} of {duration(phase.ns_per_step)}"
    parts = [f"{counted(phase.tokens, 'token')} in {steps}" if phase.tokens else steps]
    if phase.tokens_per_s:
        parts.insert(0, f"{figure(phase.tokens_per_s)} tokens/s")
    if phase.drafted_tokens:
        guesses = counted(phase.drafted_tokens, "guessed token")
        parts.append(f"{phase.accepted_tokens:,} of {guesses} right")
    if phase.setup_ns:
        parts.append(f"plus {duration(phase.setup_ns)} setup")
    return ", ".join(parts)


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


def gap_lengths(gaps: Gaps) -> str:
    which = counted(gaps.counted, "warm gap" if gaps.is_warm else "cold gap")
    spread = f"p50 {duration(gaps.p50_ns)}, p99 {duration(gaps.p99_ns)}"
    return f"{which} of {duration(gaps.mean_ns)} at the {gaps.clock} ({spread})"


def verdict(phase: PhaseTime) -> str | None:
    """How near the kernels come to the device's limits."""
    kernels = [row for row in phase.kernels if row.domain is ExecDomain.GPU_COMPUTE]
    known = [row for row in kernels if row.bandwidth_pct is not None]
    if not (phase.gaps and (total_ns := sum(row.ns_per_step for row in known))):
        return None
    share_pct = sum(part.share_pct for part in phase.gaps.parts if part.kind == "gpu")
    used_pct, ceiling = max(
        (sum((row.bandwidth_pct or 0) * row.ns_per_step for row in known), "bandwidth"),
        (sum((row.compute_pct or 0) * row.ns_per_step for row in known), "arithmetic rate"),
    )
    return (
        f"GPU kernels are {share_pct:.0f}% of the critical path, and run at "
        f"{percent(used_pct / total_ns)} of the measured {ceiling}."
    )


def accuracy(phase: PhaseTime) -> Iterator[str]:
    if phase.fetches:
        yield fetching(phase.fetches)
    if gaps := phase.gaps:
        yield f"Spans explain {gaps.explained:,} of {counted(gaps.count, 'gap')} to within 5%."
    if phase.sampled_steps:
        sampled = f"{phase.sampled_steps:,} of {counted(phase.steps, 'step')} timed each dispatch"
        extra_ns, share_pct = phase.sampling_extra_ns, phase.sampling_overhead_pct
        if extra_ns is None or share_pct is None:
            yield f"{sampled}; no plain step was like them, so their overhead is unknown."
        elif extra_ns <= 0:
            yield f"{sampled}, and took no longer for it."
        else:
            yield f"{sampled}, for {duration(extra_ns)} more each, or {percent(share_pct)} in all."


def caveats(measured: Measured) -> Iterator[str]:
    if measured.reloads:
        yield (
            f"The graph was placed again {counted(measured.reloads, 'time')}, as after a lost "
            f"worker or a restart. That took {duration(measured.reload_ns)}, which is in no gap."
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
