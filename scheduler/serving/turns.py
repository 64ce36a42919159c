"""Lets served models that do not fit together take turns on the workers.

A model that gives way is *parked*: it loses its stages, but keeps its clients. It first finishes
the requests that it has, and later ones wait for its next turn. Turns are given in order of asking.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import trio

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.logs import Logger
from lahar.protocol.steps import pages_for
from lahar.scheduler.planning.chains import predict
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.serving.program import LoadedProgram
from lahar.scheduler.serving.programs import Programs

# Of the speed that a model has alone. Slower workers are no reason to keep another model loaded.
_TOLERABLE_SPEED = 0.5
_POLL_S = 0.02


class Unwanted(LaharError):
    pass


class Claim(NamedTuple):
    graph: Graph
    demand: Demand
    fleet: Callable[[], Fleet]
    is_wanted: Callable[[], bool]
    is_urgent: bool
    """Whether its streams have lost a worker. If it fits as things stand, it skips the queue."""


@dataclass
class Turns:
    programs: Programs
    planning: trio.Lock
    plan: Callable[[Graph, Demand, Fleet], Awaitable[Placement]]
    on_parked: Callable[[LoadedProgram], None]
    log: Logger
    _queue: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)

    @asynccontextmanager
    async def room_for(self, claim: Claim) -> AsyncIterator[Demand]:
        """Holds the planning lock, once the model fits with the context that it would have alone.

        One that would not fit even alone raises `LaharError` before any other is disturbed.
        """
        async with self.planning:
            fitted, obstacles = await self._obstacles(claim) if claim.is_urgent else (None, [])
            if fitted and not obstacles:
                yield fitted
                return
        async with self._queue:
            while True:
                async with self.planning:
                    fitted, obstacles = await self._obstacles(claim)
                    if not obstacles:
                        yield fitted
                        return
                await self._park_one(obstacles, claim.is_wanted)

    async def _obstacles(self, claim: Claim) -> tuple[Demand, list[LoadedProgram]]:
        """The models of which one has to leave. If there is none, also the demand that fits."""
        graph, demand, fleet = claim.graph, claim.demand, claim.fleet()
        others = [program for program in self.programs if program.is_served and program.epoch]
        if not others:
            return demand, []
        empty = self.programs.charged(fleet, but=others)
        alone = await self.plan(graph, demand, empty)
        pages, context = alone.limits.kv_pages, alone.limits.context
        for size in dict.fromkeys([pages, demand.kv_pages or pages_for(context)]):
            fitted = replace(demand, context=context, kv_pages=size)
            with suppress(LaharError):
                beside = await self.plan(graph, fitted, fleet)
                if _is_tolerable(graph, beside, alone, fleet):
                    return fitted, []
        return demand, [
            p for p in others if p.epoch and _devices(p.epoch.placement) & _devices(alone)
        ]

    async def _park_one(
        self, obstacles: Sequence[LoadedProgram], is_wanted: Callable[[], bool]
    ) -> None:
        """The idle one that was used longest ago, or else the first that becomes idle."""
        closed = None
        try:
            while all(program in self.programs and program.epoch for program in obstacles):
                if not is_wanted():
                    raise Unwanted("every request for it left while it waited for its turn")
                done = [program for program in obstacles if program.has_had_its_turn]
                done.sort(key=lambda program: program.last_used_s)
                if leaving := next((program for program in done if program.is_idle), None):
                    self.log.info("unloading a model to make room", model=leaving.graph.name)
                    leaving.park()
                    self.on_parked(leaving)
                    return
                # Each time, since a move to other workers ends the hold.
                if closed := closed or next(iter(done), None):
                    closed.hold_new_requests()
                await trio.sleep(_POLL_S)
        finally:
            if closed and closed.epoch:
                closed.take_new_requests()


def _devices(placement: Placement) -> set[str]:
    return {stage.worker.device.uuid for stage in placement.stages}


def _is_tolerable(graph: Graph, beside: Placement, alone: Placement, fleet: Fleet) -> bool:
    if beside.offloads and not alone.offloads:
        return False
    if _devices(beside) <= _devices(alone) and not beside.offloads:
        return True
    speed, best = (predict(graph, placement, fleet, None) for placement in (beside, alone))
    return speed >= _TOLERABLE_SPEED * best
