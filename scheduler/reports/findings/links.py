"""Findings about links, and about workers that are late to read them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from lahar.scheduler.reports.clocks import SCHEDULER
from lahar.scheduler.reports.findings.balance import on_one_worker
from lahar.scheduler.reports.findings.evidence import Claim, Evidence, Remedy
from lahar.scheduler.reports.tracing import Part
from lahar.scheduler.reports.units import duration, size

_UNEVEN = 3
# Below this, a message's size hardly adds to its time on any link.
_SMALL_MESSAGE_BYTES = 2**16
# Of a step. A healthy link on one machine takes a few percent, just to wake the receiver.
_LEAST_SHARE = 0.1

_Ends: TypeAlias = tuple[str | None, str | None]


def late_wakes(evidence: Evidence) -> dict[_Ends, float]:
    """Time on a link that is its receiver's fault: small messages from all sides are late."""
    sums = evidence.totals.gaps.sums
    late_ns: dict[_Ends, float] = {}

    def beyond_quickest_ns(wire: Part, total_ns: int) -> float:
        return total_ns / evidence.gaps.counted - sums.quickest_ns.get(wire, 0)

    for wire, tally in sums.parts.items():
        if wire.to and wire.to.worker and wire.place.worker:
            control = Part("wire", SCHEDULER, wire.to)
            ns = beyond_quickest_ns(wire, tally.total)
            if (
                ns >= max(_UNEVEN * sums.quickest_ns.get(wire, 0), _least_ns(evidence))
                and beyond_quickest_ns(control, sums.work_ns[control]) >= ns / 2
                and evidence.sent_bytes(wire.place.worker) < _SMALL_MESSAGE_BYTES
            ):
                late_ns[wire.place.worker, wire.to.worker] = ns
    return late_ns


def with_late_wakes(claims: Iterable[Claim], late_ns: Mapping[_Ends, float]) -> Iterator[Claim]:
    by_worker: dict[str | None, float] = defaultdict(float)
    for (_, worker), ns in late_ns.items():
        by_worker[worker] += ns
    for claim in claims:
        added_ns = by_worker.pop(claim.worker, 0) if claim.kind == "slow_worker" else 0
        yield claim._replace(ns_per_gap=claim.ns_per_gap + added_ns)
    for worker, ns in by_worker.items():
        yield Claim(
            "slow_worker",
            worker,
            ns,
            f"{worker} takes its messages {duration(ns)} late",
            "The link can be far quicker, and the scheduler's messages are late too. Its process "
            f"is short of CPU time, or its network is uneven. `lahar drain {worker}` ends it.",
        )


def links(evidence: Evidence, late_ns: Mapping[_Ends, float]) -> Iterator[Claim]:
    # Clocks cannot tell the two directions between a worker and the scheduler apart.
    times: dict[_Ends, float] = defaultdict(float)
    for part in evidence.gaps.parts:
        if part.kind == "wire":
            ends = (part.worker, part.to) if part.worker else (part.to, None)
            times[ends] += part.ns_per_gap - late_ns.get(ends, 0)
    for (source, target), ns in times.items():
        if ns < _least_ns(evidence):
            continue
        if target is None:
            title = f"The link between the scheduler and {source} takes {duration(ns)}"
            yield Claim("link", source, ns, title, _advice_for_the_scheduler(evidence))
            continue
        sent_bytes = evidence.sent_bytes(source)
        cause = "Its messages are small, so this is latency."
        if sent_bytes >= _SMALL_MESSAGE_BYTES:
            cause = f"It carries {size(sent_bytes)} a step."
        remedy = on_one_worker(evidence) or Remedy("Only a faster link would help.")
        title = f"The link from {source} to {target} takes {duration(ns)}"
        yield Claim("link", source, ns, title, cause, remedy)


def _advice_for_the_scheduler(evidence: Evidence) -> str:
    if evidence.name == "graph":
        return "Each step's inputs and outputs make this trip. Put more rows into each step."
    return (
        "The trip takes longer than the steps that are queued to hide it. Run the scheduler on "
        "this worker's machine, or serve several streams at once."
    )


def _least_ns(evidence: Evidence) -> float:
    return _LEAST_SHARE * evidence.gaps.mean_ns
