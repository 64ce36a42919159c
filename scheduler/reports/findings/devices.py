"""Findings about the time that devices spend working: on what, and how near to their limits."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from lahar.protocol.graph import BottleneckKind, BufferKind, ExecDomain, OpType
from lahar.protocol.offload import FETCH_KERNELS
from lahar.scheduler.reports import words
from lahar.scheduler.reports.findings.evidence import Claim, Evidence, Remedy
from lahar.scheduler.reports.measured import DispatchTime
from lahar.scheduler.reports.units import counted, duration, figure, listed, percent

_MAJOR_KERNEL_SHARE, _MAJOR_STATE_SHARE = 0.05, 0.25
# A kernel lags if it gets less than this share of what the best one does.
_LAGGING = 0.5
_NEAR_THE_LIMIT_PCT = 50
_FEWEST_OF_EACH, _COSTLIER = 5, 1.1
_DEEP = 2048

_WHY_IT_LAGS = {
    BottleneckKind.LAUNCH_LATENCY: "It is so short that starting it outweighs running it.",
    BottleneckKind.OCCUPANCY: "It has too few workgroups to fill the device.",
}
_STATE_OPS = {
    OpType.FLASH_ATTN: "attention",
    OpType.GATED_DELTA: "recurrent",
    OpType.CAUSAL_CONV: "recurrent",
}


def limits(evidence: Evidence, blamed: Collection[str | None]) -> Iterator[Claim]:
    """For the workers that no other finding blames."""
    on_path = {
        stage.worker: evidence.on_path(stage.worker, "host" if stage.device == "cpu" else "gpu")
        for stage in evidence.stages
        if stage.worker not in blamed
    }
    on_cpu = {stage.worker for stage in evidence.stages if stage.device == "cpu"}
    rows = [
        row
        for row in evidence.phase.dispatches
        if row.worker in on_path and (row.worker in on_cpu or row.domain != ExecDomain.CPU_HOST)
    ]
    total_ns, typical_ns = sum(on_path.values()), _typical_ns(rows)
    scale = total_ns / typical_ns if typical_ns else 0
    own = [
        *_bus(evidence, [row for row in rows if row.kernel in FETCH_KERNELS], scale),
        *_guesses(evidence, total_ns),
        *_laggards(evidence, rows, scale),
    ]
    yield from own
    if on_path and (left_ns := total_ns - sum(claim.ns_per_gap for claim in own)) > 0:
        what = "NumPy's arithmetic" if on_path.keys() <= on_cpu else "The GPU's work"
        beyond = ", beyond what other findings count" if own else ""
        yield Claim(
            "device",
            max(on_path, key=on_path.__getitem__),
            left_ns,
            f"{what} on {listed([*on_path])} takes {duration(left_ns)}{beyond}",
            _device_advice(evidence, rows, is_cpu=on_path.keys() <= on_cpu),
        )


def _bus(evidence: Evidence, rows: Sequence[DispatchTime], scale: float) -> Iterator[Claim]:
    if rows and (fetches := evidence.phase.fetches):
        worker, ns = max(rows, key=lambda row: row.ns_per_step).worker, scale * _typical_ns(rows)
        rate = figure(fetches.bytes_per_step / max(1, fetches.ns_per_step))
        yield Claim(
            "bus",
            worker,
            ns,
            f"The bus from host memory to {worker}'s GPU takes {duration(ns)}, at {rate} GB/s",
            f"{words.fetching(fetches)} To fetch less, raise max_memory, lower --context, add a "
            "worker, or use a smaller quantisation.",
        )


def _guesses(evidence: Evidence, device_ns: float) -> Iterator[Claim]:
    load = evidence.totals.gaps.load
    plain, guessing = load.plain, load.guessing
    if min(plain.steps, guessing.steps) < _FEWEST_OF_EACH or not plain.tokens:
        return
    # Guesses also save trips over the links, and steps that have them can overlap their own.
    unguessed_ns = guessing.tokens * (plain.busy_ns + plain.links_ns) / plain.tokens
    if guessing.busy_ns > _COSTLIER * unguessed_ns:
        ns = device_ns * (guessing.busy_ns - unguessed_ns) / (guessing.busy_ns + plain.busy_ns)
        phase = evidence.phase
        yield Claim(
            "speculation",
            None,
            ns,
            f"Guessing tokens costs {duration(ns)} more than it saves",
            f"Only {phase.accepted_tokens:,} of {phase.drafted_tokens:,} guesses were right.",
            Remedy("Turn it off, with --no-speculation.", ns),
        )


def _laggards(evidence: Evidence, rows: Sequence[DispatchTime], scale: float) -> Iterator[Claim]:
    """No kernel reaches a ceiling, so each is held against the best on its kind of device."""
    devices = {stage.worker: stage.device for stage in evidence.stages}
    groups: dict[str, dict[str, list[DispatchTime]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.domain is ExecDomain.GPU_COMPUTE and row.typical_ns_per_step:
            groups[devices[row.worker]][row.kernel].append(row)
    for kernels in groups.values():
        total_ns = sum(map(_typical_ns, kernels.values()))
        used = {
            name: found[0]
            for name, own in kernels.items()
            if _typical_ns(own) >= _MAJOR_KERNEL_SHARE * total_ns
            if (found := words.ceiling_reached(own))
        }
        best_pct = min(100, max(used.values(), default=0))
        for name, pct in used.items():
            if pct < _LAGGING * best_pct:
                largest = max(kernels[name], key=lambda row: row.typical_ns_per_step)
                ns, where = scale * _typical_ns(kernels[name]), f" on {largest.worker}"
                yield Claim(
                    "kernel",
                    largest.worker,
                    ns * (1 - pct / best_pct),
                    f"{name}{where * (len(groups) > 1)} reaches {percent(pct)} of the device's "
                    f"limit, where the best of the main kernels reaches {percent(best_pct)}",
                    f"It takes {duration(ns)}, at nodes such as {listed(largest.nodes)}. "
                    f"{_WHY_IT_LAGS.get(largest.bottleneck, 'No setting changes that.')}",
                )


def _device_advice(evidence: Evidence, rows: Sequence[DispatchTime], *, is_cpu: bool) -> str:
    reached = words.ceiling_reached(rows)
    facts = [f"It runs {words.near_the_limit(*reached)}." if reached else ""]
    if is_cpu:
        return f"{facts[0]} A GPU would be faster: leave out --device cpu.".strip()
    shares, depth = _state_shares(evidence, rows), _mean_depth(evidence)
    if shares["attention"] >= _MAJOR_STATE_SHARE and depth >= _DEEP:
        facts.append(
            f"Attention over {counted(depth, 'token')} is {shares['attention']:.0%} of it. "
            "--kv-cache tq4 reads a quarter of the bytes, at some cost in accuracy."
        )
    elif shares["recurrent"] >= _MAJOR_STATE_SHARE:
        facts.append(
            f"Recurrent state is {shares['recurrent']:.0%} of it. Each stream has its own, so "
            "streams do not share that cost."
        )
    elif reached and reached[0] >= _NEAR_THE_LIMIT_PCT:
        facts.append("That is about this device's limit.")
        if reached[1] == words.BANDWIDTH and _has_wide_weights(evidence):
            facts.append("A quantised file, such as Q4_K_M, would read fewer bytes.")
    elif evidence.name == "decode" and evidence.phase.tokens < 2 * evidence.phase.steps:
        facts.append("Several streams at once would use the device better.")
    return " ".join(filter(None, facts)) or "Only a faster device would shorten it."


def _state_shares(evidence: Evidence, rows: Sequence[DispatchTime]) -> dict[str, float]:
    times, total_ns = defaultdict[str, float](float), max(1, _typical_ns(rows))
    for row in rows:
        ops = (evidence.graph.nodes[id].op for id in row.node_ids)
        kind = next(filter(None, map(_STATE_OPS.get, ops)), "")
        times[kind] += row.typical_ns_per_step / total_ns
    return times


def _mean_depth(evidence: Evidence) -> int:
    load = evidence.totals.gaps.load
    return load.depth // max(1, load.steps)


def _has_wide_weights(evidence: Evidence) -> bool:
    sizes = Counter[bool]()
    for buffer in evidence.graph.buffers.values() if evidence.name != "graph" else ():
        if buffer.kind is BufferKind.WEIGHT:
            sizes[buffer.type.is_quantised] += buffer.nbytes({})
    return sizes[False] > sizes[True]


def _typical_ns(rows: Sequence[DispatchTime]) -> float:
    return sum(row.typical_ns_per_step for row in rows)
