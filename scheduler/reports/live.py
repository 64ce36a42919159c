"""The served model's latest steps. They cost next to nothing until somebody looks."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import trio

from lahar.protocol.graph import Graph
from lahar.protocol.timing import Placed, Recorded, StepTimed, TimingEvent
from lahar.scheduler.reports.costs import node_costs
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.page_data import timing_data
from lahar.scheduler.reports.report import measure
from lahar.scheduler.reports.runs import fitted

STEPS_KEPT = 96
HISTORY_SECONDS = 60

_STEPS_DRAWN = 6
_MAX_PROGRAMS = 8
_NODES_A_TURN = 32
_FRESH_SECONDS = 1


@dataclass
class _Recent:
    placed: Placed
    devices: dict[int, Recorded] = field(default_factory=dict)
    steps: deque[StepTimed] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))
    tokens: Counter[int] = field(default_factory=Counter)
    """By second."""
    sampled: Counter[int] = field(default_factory=Counter)
    earlier: "_Recent | None" = None
    """Its placement before a move, whose steps are shown until there are new ones."""


class Live:
    """`served` gives the id of the program to show, once it has loaded."""

    def __init__(self, served: Callable[[], int | None]) -> None:
        self._served = served
        self._programs: dict[int, _Recent] = {}
        self._working = trio.Lock()
        self._timing: dict[str, Any] = {}
        self._summed: tuple[float, StepTimed | None] = (0, None)

    def add(self, event: TimingEvent) -> None:
        recent = self._programs.get(event.program)
        if isinstance(event, Placed):
            self._programs[event.program] = fresh = _Recent(event)
            if recent:
                fresh.tokens, fresh.sampled = recent.tokens, recent.sampled
                fresh.earlier, recent.earlier = recent if recent.steps else recent.earlier, None
            if len(self._programs) > _MAX_PROGRAMS:
                del self._programs[next(id for id in self._programs if id != self._served())]
        elif recent and isinstance(event, Recorded):
            # Without dispatches there are no kernel tables, which take long to build.
            recent.devices[event.stage] = event.model_copy(update={"dispatches": ()})
        elif recent and isinstance(event, StepTimed):
            recent.steps.append(event)
            second = event.finished_ns // 10**9
            if second not in recent.tokens and len(recent.tokens) > HISTORY_SECONDS:
                oldest = min(recent.tokens)
                del recent.tokens[oldest], recent.sampled[oldest]
            recent.tokens[second] += event.tokens
            recent.sampled[second] += event.sampled if event.committed is None else event.committed

    async def snapshot(self, graph: Callable[[], Graph]) -> dict[str, Any] | None:
        served = self._served()
        if served is None or not (recent := self._programs.get(served)):
            return None
        async with self._working:
            summed_at, summed = self._summed
            shown = recent if recent.steps else recent.earlier or recent
            last = shown.steps[-1] if shown.steps else None
            is_stale = last is not summed and time.perf_counter() - summed_at >= _FRESH_SECONDS
            if is_stale or not self._timing:
                self._timing = await _timing(shown, graph())
                self._summed = time.perf_counter(), last
        now = time.perf_counter_ns() // 10**9
        seconds = range(now - HISTORY_SECONDS, now)
        return self._timing | {
            "generated": [recent.sampled[second] for second in seconds],
            "processed": [recent.tokens[second] for second in seconds],
        }


async def _timing(recent: _Recent, graph: Graph) -> dict[str, Any]:
    """It shares a thread with the streams, and so gives way after every few steps or nodes."""
    measurements = Measurements()
    events: list[TimingEvent] = [recent.placed, *recent.devices.values(), *recent.steps]
    for event in events:
        measurements.add(event)
        await trio.lowlevel.checkpoint()
    graph = fitted(graph, measurements)
    costs = node_costs(graph, measurements)
    # Only the findings that weigh one worker against another ask for these.
    for phase in measurements.phases if len(recent.placed.stages) > 1 else ():
        for node in range(graph.node_count()):
            costs(phase, node)
            if node % _NODES_A_TURN == 0:
                await trio.lowlevel.checkpoint()
    measured = measure(graph, measurements, costs)
    await trio.lowlevel.checkpoint()
    return timing_data(measurements, measured, _STEPS_DRAWN)
