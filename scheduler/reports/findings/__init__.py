"""Says in plain words what takes a run's time, and what to change."""

from collections.abc import Iterable, Iterator, Mapping

from lahar.protocol.graph import Graph
from lahar.scheduler.reports.costs import NodeCosts
from lahar.scheduler.reports.findings import balance, devices, links, overheads
from lahar.scheduler.reports.findings.evidence import Claim, Evidence, Remedy
from lahar.scheduler.reports.measured import Finding, PhaseTime
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.units import duration

MAX_FINDINGS = 8
FEWEST_STEPS = 5

_LEAST_SHARE, _MAJOR_SHARE = 0.03, 0.25
_FAULTS = ("link", "slow_worker", "lopsided_split", "host_node", "bus", "speculation")
_MORE_STEPS = {
    "decode": "Ask for a longer answer, raise -n, or use `lahar bench`.",
    "prefill": "Send a longer prompt, or use `lahar bench`.",
    "graph": "Run more steps, with --repeat.",
}


def findings(
    graph: Graph, measurements: Measurements, phases: Mapping[str, PhaseTime], costs: NodeCosts
) -> tuple[Finding, ...]:
    """Most time first, but major faults lead, and phases that never warmed up come last."""
    judged = [
        Evidence(graph, measurements, name, phase, phase.gaps, costs)
        for name, phase in phases.items()
        if phase.gaps and phase.gaps.counted >= FEWEST_STEPS and phase.gaps.mean_ns > 0
    ]
    if phases and not judged:
        return (_too_few_steps(*[*phases.items()][-1]),)
    found = {finding: remedy for evidence in judged for finding, remedy in _findings(evidence)}
    cold = {evidence.name for evidence in judged if not evidence.gaps.is_warm}
    run_ns = sum(finding.at_stake_ns for finding in found if finding.phase not in cold)

    def rank(finding: Finding) -> tuple[bool, bool, int]:
        is_major = finding.kind in _FAULTS and finding.at_stake_ns >= _MAJOR_SHARE * run_ns
        return finding.phase in cold, not is_major, -finding.at_stake_ns

    ranked = sorted(found, key=rank)[:MAX_FINDINGS]
    return tuple(_with_remedies((finding, found[finding]) for finding in ranked))


def _with_remedies(ranked: Iterable[tuple[Finding, Remedy]]) -> Iterator[Finding]:
    """A gain that two findings stated would seem to count twice, so only the first has it."""
    stated = set()
    for finding, (advice, gain_ns) in ranked:
        if gain_ns and (finding.phase, advice) in stated:
            yield finding
            continue
        stated.add((finding.phase, advice))
        if gain_ns:
            share_pct = finding.share_pct * gain_ns / finding.ns_per_gap
            advice += f" That should save about {duration(gain_ns)} a step, or {share_pct:.0f}%."
        advice = f"{finding.advice} {advice}".strip()
        yield finding.model_copy(update={"advice": advice, "gain_ns_per_gap": gain_ns or None})


def _claims(evidence: Evidence) -> Iterator[Claim]:
    """Those with a cause come first. The devices answer for the time that is left to them."""
    yield from (breaks := [*overheads.host_nodes(evidence)])
    late_ns = links.late_wakes(evidence)
    yield from links.links(evidence, late_ns)
    uneven = balance.imbalance(evidence, {claim.worker: claim.ns_per_gap for claim in breaks})
    yield from (blamed := [*links.with_late_wakes(uneven, late_ns)])
    least_ns = _LEAST_SHARE * evidence.gaps.mean_ns
    yield from devices.limits(evidence, {c.worker for c in blamed if c.ns_per_gap >= least_ns})
    slowed = {claim.worker for claim in blamed if claim.kind == "slow_worker"}
    yield from overheads.overheads(evidence, {claim.worker for claim in breaks} | slowed)


def _findings(evidence: Evidence) -> Iterator[tuple[Finding, Remedy]]:
    """No time is claimed twice, so a phase's findings add up to the whole of it at most."""
    gaps, totals = evidence.gaps, evidence.totals
    left_ns, count = gaps.mean_ns, gaps.counted * totals.steps / (totals.steps - totals.untraced)
    for claim in _claims(evidence):
        if (ns := min(claim.ns_per_gap, left_ns)) < _LEAST_SHARE * gaps.mean_ns:
            continue
        left_ns -= ns
        finding = Finding(
            kind=claim.kind,
            phase=evidence.name,
            worker=claim.worker,
            at_stake_ns=round(ns * count),
            ns_per_gap=ns,
            share_pct=100 * ns / gaps.mean_ns,
            title=claim.title.replace(duration(claim.ns_per_gap), duration(ns)),
            advice=claim.advice,
        )
        yield finding, claim.remedy


def _too_few_steps(name: str, phase: PhaseTime) -> Finding:
    steps = phase.gaps.counted if phase.gaps and phase.gaps.is_warm else 0
    return Finding(
        kind="too_few_steps",
        phase=name,
        worker=None,
        at_stake_ns=0,
        ns_per_gap=0,
        share_pct=0,
        title=f"Too few steps to tell: {steps} after warm-up, where it takes {FEWEST_STEPS}",
        advice=_MORE_STEPS[name],
    )
