"""Attributes the times of sampled steps to dispatches, kernels, layers and domains."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lahar.protocol.graph import BufferKind, ExecDomain, Extents, Graph
from lahar.protocol.timing import DispatchInfo
from lahar.scheduler.reports.measured import DispatchTime, DomainTime, KernelTime, LayerTime
from lahar.scheduler.reports.measurements import Recording, RecordingTotals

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
    stage_samples: int
    node_bytes: Mapping[int, float]
    """What one run moves for each node that it covers."""
    has_known_bytes: bool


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
    def achieved_gbps(self) -> float | None:
        moved = sum(part.samples * sum(part.node_bytes.values()) for part in self.parts)
        is_known = all(part.has_known_bytes for part in self.parts)
        return moved / self.total_ns if is_known and moved and self.total_ns else None


class DispatchTables:
    """One phase's dispatch times, grouped in several ways. Each table sums to the same time."""

    def __init__(self, graph: Graph, recordings: Mapping[Recording, RecordingTotals]) -> None:
        stage_samples: Counter[int] = Counter()
        for recording, totals in recordings.items():
            stage_samples[recording.stage] += totals.samples
        self._graph = graph
        self._timed = [
            timed
            for recording in sorted(recordings, key=lambda recording: recording.stage)
            for timed in _timed(
                graph, recording, recordings[recording], stage_samples[recording.stage]
            )
        ]
        self._ns_per_step = _Sum(self._timed).ns_per_step

    def dispatches(self) -> tuple[DispatchTime, ...]:
        groups = self._group([(x.stage, x.worker, x.info, x.occurrence) for x in self._timed])
        return tuple(
            DispatchTime(
                stage=stage,
                worker=worker,
                kernel=info.kernel,
                domain=info.domain,
                node_ids=info.nodes,
                nodes=tuple(self._graph.nodes[node].name for node in info.nodes),
                workgroups=info.workgroups,
                threads_per_workgroup=info.threads_per_workgroup,
                samples=group.samples,
                mean_ns=group.total_ns / group.samples,
                ns_per_step=group.ns_per_step,
                share_pct=self._share_pct(group.ns_per_step),
                achieved_gbps=group.achieved_gbps,
            )
            for (stage, worker, info, _), group in groups.items()
        )

    def kernels(self) -> tuple[KernelTime, ...]:
        groups = self._group([(x.info.kernel, x.info.domain) for x in self._timed])
        rows = (
            KernelTime(
                kernel=kernel,
                domain=domain,
                dispatches_per_step=sum(x.samples / x.stage_samples for x in group.parts),
                ns_per_step=group.ns_per_step,
                share_pct=self._share_pct(group.ns_per_step),
                achieved_gbps=group.achieved_gbps,
            )
            for (kernel, domain), group in groups.items()
        )
        return tuple(sorted(rows, key=lambda row: -row.ns_per_step))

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

    def _group(self, keys: Sequence[_Key]) -> dict[_Key, _Sum]:
        groups: dict[_Key, _Sum] = defaultdict(_Sum)
        for key, timed in zip(keys, self._timed, strict=True):
            groups[key].parts.append(timed)
        return groups

    def _share_pct(self, ns_per_step: float) -> float:
        return 100 * ns_per_step / self._ns_per_step if self._ns_per_step else 0.0


def _timed(
    graph: Graph, recording: Recording, totals: RecordingTotals, stage_samples: int
) -> Iterator[_Timed]:
    """A node that several dispatches cover has its bytes divided by their times."""
    times = list(zip(recording.dispatches, totals.dispatch_ns, strict=True))
    node_ns: Counter[int] = Counter()
    for info, total_ns in times:
        node_ns.update(dict.fromkeys(info.nodes, total_ns))
    extents = _mean_extents(totals)
    # A step tells only its longest sequence's depth, which is not how much KV cache it read.
    is_batched = totals.sequences > totals.samples
    seen: Counter[DispatchInfo] = Counter()
    for info, total_ns in times:
        seen[info] += 1
        yield _Timed(
            stage=recording.stage,
            worker=totals.worker,
            info=info,
            occurrence=seen[info],
            samples=totals.samples,
            total_ns=total_ns,
            stage_samples=stage_samples,
            node_bytes={
                node: graph.cost(node, extents).total_bytes * total_ns / max(1, node_ns[node])
                for node in info.nodes
            },
            has_known_bytes=not (is_batched and any(_reads_state(graph, x) for x in info.nodes)),
        )


def _mean_extents(totals: RecordingTotals) -> Extents:
    return {
        "tokens": round(totals.tokens / totals.samples),
        "sampled": round(totals.sequences / totals.samples),
        "slots": round(totals.depth / totals.samples),
    }


def _reads_state(graph: Graph, node_id: int) -> bool:
    node = graph.nodes[node_id]
    only_read = (graph.buffers[name] for name in node.inputs if name not in node.outputs)
    return any(buffer.kind is BufferKind.STATE for buffer in only_read)


def _fractions(weights: Mapping[int, float]) -> dict[int, float]:
    total = sum(weights.values())
    return {key: weight / total if total else 1 / len(weights) for key, weight in weights.items()}
