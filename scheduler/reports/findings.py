"""Says in plain words what holds a run back, and what to change."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeAlias

from lahar.protocol.graph import BottleneckKind, ExecDomain, Graph
from lahar.protocol.timing import StagePlacement
from lahar.scheduler.reports.clocks import SCHEDULER
from lahar.scheduler.reports.costs import NodeCosts
from lahar.scheduler.reports.measured import DispatchTime, Finding, Gaps, PhaseTime
from lahar.scheduler.reports.measurements import Measurements, PhaseTotals
from lahar.scheduler.reports.tracing import Part
from lahar.scheduler.reports.units import duration, figure, listed, percent, size

MAX_FINDINGS = 8

_LEAST_SHARE = 0.03
_SLOWER, _HEAVIER, _UNEVEN = 1.5, 1.25, 3
# A far smaller stage is slower for each byte on any device, because of its fixed costs.
_LEAST_COMPARABLE = 0.05
_MAJOR_KERNEL_SHARE = 0.05
# Below this, a message's size hardly adds to its time on any link.
_SMALL_MESSAGE_BYTES = 2**16

_KERNEL_ADVICE = {
    BottleneckKind.MEMORY_BANDWIDTH: "It is bound by memory, so a smaller quantisation or more "
    "tokens a step would help.",
    BottleneckKind.COMPUTE: "It is bound by arithmetic, so only a faster kernel or device helps.",
    BottleneckKind.LAUNCH_LATENCY: "It is so short that starting it outweighs running it. More "
    "tokens a step would share that cost.",
    BottleneckKind.OCCUPANCY: "Its workgroups are too few for the device. More tokens a step "
    "would fill it.",
    BottleneckKind.UNKNOWN: "Neither memory nor arithmetic limits it, so it waits on latency. More "
    "tokens a step would hide that.",
}
_OVERHEADS = {
    "worker": (
        "Launching and reading back on {} takes {}",
        "This is Python's fixed cost for each step. Use fewer workers, more tokens a step, or a "
        "less loaded CPU.",
    ),
    "queue": (
        "Ready steps wait {1} for {0}",
        "A worker's process is busy with other steps, or is short of CPU time.",
    ),
    "scheduler": (
        "The scheduler takes {1}",
        "It is on the path when steps cannot run ahead, as with penalties or a grammar, or when "
        "its process is short of CPU time.",
    ),
    "client": (
        "Waiting for the client takes {1}",
        "The client reads its tokens late, or each step waits for a grammar's next mask.",
    ),
}


_Ends: TypeAlias = tuple[str | None, str | None]


class _Claim(NamedTuple):
    kind: str
    worker: str | None
    ns_per_gap: float
    title: str
    advice: str


def findings(
    graph: Graph, measurements: Measurements, phases: Mapping[str, PhaseTime], costs: NodeCosts
) -> tuple[Finding, ...]:
    """Most time at stake first. Phases whose every step paid for setup come last."""
    found = [
        Finding(
            kind=claim.kind,
            phase=name,
            worker=claim.worker,
            at_stake_ns=round(claim.ns_per_gap * gaps.counted),
            ns_per_gap=claim.ns_per_gap,
            share_pct=100 * claim.ns_per_gap / gaps.mean_ns,
            title=claim.title,
            advice=claim.advice,
        )
        for name, phase in phases.items()
        if (gaps := phase.gaps) and gaps.mean_ns > 0
        for claim in _Phase(graph, measurements, name, phase, gaps, costs).claims()
        if claim.ns_per_gap >= _LEAST_SHARE * gaps.mean_ns
    ]
    cold = {name for name, phase in phases.items() if phase.gaps and not phase.gaps.is_warm}
    found.sort(key=lambda finding: (finding.phase in cold, -finding.at_stake_ns))
    return tuple(found[:MAX_FINDINGS])


@dataclass
class _Phase:
    graph: Graph
    measurements: Measurements
    name: str
    phase: PhaseTime
    gaps: Gaps
    costs: NodeCosts

    @property
    def _totals(self) -> PhaseTotals:
        return self.measurements.phases[self.name]

    @property
    def _stages(self) -> Sequence[StagePlacement]:
        return self.measurements.placed.stages if self.measurements.placed else ()

    def claims(self) -> Iterator[_Claim]:
        breaks = list(self._host_nodes())
        yield from breaks
        late_ns = self._late_wakes()
        yield from self._links(late_ns)
        balance = self._balance({claim.worker: claim.ns_per_gap for claim in breaks})
        yield from _with_late_wakes(balance, late_ns)
        yield from self._kernels()
        yield from self._overheads({claim.worker for claim in breaks})

    def _on_path(self, worker: str, *kinds: str) -> float:
        own = (part for part in self.gaps.parts if part.worker == worker and part.kind in kinds)
        return sum(part.ns_per_gap for part in own)

    def _sent_bytes(self, worker: str | None) -> float:
        sent_bytes = sum(each.sent_bytes for each in self.phase.workers if each.worker == worker)
        return sent_bytes / self.phase.steps

    def _late_wakes(self) -> dict[_Ends, float]:
        """Time on a link that is its receiver's fault: small messages from all sides are late."""
        sums = self._totals.gaps.sums
        late_ns: dict[_Ends, float] = {}

        def beyond_quickest_ns(wire: Part, total_ns: int) -> float:
            return total_ns / self.gaps.counted - sums.quickest_ns.get(wire, 0)

        for wire, tally in sums.parts.items():
            if wire.to and wire.to.worker and wire.place.worker:
                control = Part("wire", SCHEDULER, wire.to)
                ns = beyond_quickest_ns(wire, tally.total)
                if (
                    ns >= _UNEVEN * sums.quickest_ns.get(wire, 0)
                    and beyond_quickest_ns(control, sums.work_ns[control]) >= ns / 2
                    and self._sent_bytes(wire.place.worker) < _SMALL_MESSAGE_BYTES
                ):
                    late_ns[wire.place.worker, wire.to.worker] = ns
        return late_ns

    def _links(self, late_ns: Mapping[_Ends, float]) -> Iterator[_Claim]:
        # Clocks cannot tell the two directions between a worker and the scheduler apart.
        links: dict[_Ends, float] = defaultdict(float)
        for part in self.gaps.parts:
            if part.kind == "wire":
                ends = (part.worker, part.to) if part.worker else (part.to, None)
                links[ends] += part.ns_per_gap - late_ns.get(ends, 0)
        for (source, target), ns in links.items():
            if target is None:
                title = f"The link between the scheduler and {source} takes {duration(ns)}"
                advice = (
                    "Steps are too short to hide the round trip. Run the scheduler nearer to this "
                    "worker, or more streams. On one machine, it is the time to encode a message "
                    "and wake a process."
                )
            else:
                title = f"The link from {source} to {target} takes {duration(ns)}"
                advice = _link_advice(self._sent_bytes(source))
            yield _Claim("link", source, ns, title, advice)

    def _host_nodes(self) -> Iterator[_Claim]:
        load = self._totals.gaps.load
        for stage in self._stages:
            nodes = (self.graph.nodes[id] for batch in stage.batches for id in batch)
            names = [
                x.name for x in nodes if x.domain is ExecDomain.CPU_HOST or x.requires_host_sync
            ]
            if not names or stage.device == "cpu":
                continue
            runs = load.gpu_runs[stage.stage] / max(1, load.steps)
            # With one submission, the next step would have been queued behind it.
            extra = 1.0 if len(self._stages) == 1 else 1 - 1 / max(1, runs)
            host_ns = self._on_path(stage.worker, "host")
            trips_ns = extra * self._on_path(stage.worker, "gpu_idle", "worker", "queue")
            yield _Claim(
                "host_node",
                stage.worker,
                host_ns + trips_ns,
                f"The GPU of {stage.worker} stops for the host at {listed(names)}",
                f"NumPy takes {duration(host_ns)}, and the trips to and from the GPU "
                f"{duration(max(0, trips_ns))}. Move such nodes to gpu_compute, and drop host "
                "syncs that nothing needs.",
            )

    def _balance(self, host_ns: Mapping[str | None, float]) -> Iterator[_Claim]:
        """A worker's excess time is split into being slower, and having more to do."""
        load = self._totals.gaps.load
        if not load.steps or len({stage.worker for stage in self._stages}) < 2:
            return
        moved, computed = self._work()
        work, other = (computed, moved) if self.name == "prefill" else (moved, computed)
        if not all(work.values()):
            return
        busy = {x: max(1, load.busy_ns[x] / load.steps - host_ns.get(x, 0)) for x in work}
        fixed_ns = min(load.launching_ns[x] for x in work) / load.steps
        working = {x: max(1, busy[x] - fixed_ns) for x in work}
        pace = {x: working[x] / work[x] for x in work}
        best = min(pace, key=pace.__getitem__)
        for worker in work:
            # Stages differ in their mix of bytes and operations, so it must be slower by both.
            more_work = max(work[worker] / work[best], other[worker] / max(1, other[best]))
            ratio = working[worker] / working[best] / more_work
            if ratio >= _SLOWER and work[worker] >= _LEAST_COMPARABLE * work[best]:
                on_path_ns = min(working[worker], self._on_path(worker, "gpu", "host", "worker"))
                yield _Claim(
                    "slow_worker",
                    worker,
                    on_path_ns * (1 - 1 / ratio),
                    f"{worker} is {figure(ratio)} times as slow as {best} for the same work",
                    f"It takes {duration(busy[worker])} for {work[worker] / work.total():.0%} of "
                    "the work. Look for another load on its device or CPU, give it fewer layers, "
                    "or leave it out.",
                )
        heaviest = max(busy, key=busy.__getitem__)
        if busy[heaviest] >= _HEAVIER * fmean(busy.values()):
            extra_ns = (work[heaviest] - fmean(work.values())) * pace[best]
            yield _Claim(
                "lopsided_split",
                heaviest,
                min(extra_ns, busy[heaviest] - fmean(busy.values())),
                f"The split is lopsided: {heaviest} has {work[heaviest] / work.total():.0%} of the "
                "work",
                f"Its stage takes {duration(busy[heaviest])}, and the lightest "
                f"{duration(min(busy.values()))}. Move layers off it. The longest stage sets the "
                "pace of long prompts and of several streams; a lone stream on equal devices "
                "gains nothing.",
            )

    def _work(self) -> tuple[Counter[str], Counter[str]]:
        """Each worker's bytes, and its operations. Without a graph, its weights stand for both."""
        moved, computed = Counter[str](), Counter[str]()
        for stage in self._stages:
            nodes = (self.graph.nodes[id] for batch in stage.batches for id in batch)
            on_device = (
                x for x in nodes if stage.device == "cpu" or x.domain is not ExecDomain.CPU_HOST
            )
            costs = [self.costs(self.name, node.id) for node in on_device]
            total_bytes, flops = sum(x.total_bytes for x in costs), sum(x.flops for x in costs)
            moved[stage.worker] += total_bytes or stage.weight_bytes
            computed[stage.worker] += flops if total_bytes else stage.weight_bytes
        return moved, computed

    def _kernels(self) -> Iterator[_Claim]:
        """No kernel reaches a ceiling, so each is held against the best on its kind of device."""
        devices = {stage.worker: stage.device for stage in self._stages}
        groups: dict[str, dict[str, list[DispatchTime]]] = defaultdict(lambda: defaultdict(list))
        for row in self.phase.dispatches:
            if row.domain is ExecDomain.GPU_COMPUTE and row.mean_ns and row.p50_ns:
                groups[devices.get(row.worker, row.worker)][row.kernel].append(row)
        for kernels in groups.values():
            workers = sorted({row.worker for rows in kernels.values() for row in rows})
            times = {name: sum(map(_typical_ns, rows)) for name, rows in kernels.items()}
            total_ns = sum(times.values())
            used = {
                name: sum(_ceiling_pct(row) * row.ns_per_step for row in rows) / times[name]
                for name, rows in kernels.items()
                if times[name] >= _MAJOR_KERNEL_SHARE * total_ns and all(map(_ceiling_pct, rows))
            }
            best_pct = min(100, max(used.values(), default=0))
            where = f" on {listed(workers)}" if len(groups) > 1 else ""
            for name, pct in used.items():
                ns = sum(self._on_path(x, "gpu") for x in workers) * times[name] / total_ns
                largest = max(kernels[name], key=_typical_ns)
                yield _Claim(
                    "kernel",
                    largest.worker,
                    ns * (1 - pct / best_pct),
                    f"{name}{where} reaches {percent(pct)} of its ceiling, where the best kernel "
                    f"reaches {percent(best_pct)}",
                    f"It takes {duration(ns)}, at nodes such as {listed(largest.nodes)}. "
                    f"{_KERNEL_ADVICE[largest.bottleneck]}",
                )

    def _idling(self, workers: Iterable[str]) -> Iterator[_Claim]:
        sharers = defaultdict(list)
        for worker in workers:
            sharers[self.measurements.device_uuids.get(worker, worker)].append(worker)
        for names in sharers.values():
            ns = sum(self._on_path(worker, "gpu_idle") for worker in names)
            if len(names) > 1:
                title = f"{listed(names)} share a GPU, which idles {duration(ns)} between them"
                advice = "A GPU is slow to switch between processes. Run one worker on each GPU."
            else:
                title = f"{names[0]} waits {duration(ns)} for its GPU to start and to signal"
                advice = (
                    "Work is submitted but has yet to start, or is done and has yet to be noticed. "
                    "Look for another user of the GPU, or a loaded CPU."
                )
            yield _Claim("gpu_idle", names[0], ns, title, advice)

    def _overheads(self, has_host_nodes: set[str | None]) -> Iterator[_Claim]:
        yield from self._idling(
            x.worker for x in self.phase.workers if x.worker not in has_host_nodes
        )
        for kind, (title, advice) in _OVERHEADS.items():
            parts = [
                x for x in self.gaps.parts if x.kind == kind and x.worker not in has_host_nodes
            ]
            if parts := sorted(parts, key=lambda part: -part.ns_per_gap):
                ns = sum(part.ns_per_gap for part in parts)
                names = listed([part.worker or "" for part in parts if part.ns_per_gap > 0])
                yield _Claim(kind, parts[0].worker, ns, title.format(names, duration(ns)), advice)
        ns = self.gaps.unexplained_ns_per_gap
        yield _Claim(
            "unexplained",
            None,
            ns,
            f"No span accounts for {duration(ns)}",
            "A GPU has no clock, or the log is from an earlier Lahar, which timed less.",
        )


