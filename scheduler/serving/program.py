"""A graph on its workers, from loading to its last step."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.steps import Run, pages_for
from lahar.protocol.timing import Placed, TimingEvent
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.serving.generating import Generator
from lahar.scheduler.serving.inputs import Interface
from lahar.scheduler.serving.library import Library
from lahar.scheduler.serving.loading import Loader
from lahar.scheduler.serving.pipeline import Flight, Pipeline, ToStage

MAX_QUEUED_STEPS = 64
MAX_ATTACHMENTS = 1024

FromClient: TypeAlias = m.RunStep | m.Reset | m.Generate | m.Allow | m.Cancel | m.WeightData


@dataclass(frozen=True)
class Outlets:
    to_stage: ToStage
    to_client: Callable[[bytes, m.Message], None]
    to_log: Callable[[TimingEvent], None] | None


class Program:
    """It either generates tokens for many requests, or steps one sequence that its owner feeds."""

    def __init__(
        self,
        id: int,
        owner: bytes,
        load: m.Load,
        graph: Graph,
        placement: Placement,
        library: Library,
        outlets: Outlets,
    ) -> None:
        self.id = id
        self.name = graph.name
        self.owner, self.load_request, self.is_served = owner, load.request, load.served
        self.placement = placement
        self._outlets = outlets
        self._to_owner = partial(outlets.to_client, owner)
        self._holders = {(owner, load.request)}
        self._wants_timing = load.wants_timing
        self._limits = placement.limits
        self._interface = Interface(graph)
        self._pipeline = Pipeline(id, placement, outlets.to_stage)
        loop = self._interface.loop
        self._generator = Generator(loop, placement.limits, placement.devices) if loop else None
        self._position = 0
        self._queued: deque[tuple[m.RunStep, Run]] = deque()
        self._stepping: deque[int] = deque()
        self._placed: Placed | None = None
        self._loader: Loader | None = Loader(
            id, load.request, graph, placement, library, outlets.to_stage, self._to_owner
        )
        self._loader.begin(loop)

    def is_held_by(self, client: bytes) -> bool:
        return client == self.owner or any(holder == client for holder, _ in self._holders)

    def serving_status(self) -> m.ServingStatus | None:
        return self._generator.batcher.status() if self._generator and self._placed else None

    def attach(self, client: bytes, request: int) -> None:
        if not self._placed:
            raise LaharError("the served model is still loading")
        if len(self._holders) > MAX_ATTACHMENTS:
            raise LaharError(f"a served model takes at most {MAX_ATTACHMENTS:,} attachments")
        self._holders.add((client, request))
        self._outlets.to_client(
            client, m.Loaded(request=request, placed=self._placed, limits=self._limits)
        )

    def from_client(self, client: bytes, message: FromClient) -> None:
        try:
            self._take(client, message)
        finally:
            self._issue_steps()

    def from_stage(self, message: m.StageMessage) -> None:
        match message:
            case m.StageDone():
                if message.recorded:
                    self._emit(message.recorded)
                if flight := self._pipeline.stage_done(message):
                    self._retire(flight)
            case m.WantBatches() if self._loader:
                self._loader.send_batches(message)
            case m.WantWeight() if self._loader:
                self._loader.fetch_weight(message)
            case m.StageReady() if self._loader:
                if placed := self._loader.stage_ready(message.stage):
                    self._loader, self._placed = None, placed
                    if self._outlets.to_log:
                        self._outlets.to_log(placed)
                    self.attach(self.owner, self.load_request)

    def forget(self, client: bytes) -> None:
        """Drops a client other than the owner."""
        self._holders = {holder for holder in self._holders if holder[0] != client}
        if self._generator:
            self._generator.cancel_all(client)
        self._issue_steps()

    def close(self, reason: str) -> None:
        for client, request in self._holders:
            self._outlets.to_client(client, m.Lost(request=request, reason=reason))
        for stage in self.placement.stages:
            self._outlets.to_stage(m.DropStage(epoch=self.id, stage=stage.index))

    def _take(self, client: bytes, message: FromClient) -> None:
        match message:
            case m.WeightData():
                if self._loader and message.stage < len(self.placement.stages):
                    self._loader.send_weight(message)
            case m.Cancel():
                self._holders.discard((client, message.request))
                if self._generator:
                    self._generator.cancel(client, message.request)
            case _ if self._loader:
                raise LaharError("the graph is still loading")
            case m.Generate():
                self._generating(message.prompt).add(client, message)
            case m.Allow():
                self._generating(()).allow(client, message)
            case _ if self.is_served:
                raise LaharError(
                    "a served model only generates; load a graph of your own to step it"
                )
            case m.RunStep():
                self._queue_step(message)
            case m.Reset():
                self._position = 0
                self._to_owner(m.Done(request=message.request))

    def _generating(self, prompt: Sequence[int]) -> Generator:
        if not (self._generator and self._interface.loop):
            raise GraphError(
                "to generate, a graph needs a sample node and one input, shaped ('tokens',), "
                "that only an embed node reads"
            )
        if self._position or self._queued:
            raise LaharError("this program holds a stepped sequence; reset it before generating")
        if prompt:
            self._interface.check_ids(self._interface.loop.input, min(prompt), max(prompt))
        return self._generator

    def _queue_step(self, request: m.RunStep) -> None:
        limits, tokens = self._limits, self._interface.count_tokens(request.inputs)
        self._interface.check_outputs(request.outputs or ())
        if self._generator and self._generator.batcher:
            raise LaharError("this program is generating; finish or close those requests first")
        if len(self._queued) >= MAX_QUEUED_STEPS:
            raise LaharError(f"a program queues at most {MAX_QUEUED_STEPS} steps")
        if tokens > limits.step_tokens:
            raise GraphError(
                f"a step takes at most {limits.step_tokens:,} tokens, not {tokens:,}; "
                "send them in parts, or load with a larger step_tokens"
            )
        if request.sampled > (most := min(tokens, limits.step_rows)):
            raise GraphError(f"this step can sample at most {most} rows, not {request.sampled}")
        end = self._position + tokens if limits.kv_pages else 0
        if end > limits.context:
            raise GraphError(
                f"{end:,} tokens do not fit the context of {limits.context:,}; "
                "reset the program, or load it with a larger context"
            )
        if self._generator:
            # A stepped sequence writes to the first pages, whatever they have cached.
            self._generator.batcher.pool.forget_all()
        pages = tuple(range(pages_for(end)))
        run = Run(position=self._position, count=tokens, pages=pages, sampled=request.sampled)
        self._queued.append((request, run))
        self._position = end

    def _issue_steps(self) -> None:
        while self._pipeline.has_room:
            if self._queued:
                request, run = self._queued.popleft()
                self._stepping.append(request.request)
                outputs = self._interface.outputs if request.outputs is None else request.outputs
                self._pipeline.issue("graph", [run], request.inputs, outputs)
            elif not (self._generator and self._generator.issue(self._pipeline)):
                return

    def _retire(self, flight: Flight) -> None:
        replies: Mapping[bytes, m.Message]
        if self._generator and flight.phase != "graph":
            replies = self._generator.retire(flight)
        else:
            replies = {
                self.owner: m.StepResult(request=self._stepping.popleft(), outputs=flight.outputs)
            }
        timed = flight.timed(self.id)
        self._issue_steps()
        # A client that has its result has also had the step's timing.
        self._emit(timed)
        for client, reply in replies.items():
            self._outlets.to_client(client, reply)

    def _emit(self, event: TimingEvent) -> None:
        if self._outlets.to_log:
            self._outlets.to_log(event)
        if self._wants_timing:
            self._to_owner(m.Timed(event=event))
