"""Findings about the time around the devices' work."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from lahar.protocol.graph import ExecDomain
from lahar.scheduler.reports.findings.balance import on_one_worker
from lahar.scheduler.reports.findings.evidence import Claim, Evidence, Remedy
from lahar.scheduler.reports.units import duration, listed

_OVERHEADS = {
    "worker": (
        "Launching steps and reading results back on {} takes {}",
        "This is Python's fixed cost for a step, which all the streams or rows in it share.",
    ),
    "mask": (
        "Waiting for a grammar's masks on {} takes {}",
        "Under a schema, a grammar or a required tool call, the client works out which tokens "
        "may follow each one, and every stream in the step waits for that. Use a simpler "
        "grammar, or look for another load on the CPU.",
    ),
    "queue": (
        "Steps that are ready wait {1} for {0}",
        "A worker's process is busy with other steps, or is short of CPU time.",
    ),
    "scheduler": (
        "The scheduler takes {1}",
        "Steps are waiting for its Python. Look for another load on its CPU.",
    ),
    "client": (
        "Waiting for the client takes {1}",
        "The client is slow to read each result, or to ask for the next.",
    ),
}


def host_nodes(evidence: Evidence) -> Iterator[Claim]:
    load = evidence.totals.gaps.load
    for stage in evidence.stages:
        nodes = evidence.nodes(stage)
        names = [x.name for x in nodes if x.domain is ExecDomain.CPU_HOST or x.requires_host_sync]
        if not names or stage.device == "cpu":
            continue
        runs = load.gpu_runs[stage.stage] / max(1, load.steps)
        # With one submission, the next step would have been queued behind it.
        extra = 1.0 if len(evidence.stages) == 1 else 1 - 1 / max(1, runs)
        host_ns = evidence.on_path(stage.worker, "host")
        trips_ns = extra * evidence.on_path(stage.worker, "gpu_idle", "worker", "queue")
        yield Claim(
            "host_node",
            stage.worker,
            host_ns + trips_ns,
            f"The GPU of {stage.worker} stops for the host at {listed(names)}",
            f"NumPy takes {duration(host_ns)}, and the trips to and from the GPU "
            f'{duration(trips_ns)}. Give such nodes domain="gpu_compute", and drop host syncs '
            "that nothing needs.",
        )


def overheads(evidence: Evidence, answered: Collection[str | None]) -> Iterator[Claim]:
    """The overheads of the `answered` workers belong to other findings."""
    yield from _idling(evidence, (x for x in evidence.workers if x not in answered))
    for kind, (title, advice) in _OVERHEADS.items():
        parts = [x for x in evidence.gaps.parts if x.kind == kind and x.worker not in answered]
        if parts := sorted(parts, key=lambda part: -part.ns_per_gap):
            ns = sum(part.ns_per_gap for part in parts)
            names = listed([part.worker or "" for part in parts if part.ns_per_gap > 0])
            remedy = (kind == "worker" and on_one_worker(evidence)) or Remedy()
            title = title.format(names, duration(ns))
            yield Claim(kind, parts[0].worker, ns, title, advice, remedy)
    ns = evidence.gaps.unexplained_ns_per_gap
    yield Claim(
        "unexplained",
        None,
        ns,
        f"Nothing that was timed accounts for {duration(ns)}",
        "A GPU has no clock, or the log is from an earlier Lahar, which timed less.",
    )


def _idling(evidence: Evidence, workers: Iterable[str]) -> Iterator[Claim]:
    sharers = defaultdict(list)
    for worker in workers:
        sharers[evidence.measurements.device_uuids.get(worker, worker)].append(worker)
    for names in sharers.values():
        ns, remedy = sum(evidence.on_path(worker, "gpu_idle") for worker in names), Remedy()
        if len(names) > 1:
            title = f"{listed(names)} share a GPU, which idles {duration(ns)} between them"
            advice = "A GPU is slow to switch between processes."
            remedy = on_one_worker(evidence) or Remedy("Run one worker on each GPU.")
        else:
            title = f"{names[0]} waits {duration(ns)} for its GPU to start and to signal"
            advice = (
                "Work is submitted but has yet to start, or is done and has yet to be noticed. "
                "Look for another user of the GPU, or a loaded CPU."
            )
        yield Claim("gpu_idle", names[0], ns, title, advice, remedy)
