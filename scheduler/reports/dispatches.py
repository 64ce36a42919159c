"""Attributes the times of sampled steps to dispatches, kernels, layers and domains."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from lahar.protocol.graph import (
    BottleneckKind,
    ExecDomain,
    Graph,
    HardwareInfo,
    OpCost,
    bottlenecks,
)
from lahar.protocol.timing import DispatchInfo
from lahar.scheduler.reports.costs import (
    is_cost_known,
    mean_extents,
    measured_bottleneck,
    moved_bytes,
)
from lahar.scheduler.reports.distribution import Distribution
from lahar.scheduler.reports.gaps import Workloads
from lahar.scheduler.reports.measured import DispatchTime, DomainTime, KernelTime, LayerTime
from lahar.scheduler.reports.measurements import DispatchList, PhaseTotals, RecordingTotals

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class _Timed:
    """One dispatch of one recording, summed over the recording's samples."""

    stage: int
    worker: str
    info: DispatchInfo
    occurrence: int
    """Tells equal dispatches of one recording apart."""
    samples: int
    total_ns: int
    spread: Distribution
    stage_samples: float
    node_bytes: Mapping[int, float]
    """What one run moves for each node that it covers."""
    flops: float
    has_known_cost: bool
    hardware: HardwareInfo
    peak_gbps: float
    launch_ns: int
    is_on_device: bool


@dataclass
class _Sum:
    parts: list[_Timed] = field(default_factory=list)

    @property
    def samples(self) -> int:
        return sum(part.samples for part in self.parts)

    @property
    def total_ns(self) -> int:
        return sum(part.total_ns for part in self.parts)

    @property
    def ns_per_step(self) -> float:
        return sum(part.total_ns / part.stage_samples for part in self.parts)

    @property
    def per_step(self) -> float:
        return sum(part.samples / part.stage_samples for part in self.parts)

    @cached_property
    def spread(self) -> Distribution:
        return Distribution.merged(part.spread for part in self.parts)

    @property
    def median_ns_per_step(self) -> float:
        return self.per_step * self.spread.quantile(0.5)

    def rates(self) -> dict[str, Any]:
        """What it achieved, and its share of the ceilings."""
        runs = [
            (x.samples * sum(x.node_bytes.values()), x.samples * x.flops, x) for x in self.parts
        ]
        return {
            "achieved_gbps": self._rate((moved, 1) for moved, _, _ in runs),
            "achieved_gflops": self._rate((flops, 1) for _, flops, _ in runs),
            "bandwidth_pct": self._rate((100 * moved, x.peak_gbps) for moved, _, x in runs),
            "compute_pct": self._rate((100 * flops, x.info.peak_gflops) for _, flops, x in runs),
        }

    def _rate(self, amounts_and_units: Iterable[tuple[float, float]]) -> float | None:
        total = sum(amount / unit if unit else math.nan for amount, unit in amounts_and_units)
        is_known = all(part.has_known_cost for part in self.parts) and 0 < total < math.inf
        return total / self.total_ns if is_known and self.total_ns else None


