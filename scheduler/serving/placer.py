"""Finds workers for programs: when they load, when a worker is lost, and when one joins."""

import itertools
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.logs import Logger
from lahar.scheduler.cluster.roster import Roster
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.planning.chains import predict
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.planning.planner import is_model, plan
from lahar.scheduler.reports.units import counted
from lahar.scheduler.reports.words import offloading
from lahar.scheduler.serving.epoch import Assignment
from lahar.scheduler.serving.program import LoadedProgram, Outlets, demand_of
from lahar.scheduler.serving.programs import Programs
from lahar.scheduler.serving.turns import Claim, Turns, Unwanted

MAX_SETBACKS = 5

# A move empties the prefix cache and pauses the service, so it must gain this much.
_WORTH_A_MOVE = 1.1
_QUIET_S, _POLL_S = 1.0, 0.05


@dataclass
class Placer:
    config: SchedulerConfig
    roster: Roster
    programs: Programs
    outlets: Outlets
    nursery: trio.Nursery
    log: Logger
    join_command: str
    is_awaited: Callable[[str], bool]
    """Whether any client waits for the first load of the served model of this name."""
    _planning: trio.Lock = field(default_factory=trio.Lock)
    _draining: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._ids = itertools.count(1)
        # A worker that slept through a scheduler's restart still holds the old one's epochs.
        self._epochs = itertools.count(secrets.randbits(30) << 24)
        self._turns = Turns(self.programs, self._planning, self._plan, self.wake, self.log)

    async def load(self, owner: bytes, load: m.Load) -> None:
        graph = Graph.from_document(load.graph)
        await trio.to_thread.run_sync(graph.validate, abandon_on_cancel=True)
        while True:
            await self._enough_workers(graph)
            await self.roster.settled()
            async with self._room_for(graph, demand_of(load)) as demand:
                rival = (
                    self.programs.named(graph.name) if load.takes_turns else self.programs.served
                )
                if load.served and rival:
                    raise LaharError("this scheduler already serves a model")
                if load.shared and self.programs.shared(graph.name):
                    raise LaharError(f"a graph named {graph.name!r} is already shared")
                if assignment := await self._assignment(graph, demand, self._fleet()):
                    program = LoadedProgram(
                        next(self._ids), owner, load, graph, assignment, self.outlets
                    )
                    self.programs.add(program)
                    self._say("loading", program, assignment.placement)
                    return

    def wake(self, program: LoadedProgram) -> None:
        """If it is parked and has requests, it asks for a turn."""
        if program.is_parked and program.is_wanted:
            program.is_parked, patience_s = False, self.config.recovery_timeout_s
            self.nursery.start_soon(self._recover, program, "it had been unloaded", patience_s)

    def worker_lost(self, name: str, reason: str) -> None:
        for program in self._on(name):
            self.interrupt(program, reason, self.config.recovery_timeout_s)

    def stage_failed(self, program: LoadedProgram, name: str, reason: str) -> None:
        """A client that chose nothing but the graph hears of it. A service tries other workers."""
        reason = f"worker {name!r} failed: {reason}"
        if not (program.is_served or program.is_moving):
            self.fail(program, reason)
            return
        self.log.warning("a stage failed", program=program.id, reason=reason)
        program.failed_on.append(self.roster.members[name])
        self.interrupt(program, reason, 0)

    def interrupt(self, program: LoadedProgram, reason: str, patience_s: float) -> None:
        program.setbacks += not (program.is_running and program.is_idle)
        if not program.can_move:
            self.fail(program, f"{reason}, and with it the state of the stepped sequence")
        elif program.setbacks > MAX_SETBACKS:
            self.fail(program, f"{reason}; that makes {program.setbacks} losses with no progress")
        else:
            program.interrupt(reason)
            self.nursery.start_soon(self._recover, program, reason, patience_s)

    def fail(self, program: LoadedProgram, reason: str) -> None:
        self.log.info("a program failed", program=program.id, reason=reason)
        self.programs.unload(program, reason)

    async def drain(self, name: str) -> None:
        """The worker stays until its programs run elsewhere, and for good if they cannot."""
        if not (worker := self.roster.members.named(name)) or name in self._draining:
            known = ", ".join(member.name for member in self.roster.members) or "none"
            raise LaharError(
                f"worker {name!r} is being drained already"
                if worker
                else f"no worker is named {name!r}; there are: {known}"
            )
        self._draining.add(name)
        try:
            while True:
                async with self._planning:
                    if not (holding := self._on(name)):
                        break
                    await self._move(program := holding[0], f"worker {name!r} is drained")
                while program in self.programs and not program.is_running:  # noqa: ASYNC110
                    await trio.sleep(_POLL_S)
        except LaharError as error:
            raise LaharError(f"cannot drain worker {name!r}: without it, {error}") from None
        finally:
            self._draining.discard(name)
        if worker in self.roster.members:
            self.log.info("worker drained", name=name)
            self.roster.journal.add("drained", f"{name} was drained")
            self.outlets.send(worker.peer, m.Dismiss())
            self.roster.remove(worker)

    async def improve(self) -> None:
        """After each change, moves the served model in a quiet moment, if that makes it better."""
        changed = self.roster.changed
        while True:
            await changed.wait()
            await trio.sleep(_QUIET_S)
            program = self.programs.served
            if program and program.demand().takes_turns:
                program = None
            if program and not (program.is_running and program.is_idle):
                continue
            news, changed = changed, self.roster.changed
            if program and not await self._improve(program):
                changed = news

    async def _improve(self, program: LoadedProgram) -> bool:
        """False if it has to be tried again."""
        async with self._planning:
            try:
                await self.roster.settled()
                assignment = await self._new_assignment(program)
            except LaharError:
                return True
            if not (assignment and (epoch := program.epoch) and program.is_idle):
                return False
            if self._is_better(program, assignment.placement, epoch.placement):
                self._start(program, assignment, "it is moving to a better placement")
            return True

    def _is_better(self, program: LoadedProgram, new: Placement, old: Placement) -> bool:
        wishes, fleet = self.config.wishes, self._fleet()
        gained = {s.worker.name for s in new.stages} - {s.worker.name for s in old.stages}
        if (
            wishes.objective == "spread"
            or not is_model(program.graph)
            or gained & wishes.pins.keys()
        ):
            return bool(gained)
        streams = program.demand().sequences if wishes.objective == "throughput" else None
        after, before = (predict(program.graph, each, fleet, streams) for each in (new, old))
        is_longer = new.limits.context > _WORTH_A_MOVE * old.limits.context
        return (is_longer and bool(gained)) or after > _WORTH_A_MOVE * before

    async def _move(self, program: LoadedProgram, reason: str) -> None:
        await self.roster.settled()
        assignment = await self._new_assignment(program)
        if not program.can_move:
            raise LaharError(f"{program.graph.name} would lose the state of its stepped sequence")
        if assignment and program.epoch:
            self._start(program, assignment, reason)

    async def _recover(self, program: LoadedProgram, reason: str, seconds: float) -> None:
        deadline = trio.current_time() + seconds
        has_warned = False
        while program in self.programs:
            changed = self.roster.changed
            try:
                await self.roster.reassured()
                async with self._room_for(program.graph, program.demand(), program) as demand:
                    assignment = await self._any_assignment(program, demand)
                    if assignment and program in self.programs:
                        self._start(program, assignment, reason)
                        return
            except LaharError as error:
                if isinstance(error, Unwanted) and program.has_loaded:
                    program.park()
                    self.wake(program)
                    return
                if trio.current_time() >= deadline and program in self.programs:
                    waited = f"after {seconds:g} s " if seconds else ""
                    has_no_others = program.failed_on and not self._fleet(program).workers
                    self.fail(
                        program, reason if has_no_others else f"{reason}, and {waited}{error}"
                    )
                    return
                if not has_warned:
                    has_warned = True
                    self.log.warning("waiting for a worker", program=program.id, reason=str(error))
                with trio.move_on_at(deadline):
                    await changed.wait()

    @asynccontextmanager
    async def _room_for(
        self, graph: Graph, demand: Demand, moving: LoadedProgram | None = None
    ) -> AsyncIterator[Demand]:
        """Holds the planning lock. Other served models have left, if they had to."""
        if demand.takes_turns:

            def is_wanted() -> bool:
                if moving and moving.has_loaded:
                    return moving in self.programs and (moving.is_wanted or moving.is_generating)
                return self.is_awaited(graph.name)

            is_urgent = bool(moving and moving.is_generating)
            claim = Claim(graph, demand, partial(self._fleet, moving), is_wanted, is_urgent)
            async with self._turns.room_for(claim) as fitted:
                yield fitted
        else:
            async with self._planning:
                yield demand

    async def _any_assignment(self, program: LoadedProgram, demand: Demand) -> Assignment | None:
        """Streams are waiting, so it does without a newcomer's unmeasured links if it can.

        As a last resort it takes a worker that is being drained.
        """
        with suppress(LaharError):
            return await self._assignment(program.graph, demand, self._fleet(program))
        await self.roster.settled()
        return await self._assignment(
            program.graph, demand, self._fleet(program, is_last_resort=True)
        )

    async def _new_assignment(self, program: LoadedProgram) -> Assignment | None:
        return await self._assignment(program.graph, program.demand(), self._fleet(program))

    def _start(self, program: LoadedProgram, assignment: Assignment, reason: str) -> None:
        if program.epoch:
            program.interrupt(reason)
        program.start(assignment)
        self._say("moving", program, assignment.placement)

    async def _assignment(self, graph: Graph, demand: Demand, fleet: Fleet) -> Assignment | None:
        """None if a worker left in the meantime. Hold the planning lock."""
        members = {member.name: member for member in self.roster.members}
        placement = await self._plan(graph, demand, fleet)
        await trio.lowlevel.checkpoint_if_cancelled()
        chosen = [members[stage.worker.name] for stage in placement.stages]
        if not all(member in self.roster.members for member in chosen):
            return None
        return Assignment(next(self._epochs), placement, [member.peer for member in chosen])

    async def _plan(self, graph: Graph, demand: Demand, fleet: Fleet) -> Placement:
        planning: Callable[[], Placement] = partial(plan, graph, demand, fleet, self.config.wishes)
        try:
            return await trio.to_thread.run_sync(planning, abandon_on_cancel=True)
        except LaharError:
            raise
        except Exception as error:
            self.log.error("planning failed unexpectedly", exc_info=error)
            raise LaharError(f"internal error in the planner: {error!r}") from None

    def _fleet(self, moving: LoadedProgram | None = None, *, is_last_resort: bool = False) -> Fleet:
        failed = {w.name for w in (moving.failed_on if moving else ()) if w in self.roster.members}
        shunned = failed if is_last_resort else failed | self._draining
        return self.programs.charged(self.roster.fleet(without=shunned), but=[moving])

    def _on(self, worker: str) -> list[LoadedProgram]:
        return [
            program for program in self.programs if program.epoch and program.epoch.uses(worker)
        ]

    async def _enough_workers(self, graph: Graph) -> None:
        members, config = self.roster.members, self.config

        def absent() -> list[str]:
            return [name for name in config.pins if is_model(graph) and not members.named(name)]

        await self.roster.until(lambda: not self.roster.expected)
        with trio.move_on_after(config.join_timeout_s):
            await self.roster.until(lambda: len(members) >= config.min_workers and not absent())
        waited = f"after {config.join_timeout_s:g} s"
        if len(members) < config.min_workers:
            raise LaharError(
                f"{waited} the scheduler has {counted(len(members), 'worker')} and needs "
                f"{config.min_workers}; start one with `{self.join_command}`"
            )
        if absent():
            raise LaharError(f"{waited} the pinned worker {absent()[0]!r} has not joined")

    def _say(self, event: str, program: LoadedProgram, placement: Placement) -> None:
        workers = [stage.worker.name for stage in placement.stages]
        for note in offloading([stage.described() for stage in placement.stages]):
            self.log.info(note)
        if placement.choice:
            self.log.info(placement.choice)
        self.log.info(event, graph=program.graph.name, program=program.id, workers=workers)
        for name, reason in placement.unused.items() if program.is_served else ():
            self.log.info("a worker is unused", name=name, reason=reason)
