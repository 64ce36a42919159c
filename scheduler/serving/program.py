"""A loaded graph and its requests. It outlives its placements."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.scattered import WeightReader
from lahar.protocol.status import ServingStatus
from lahar.protocol.timing import Placed, Recorded, RequestTimed, TimingEvent
from lahar.protocol.wakefulness import stay_awake
from lahar.scheduler.cluster.journal import Journal
from lahar.scheduler.cluster.membership import Member
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.serving.epoch import Assignment, Epoch
from lahar.scheduler.serving.generating import Generator
from lahar.scheduler.serving.inputs import GraphInterface
from lahar.scheduler.serving.loading import Loader
from lahar.scheduler.serving.pipeline import IssuedStep
from lahar.scheduler.serving.stepping import Stepper

MAX_ATTACHMENTS = 1024

# Long enough for the client that asked for a model to send it a request.
_SHORTEST_TURN_S = 1.0

FromClient: TypeAlias = m.RunStep | m.Reset | m.Generate | m.Allow | m.Cancel | m.WeightData


@dataclass(frozen=True)
class Outlets:
    send: Callable[[bytes, m.Message], None]
    by_shortcut: Callable[[m.Register, m.Message], bool]
    is_congested: Callable[[bytes], bool]
    to_log: Callable[[TimingEvent], None]
    library: WeightReader
    log_request: Callable[[RequestTimed], None]
    journal: Journal


def demand_of(load: m.Load) -> Demand:
    if load.served:
        demand = Demand.served(load.context, load.sequences, load.kv_tokens, load.is_context_fixed)
        return replace(demand, takes_turns=load.takes_turns)
    return Demand(load.context, load.sequences, load.step_tokens)


class LoadedProgram:
    """It either generates tokens for many requests, or runs the steps that its clients feed."""

    def __init__(
        self,
        id: int,
        owner: bytes,
        load: m.Load,
        graph: Graph,
        assignment: Assignment,
        outlets: Outlets,
    ) -> None:
        self.id = id
        self.graph = graph
        self.owner, self.load_request, self.is_served = owner, load.request, load.served
        self.is_shared = load.shared
        self.epoch: Epoch | None = None
        """None while it waits for workers."""
        self.setbacks = 0
        """Interruptions of its work since it last had a result."""
        self.failed_on: list[Member] = []
        """Workers on which a stage of it has failed."""
        self.is_parked = False
        """Whether it gave way to another model, and nothing has asked for it since."""
        self.last_used_s = self._turn_ends_s = time.perf_counter()
        self._demand, self._warms_up = demand_of(load), load.warms_up
        self._outlets = outlets
        self._to_owner = partial(outlets.send, owner)
        self._holders = {(owner, load.request): load.wants_timing}
        """For each client and its request, whether it wants timing events."""
        self._timed = {owner} if load.wants_timing else set()
        self._limits = assignment.placement.limits
        self._interface = GraphInterface(graph)
        self._generator: Generator | None = None
        if self._interface.loop:
            lanes = assignment.placement.devices
            self._generator = Generator(self._interface, self._limits, lanes, self._request_ended)
        self._stepper = Stepper(self._interface, load.shared)
        self._placed: Placed | None = None
        self._interruption, self._interrupted_s = "", 0.0
        self.start(assignment)

    @property
    def is_running(self) -> bool:
        return self.epoch is not None and not self.epoch.loader

    @property
    def has_loaded(self) -> bool:
        return self._placed is not None

    @property
    def is_idle(self) -> bool:
        return not (self._stepper or self.is_generating)

    @property
    def is_generating(self) -> bool:
        return bool(self._generator and self._generator.batcher)

    @property
    def is_wanted(self) -> bool:
        """Whether requests wait for its next turn."""
        return bool(self._generator and self._generator.held)

    @property
    def has_had_its_turn(self) -> bool:
        """A turn lasts at least as long as its load took, so most time goes to requests."""
        return self.is_running and time.perf_counter() >= self._turn_ends_s

    @property
    def awaits_masks(self) -> bool:
        return bool(self.epoch and self._generator and self._generator.late_masks)

    @property
    def is_moving(self) -> bool:
        return self._placed is not None and not self.is_running

    @property
    def can_move(self) -> bool:
        return not self._stepper.needs_its_state

    def demand(self) -> Demand:
        """What a new placement must offer, given what its clients were told and have begun."""
        demand = self._demand
        if not demand.is_served:
            told = self._limits.step_tokens
            return replace(demand, step_tokens=told, is_step_inherited=not demand.step_tokens)
        longest = self._generator.longest() if self._generator else 0
        return replace(demand, wished_context=max(demand.wished_context, longest))

    def is_held_by(self, client: bytes) -> bool:
        return client == self.owner or any(holder == client for holder, _ in self._holders)

    def serving_status(self) -> ServingStatus | None:
        return self._generator.status() if self._generator and self._placed else None

    # Placements

    def start(self, assignment: Assignment) -> None:
        epoch = self.epoch = Epoch(assignment, self._outlets.send, self._outlets.by_shortcut)
        self._limits = assignment.placement.limits
        if self._generator:
            for client, failed in self._generator.restart(
                self._limits, assignment.placement.devices
            ):
                self._outlets.send(client, failed)
        epoch.loader = Loader(
            assignment.number,
            self.load_request,
            self.graph,
            assignment.placement,
            self._outlets.library,
            epoch.to_stage,
            self._to_owner,
        )
        epoch.loader.begin(self._interface.loop, self._warms_up)

    def interrupt(self, reason: str) -> None:
        """Drops its stages. Requests wait for the next `start`."""
        if self.epoch:
            self.epoch.drop()
        if self.is_running:
            self._interrupted_s = time.perf_counter()
        self.epoch, self._interruption = None, reason
        self._stepper.restart()
        if self._placed:
            self._tell_holders(m.Interrupted, reason=reason)

    def hold_new_requests(self) -> None:
        """They wait for `take_new_requests`, or for the next `start`."""
        if self._generator:
            self._generator.is_holding = True

    def take_new_requests(self) -> None:
        if self._generator:
            self._generator.release()
        self.issue_steps()

    def park(self) -> None:
        """Drops any stages of an idle program. Its clients are not told."""
        if self.epoch:
            self.epoch.drop()
        self.hold_new_requests()
        self.epoch, self.is_parked, self._interruption = None, True, ""

    def close(self, reason: str) -> None:
        self._tell_holders(m.Lost, reason=reason)
        if self.epoch:
            self.epoch.drop()
        self.epoch = None

    def from_stage(self, epoch: Epoch, message: m.StageMessage) -> None:
        match message:
            case m.StageDone():
                epoch.note_done(message.stage)
                if message.recorded:
                    epoch.history.append(message.recorded.model_copy(update={"program": self.id}))
                    self._outlets.to_log(epoch.history[-1])
                    self._to_timed(epoch.history[-1])
                for issued in epoch.pipeline.stage_done(message):
                    self._retire(issued)
            case m.Drawn() if self._generator and (drawn := epoch.pipeline.drawn(message)):
                replies = self._generator.commit_early(drawn)
                self.issue_steps()
                for client, reply in replies:
                    self._outlets.send(client, reply)
            case m.WantBatches() if epoch.loader:
                epoch.loader.send_batches(message)
            case m.WantWeight() if epoch.loader:
                epoch.loader.fetch_weight(message)
            case m.WeightCached() if epoch.loader:
                epoch.loader.count(message.size)
            case m.StageReady() if epoch.loader:
                if placed := epoch.loader.stage_ready(message.stage, self.id):
                    epoch.loader = None
                    epoch.history.append(placed)
                    self._loaded(placed)

    def _loaded(self, placed: Placed) -> None:
        has_moved, self._placed = self._placed is not None, placed
        self._turn_ends_s = time.perf_counter() + max(_SHORTEST_TURN_S, placed.load_ns / 1e9)
        self._outlets.to_log(placed)
        paused_s = time.perf_counter() - self._interrupted_s if self._interrupted_s else None
        self._outlets.journal.placed(placed, paused_s if has_moved else None, self._interruption)
        self._interrupted_s = 0
        if has_moved:
            self._tell_holders(m.Moved, placed=placed, limits=self._limits)
            self.issue_steps()
        else:
            self.attach(self.owner, self.load_request, self.owner in self._timed)

    # Clients

    def attach(self, client: bytes, request: int, wants_timing: bool) -> None:
        assert self._placed
        if len(self._holders) > MAX_ATTACHMENTS:
            raise LaharError(f"a program takes at most {MAX_ATTACHMENTS:,} attachments")
        self._set_holders(self._holders | {(client, request): wants_timing})
        history = self.epoch.history if self.epoch and wants_timing else ()
        recorded = tuple(event for event in history if isinstance(event, Recorded))
        send = partial(self._outlets.send, client)
        send(
            m.Loaded(
                request=request,
                placed=self._placed,
                limits=self._limits,
                recorded=recorded,
                inputs=tuple(self._interface.inputs.values()),
            )
        )
        if not self.is_running and self._interruption:
            send(m.Interrupted(request=request, reason=self._interruption))

    def from_client(self, client: bytes, message: FromClient) -> None:
        try:
            self._take(client, message)
        finally:
            self.issue_steps()

    def forget(self, client: bytes) -> None:
        """Drops a client other than the owner."""
        self._set_holders({key: timed for key, timed in self._holders.items() if key[0] != client})
        if self._generator:
            self._generator.cancel_all(client)
        self._stepper.forget(client)
        self.issue_steps()

    def _take(self, client: bytes, message: FromClient) -> None:
        match message:
            case m.WeightData():
                if self.epoch and self.epoch.loader:
                    self.epoch.loader.pass_on(message)
            case m.Cancel():
                if self._holders.pop((client, message.request), False):
                    self._set_holders(self._holders)
                if self._generator:
                    self._generator.cancel(client, message.request)
            case _ if not self._placed:
                raise LaharError("the graph is still loading")
            case m.Generate():
                self.last_used_s = time.perf_counter()
                self._generating().add(client, message)
            case m.Allow():
                self._generating().allow(client, message)
            case _ if self.is_served:
                raise LaharError(
                    "a served model only generates; load a graph of your own to step it"
                )
            case m.RunStep():
                if self.is_generating:
                    raise LaharError(
                        "this program is generating; finish or close those requests first"
                    )
                self._stepper.add(client, message, self._limits)
                if self._generator:
                    # A stepped sequence writes to the first pages, whatever they have cached.
                    self._generator.batcher.forget_prefixes()
            case m.Reset():
                self._stepper.position = 0
                self._outlets.send(client, m.Done(request=message.request))

    def _generating(self) -> Generator:
        if not self._generator:
            raise GraphError(
                "to generate, a graph needs a sample node and one input, shaped ('tokens',), "
                "that only embed nodes read"
            )
        if self._stepper.position or self._stepper.queued:
            raise LaharError("this program holds a stepped sequence; reset it before generating")
        return self._generator

    def _set_holders(self, holders: dict[tuple[bytes, int], bool]) -> None:
        self._holders = holders
        self._timed = {client for (client, _), wants_timing in holders.items() if wants_timing}

    def _tell_holders(self, kind: type[m.Message], **fields: object) -> None:
        for client, request in self._holders:
            self._outlets.send(client, kind.model_validate({"request": request, **fields}))

    # Steps

    def issue_steps(self) -> None:
        if not self.epoch or self.epoch.loader:
            return
        pipeline = self.epoch.pipeline
        while pipeline.has_room:
            if self._stepper.queued:
                if not self._stepper.issue(pipeline, self._outlets.is_congested):
                    return
            elif not (self._generator and self._generator.issue(pipeline)):
                break
        if self._generator and self._generator.late_masks:
            self._generator.send_masks(pipeline)

    def _retire(self, issued: IssuedStep) -> None:
        replies: list[tuple[bytes, m.Message]]
        if self._generator and issued.phase != "graph":
            replies = self._generator.retire(issued)
        else:
            replies = [self._stepper.retire(issued)]
        if replies or issued.committed:
            self.setbacks, self.last_used_s = 0, time.perf_counter()
        # A step that awaits a mask is already under way, and the client needs its token for that.
        if is_urgent := self.awaits_masks:
            stay_awake()
        else:
            self.issue_steps()
        # A client that has its result has also had the step's timing.
        self._to_timed(timed := issued.timed(self.id))
        if not is_urgent:
            self._outlets.to_log(timed)
        for client, reply in replies:
            self._outlets.send(client, reply)
        if is_urgent:
            self._outlets.to_log(timed)
            self.issue_steps()

    def _request_ended(self, **fields: Any) -> None:
        self._outlets.log_request(RequestTimed(program=self.id, **fields))

    def _to_timed(self, event: TimingEvent) -> None:
        for client in self._timed:
            self._outlets.send(client, m.Timed(event=event))