class DispatchTables:
    """One phase's dispatch times, grouped in several ways. Each table sums to the same time."""

    def __init__(self, graph: Graph, totals: PhaseTotals) -> None:
        recordings = totals.recordings
        # After a failover, each placement's stages stand for their share of the samples.
        samples: Counter[tuple[int, int]] = Counter()
        for recording, own in recordings.items():
            samples[recording.reloads, recording.stage] += own.samples
        steps: Counter[int] = Counter()
        for (reloads, _), count in samples.items():
            steps[reloads] = max(steps[reloads], count)
        self._graph = graph
        self._timed = [
            timed
            for x in sorted(recordings, key=lambda recording: recording.stage)
            for timed in _timed(
                graph,
                x,
                recordings[x],
                samples[x.reloads, x.stage] * steps.total() / steps[x.reloads],
            )
        ]
        self._ns_per_step = _Sum(self._timed).ns_per_step
        self._dispatches = self._group(
            [(x.stage, x.worker, x.info, x.occurrence) for x in self._timed]
        )
        self._scales = self._reconciled(totals.gaps.load)

    def _reconciled(self, load: Workloads) -> dict[str, float]:
        """By worker. Timing each dispatch slows a step, so their sum may exceed a plain one's."""
        sums: dict[str, float] = defaultdict(float)
        for (_, worker, _, _), group in self._dispatches.items():
            sums[worker] += group.median_ns_per_step
        working = {x: (load.busy_ns[x] - load.launching_ns[x]) / max(1, load.steps) for x in sums}
        return {x: working[x] / ns if 0 < working[x] < ns else 1 for x, ns in sums.items()}

    def _typical_ns(self, group: _Sum) -> float:
        return group.median_ns_per_step * self._scales[group.parts[0].worker]

    def dispatches(self) -> tuple[DispatchTime, ...]:
        return tuple(map(self._dispatch, self._dispatches.values()))

    def kernels(self) -> tuple[KernelTime, ...]:
        medians_ns: dict[str, float] = defaultdict(float)
        typical_ns: dict[str, float] = defaultdict(float)
        errors_ns: dict[str, float] = defaultdict(float)
        for (_, _, info, _), group in self._dispatches.items():
            spread = group.spread
            medians_ns[info.kernel] += group.median_ns_per_step
            typical_ns[info.kernel] += self._typical_ns(group)
            # One step's dispatches are slow together, so their errors add up in full.
            errors_ns[info.kernel] += group.per_step * spread.median_error()
        groups = self._group([(x.info.kernel, x.info.domain) for x in self._timed])
        rows = (
            KernelTime(
                kernel=kernel,
                domain=domain,
                dispatches_per_step=group.per_step,
                ns_per_step=group.ns_per_step,
                share_pct=self._share_pct(group.ns_per_step),
                p50_ns_per_step=medians_ns[kernel],
                error_ns=errors_ns[kernel],
                typical_ns_per_step=typical_ns[kernel],
                **group.rates(),
            )
            for (kernel, domain), group in groups.items()
        )
        return tuple(sorted(rows, key=lambda row: -row.ns_per_step))

    def node_ns(self) -> dict[int, float]:
        """A fused dispatch is divided by the bytes that it moves for each node."""
        times: dict[int, float] = defaultdict(float)
        for timed in self._timed:
            for node, fraction in _fractions(timed.node_bytes).items():
                times[node] += fraction * timed.total_ns / timed.stage_samples
        return times

    def domains(self) -> tuple[DomainTime, ...]:
        groups = self._group([x.info.domain for x in self._timed])
        times = {domain: groups[domain].ns_per_step for domain in ExecDomain if domain in groups}
        return tuple(
            DomainTime(domain=domain, ns_per_step=ns, share_pct=self._share_pct(ns))
            for domain, ns in times.items()
        )

    def layers(self) -> tuple[LayerTime, ...]:
        """A dispatch that spans layers is divided by the bytes that it moves for each."""
        gpu: dict[int | None, float] = defaultdict(float)
        host: dict[int | None, float] = defaultdict(float)
        for timed in self._timed:
            table = host if timed.info.domain is ExecDomain.CPU_HOST else gpu
            ns_per_step = timed.total_ns / timed.stage_samples
            if not timed.node_bytes:
                table[None] += ns_per_step
            for node, fraction in _fractions(timed.node_bytes).items():
                table[self._graph.nodes[node].layer_index] += fraction * ns_per_step
        return tuple(
            LayerTime(
                layer_index=layer,
                gpu_ns_per_step=gpu[layer],
                host_ns_per_step=host[layer],
                share_pct=self._share_pct(gpu[layer] + host[layer]),
            )
            for layer in sorted({*gpu, *host}, key=lambda layer: (layer is None, layer))
        )

    def _dispatch(self, group: _Sum) -> DispatchTime:
        first, spread, rates = group.parts[0], group.spread, group.rates()
        info, estimate, p50_ns = first.info, self._estimate(first), spread.quantile(0.5)
        launches = p50_ns / first.launch_ns if first.launch_ns else None
        return DispatchTime(
            stage=first.stage,
            worker=first.worker,
            kernel=info.kernel,
            domain=info.domain,
            node_ids=info.nodes,
            nodes=tuple(self._graph.nodes[node].name for node in info.nodes),
            workgroups=info.workgroups,
            threads_per_workgroup=info.threads_per_workgroup,
            samples=group.samples,
            mean_ns=group.total_ns / group.samples,
            p50_ns=p50_ns,
            p99_ns=spread.quantile(0.99),
            ns_per_step=group.ns_per_step,
            share_pct=self._share_pct(group.ns_per_step),
            typical_ns_per_step=self._typical_ns(group),
            peak_gbps=first.peak_gbps or None,
            peak_gflops=info.peak_gflops or None,
            bottleneck=measured_bottleneck(
                _domain_of(first), rates["bandwidth_pct"], rates["compute_pct"], launches, estimate
            ),
            static_bottleneck=estimate,
            **rates,
        )

    def _estimate(self, timed: _Timed) -> BottleneckKind | None:
        """The static rules, on the dispatch as it was launched and the sum of its nodes."""
        info, moved = timed.info, sum(timed.node_bytes.values())
        if not (info.nodes and moved) or _domain_of(timed) is not info.domain:
            return None
        launch = {"domain": _domain_of(timed), "threads_per_workgroup": info.threads_per_workgroup}
        node = self._graph.nodes[info.nodes[-1]].model_copy(update=launch)
        cost = OpCost.model_construct(read_bytes=round(moved), flops=round(timed.flops))
        workgroups = math.prod(info.workgroups)
        ceiling_pct = bottlenecks.bandwidth_ceiling_pct(node, workgroups, timed.hardware)
        return bottlenecks.classify(node, cost, workgroups, ceiling_pct)

    def _group(self, keys: Sequence[_Key]) -> dict[_Key, _Sum]:
        groups: dict[_Key, _Sum] = defaultdict(_Sum)
        for key, timed in zip(keys, self._timed, strict=True):
            groups[key].parts.append(timed)
        return groups

    def _share_pct(self, ns_per_step: float) -> float:
        return 100 * ns_per_step / self._ns_per_step if self._ns_per_step else 0.0