def _with_late_wakes(claims: Iterable[_Claim], late_ns: Mapping[_Ends, float]) -> Iterator[_Claim]:
    by_worker: dict[str | None, float] = defaultdict(float)
    for (_, worker), ns in late_ns.items():
        by_worker[worker] += ns
    for claim in claims:
        added_ns = by_worker.pop(claim.worker, 0) if claim.kind == "slow_worker" else 0
        yield claim._replace(ns_per_gap=claim.ns_per_gap + added_ns)
    for worker, ns in by_worker.items():
        yield _Claim(
            "slow_worker",
            worker,
            ns,
            f"{worker} takes its messages {duration(ns)} late",
            "The link can be far quicker, and the scheduler's messages are late too. Its process "
            "is short of CPU time, or its network is uneven.",
        )


def _link_advice(bytes_per_step: float) -> str:
    if bytes_per_step < _SMALL_MESSAGE_BYTES:
        return (
            "Its messages are small, so this is latency. Put the two workers closer together, use "
            "fewer workers, or run several streams, whose steps overlap the wait."
        )
    return (
        f"The sender passes on {size(bytes_per_step)} a step. Use a faster link or fewer workers, "
        "or cut the graph where less crosses."
    )


def _typical_ns(row: DispatchTime) -> float:
    return row.ns_per_step * row.p50_ns / row.mean_ns


def _ceiling_pct(row: DispatchTime) -> float:
    return max(row.bandwidth_pct or 0, row.compute_pct or 0)
