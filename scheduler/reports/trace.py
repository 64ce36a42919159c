"""`trace.json`, in the Trace Event Format that Perfetto and Chromium open."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lahar.protocol.graph import Graph
from lahar.scheduler.reports.clocks import SCHEDULER, Clock
from lahar.scheduler.reports.measurements import Kept, Measurements
from lahar.scheduler.reports.timeline import critical_spans, dispatch_slices, label_of

FORMAT, VERSION = "lahar-trace", 1

_MAX_DISPATCHES = 100_000
# A flow needs a slice at each end.
_MESSAGE_NS = 1000
_TRACKS = ("critical path", "CPU", "GPU", "dispatches", "waiting", "wire", "messages")
_TRACK_OF = {"gpu": "GPU", "gpu_idle": "waiting", "queue": "waiting", "wire": "wire"}

_Event: TypeAlias = dict[str, Any]


@dataclass
class _Slice:
    place: Clock
    track: str
    name: str
    start_ns: int
    end_ns: int
    args: dict[str, Any]
    flow: dict[str, Any] = field(default_factory=dict)


def trace_of(graph: Graph, measurements: Measurements) -> dict[str, Any]:
    kept = measurements.kept
    slices = sorted([*_spans(kept), *_dispatches(graph, kept)], key=lambda x: x.start_ns)
    return {
        "displayTimeUnit": "ns",
        "otherData": {"format": FORMAT, "version": VERSION, "graph": graph.name},
        "traceEvents": list(_events(slices)),
    }


def _spans(kept: list[Kept]) -> Iterator[_Slice]:
    critical = critical_spans([each.traced for each in kept])
    for traced in (each.traced for each in kept):
        args = {"step": traced.step.step, "phase": traced.step.phase, "tokens": traced.step.tokens}
        for span in traced.spans:
            part, times = span.part, (span.start_ns, span.end_ns)
            name = label_of(part)
            yield _Slice(part.place, _TRACK_OF.get(part.kind, "CPU"), name, *times, args)
            if span.id in critical:
                yield _Slice(SCHEDULER, "critical path", name, *times, args)
            if part.to and span.sent_ns is not None:
                for place, verb, at_ns, end in (
                    (part.place, "send", span.sent_ns, {"ph": "s"}),
                    (part.to, "receive", span.end_ns, {"ph": "f", "bp": "e"}),
                ):
                    flow = {**end, "id": span.id, "name": name, "cat": "message"}
                    yield _Slice(place, "messages", verb, at_ns, at_ns + _MESSAGE_NS, args, flow)


def _dispatches(graph: Graph, kept: list[Kept]) -> Iterator[_Slice]:
    room = _MAX_DISPATCHES
    for each in reversed(kept):
        for span, info, start_ns, end_ns in dispatch_slices(each) if room > 0 else ():
            names = [graph.nodes[node].name for node in info.nodes]
            args = {"step": each.traced.step.step, "nodes": names, "workgroups": info.workgroups}
            yield _Slice(span.part.place, "dispatches", info.kernel, start_ns, end_ns, args)
            room -= 1


def _events(slices: list[_Slice]) -> Iterator[_Event]:
    """Slices of one thread may not overlap, so a track takes as many threads as it needs."""
    pids: dict[Clock, int] = {}
    rows: dict[tuple[Clock, str], list[tuple[int, int]]] = defaultdict(list)
    threads = 0
    for each in slices:
        if each.place not in pids:
            pid = pids[each.place] = len(pids) + 1
            yield _metadata("process_name", pid, 0, name=str(each.place))
        pid, own = pids[each.place], rows[each.place, each.track]
        row = next((at for at, (_, end_ns) in enumerate(own) if end_ns <= each.start_ns), len(own))
        if row == len(own):
            # Perfetto takes a thread whose id is its process's for the main one.
            threads += 1
            own.append((tid := 1000 + threads, 0))
            yield _metadata("thread_name", pid, tid, name=each.track)
            yield _metadata("thread_sort_index", pid, tid, sort_index=_TRACKS.index(each.track))
        own[row] = own[row][0], each.end_ns
        where = {"pid": pid, "tid": own[row][0], "ts": (each.start_ns - slices[0].start_ns) / 1000}
        length_us = (each.end_ns - each.start_ns) / 1000
        yield {"ph": "X", "name": each.name, **where, "dur": length_us, "args": each.args}
        if each.flow:
            yield each.flow | where


def _metadata(kind: str, pid: int, tid: int, **args: object) -> _Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