def _timed(
    graph: Graph, recording: DispatchList, totals: RecordingTotals, stage_samples: float
) -> Iterator[_Timed]:
    """A node that several dispatches cover has its bytes divided by their times.

    Its operations all go to the kernel that takes longest: the others only convert or gather.
    """
    times = list(zip(recording.dispatches, totals.dispatch_ns, strict=True))
    kernel_ns: dict[int, Counter[str]] = defaultdict(Counter)
    for info, total_ns in times:
        for node in set(info.nodes):
            kernel_ns[node][info.kernel] += total_ns
    main = {node: kernels.most_common(1)[0] for node, kernels in kernel_ns.items()}
    extents, is_batched = mean_extents(totals, totals.samples), totals.sequences > totals.samples
    placement = recording.placement
    hardware = placement.hardware if placement else HardwareInfo()
    is_cpu = bool(placement and placement.device == "cpu")
    seen: Counter[DispatchInfo] = Counter()
    for (info, total_ns), spread in zip(times, totals.spreads, strict=True):
        seen[info] += 1
        sizes = {**extents, "tokens": extents["sampled"]} if info.sampled_only else extents
        costs = {node: graph.cost(node, sizes) for node in info.nodes}
        is_on_device = is_cpu or info.domain is not ExecDomain.CPU_HOST
        yield _Timed(
            stage=recording.stage,
            worker=totals.worker,
            info=info,
            occurrence=seen[info],
            samples=totals.samples,
            total_ns=total_ns,
            spread=spread,
            stage_samples=stage_samples,
            node_bytes={
                node: moved_bytes(graph, node, cost, is_widened=info.domain is ExecDomain.CPU_HOST)
                * (total_ns / max(1, kernel_ns[node].total()))
                for node, cost in costs.items()
            },
            flops=sum(
                cost.flops * (total_ns / max(1, main[node][1]))
                for node, cost in costs.items()
                if main[node][0] == info.kernel
            ),
            has_known_cost=all(
                is_cost_known(graph, node, extents, is_batched=is_batched) for node in info.nodes
            ),
            hardware=hardware,
            peak_gbps=hardware.bandwidth_gbps if is_on_device else 0,
            launch_ns=recording.launch_ns,
            is_on_device=is_on_device,
        )


def _domain_of(timed: _Timed) -> ExecDomain:
    """On a NumPy worker, NumPy is the device, and waits for no other."""
    is_compute = timed.is_on_device and timed.info.domain is ExecDomain.CPU_HOST
    return ExecDomain.GPU_COMPUTE if is_compute else timed.info.domain


def _fractions(weights: Mapping[int, float]) -> dict[int, float]:
    total = sum(weights.values())
    return {key: weight / total if total else 1 / len(weights) for key, weight in weights.items()}
