"""Kept steps as slices of one timeline, for `trace.json` and the pages."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from lahar.protocol.graph import ExecDomain
from lahar.protocol.timing import DispatchInfo
from lahar.scheduler.reports.gaps import GapTotals
from lahar.scheduler.reports.measured import part_label
from lahar.scheduler.reports.measurements import Kept
from lahar.scheduler.reports.tracing import Part, Span, Traced


def label_of(part: Part) -> str:
    return part_label(part.kind, part.place.worker or None, part.to.worker if part.to else None)


def critical_spans(steps: Sequence[Traced]) -> set[int]:
    """The spans that the last result of each unbroken run of steps waited for."""
    after = {span.id: span.after for traced in steps for span in traced.spans}
    found: set[int] = set()
    for traced, following in zip(steps, [*steps[1:], None], strict=False):
        if not (following and following.continues and _is_next(traced, following)):
            id = traced.last_span
            while id in after and id not in found:
                found.add(id)
                id = after[id]
    return found


def dispatch_slices(kept: Kept) -> Iterator[tuple[Span, DispatchInfo, int, int]]:
    """Each timed dispatch, with its start and end, laid end to end in the span that holds it."""
    for stage in kept.traced.step.stages:
        if not (recording := kept.recordings.get(stage.stage)):
            continue
        timed = list(zip(recording.dispatches, stage.dispatch_ns, strict=False))
        for kind, on_host in (("gpu", False), ("host", True)):
            left = deque(x for x in timed if (x[0].domain is ExecDomain.CPU_HOST) == on_host)
            for span in kept.traced.spans:
                at_ns = span.start_ns
                is_holder = (span.stage, span.part.kind) == (stage.stage, kind)
                while is_holder and left and at_ns + left[0][1] <= span.end_ns:
                    info, ns = left.popleft()
                    yield span, info, at_ns, (at_ns := at_ns + ns)
                if is_holder and left and stage.mask_ns and at_ns < span.end_ns:
                    # The moment of a wait for masks is not exact, so it can part a dispatch.
                    info, ns = left[0]
                    left[0] = info, ns - (span.end_ns - at_ns)
                    yield span, info, at_ns, span.end_ns


def excerpts(totals: GapTotals, most_steps: int) -> list[dict[str, Any]]:
    """What a page draws: a phase's last steps, and those around its slowest gap."""
    recent = list(totals.recent)[-most_steps:]
    breaks = [at for at in range(1, len(recent)) if not _is_next(recent[at - 1], recent[at])]
    chosen = {"Last steps": recent[max(breaks, default=0) :], "Slowest gap": totals.slowest}
    return [_excerpt(title, steps) for title, steps in chosen.items() if steps]


def _is_next(first: Traced, second: Traced) -> bool:
    return second.step.step == first.step.step + 1


def _excerpt(title: str, steps: Sequence[Traced]) -> dict[str, Any]:
    critical, origin_ns = critical_spans(steps), steps[0].step.issued_ns
    workers = dict.fromkeys(stage.worker for traced in steps for stage in traced.step.stages)
    spans = [
        {
            "lane": _lane(span.part),
            "kind": span.part.kind,
            "label": label_of(span.part),
            "step": traced.step.step,
            "start_ns": span.start_ns - origin_ns,
            "end_ns": span.end_ns - origin_ns,
            "is_critical": span.id in critical,
        }
        for traced in steps
        for span in traced.spans
        # Waiting overlaps the work that it waits for, and would hide it.
        if span.id in critical or span.part.kind not in ("queue", "gpu_idle")
    ]
    used = {span["lane"] for span in spans}
    lanes = [(worker, row) for worker in workers for row in ("CPU", "GPU", "wire")]
    return {
        "title": title,
        "lanes": [lane for lane in [("", "CPU"), ("", "wire"), *lanes] if lane in used],
        "spans": spans,
        "results": [
            {"step": x.step.step, "at_ns": x.result_ns - origin_ns, "gap_ns": x.gap_ns}
            for x in steps
        ],
    }


def _lane(part: Part) -> tuple[str, str]:
    """A wire is drawn with its sender."""
    rows = {"gpu": "GPU", "gpu_idle": "GPU", "wire": "wire"}
    return part.place.worker, rows.get(part.kind, "CPU")
