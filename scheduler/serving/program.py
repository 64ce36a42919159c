"""A graph on its workers, from loading to its last step."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.steps import Run, pages_for
from lahar.protocol.timing import TimingEvent
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.serving.batching import Batcher, Stream
from lahar.scheduler.serving.inputs import Interface
from lahar.scheduler.serving.library import Library
from lahar.scheduler.serving.loading import Loader
from lahar.scheduler.serving.pipeline import Flight, Phase, Pipeline, ToStage

MAX_STREAMS = 4096
MAX_QUEUED_STEPS = 64


@dataclass(frozen=True)
class Outlets:
    to_stage: ToStage
    to_client: Callable[[m.Message], None]
    to_log: Callable[[TimingEvent], None] | None


class Program:
    """It either generates tokens for many requests, or steps one sequence that the client feeds."""

    def __init__(
        self,
        id: int,
        load: m.Load,
        graph: Graph,
        placement: Placement,
        library: Library,
        outlets: Outlets,
    ) -> None:
        self.id = id
        self.name = graph.name
        self.placement = placement
        self._outlets = outlets
        self._wants_timing = load.wants_timing
        self._limits = placement.limits
        self._interface = Interface(graph)
        self._pipeline = Pipeline(id, placement, outlets.to_stage)
        self._batcher = Batcher(placement.limits, placement.devices)
        self._position = 0
        self._queued: deque[tuple[m.RunStep, Run]] = deque()
        self._stepping: deque[int] = deque()
        self._loader: Loader | None = Loader(
            id, load.request, graph, placement, library, outlets.to_stage, outlets.to_client
        )
        self.load_request = load.request
        self._loader.begin(self._interface.loop)

    def from_client(
        self, message: m.RunStep | m.Reset | m.Generate | m.Cancel | m.WeightData
    ) -> None:
        match message:
            case m.WeightData():
                if self._loader and message.stage < len(self.placement.stages):
                    self._loader.send_weight(message)
            case m.Cancel():
                self._batcher.cancel(message.request)
            case _ if self._loader:
                raise LaharError("the graph is still loading")
            case m.RunStep():
                self._queue_step(message)
            case m.Generate():
                self._queue_stream(message)
            case m.Reset():
                self._position = 0
                self._outlets.to_client(m.Done(request=message.request))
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
                    self._loader = None
                    if self._outlets.to_log:
                        self._outlets.to_log(placed)
                    loaded = m.Loaded(request=self.load_request, placed=placed, limits=self._limits)
                    self._outlets.to_client(loaded)

    def drop_stages(self) -> None:
        for stage in self.placement.stages:
            self._outlets.to_stage(m.DropStage(epoch=self.id, stage=stage.index))

    def _queue_step(self, request: m.RunStep) -> None:
        limits, tokens = self._limits, self._interface.count_tokens(request.inputs)
        self._interface.check_outputs(request.outputs or ())
        if self._batcher:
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
        pages = tuple(range(pages_for(end)))
        run = Run(position=self._position, count=tokens, pages=pages, sampled=request.sampled)
        self._queued.append((request, run))
        self._position = end

    def _queue_stream(self, request: m.Generate) -> None:
        loop, context, prompt = self._interface.loop, self._limits.context, request.prompt
        if loop is None:
            raise GraphError(
                "to generate, a graph needs a sample node and one input, shaped ('tokens',), "
                "that only an embed node reads"
            )
        if self._position or self._queued:
            raise LaharError("this program holds a stepped sequence; reset it before generating")
        if len(self._batcher) >= MAX_STREAMS:
            raise LaharError(f"a program takes at most {MAX_STREAMS:,} requests at once")
        if not prompt:
            raise GraphError("the prompt is empty")
        if len(prompt) >= context:
            raise GraphError(
                f"a prompt of {len(prompt):,} tokens leaves no room in a context of {context:,}"
            )
        self._interface.check_ids(loop.input, min(prompt), max(prompt))
        max_length = min(len(prompt) + request.max_tokens, context)
        stops = frozenset(request.stop_tokens)
        self._batcher.add(
            Stream(request.request, list(prompt), max_length, stops, request.sampling)
        )

    def _issue_steps(self) -> None:
        pipeline, loop = self._pipeline, self._interface.loop
        while pipeline.has_room:
            if self._queued:
                request, run = self._queued.popleft()
                self._stepping.append(request.request)
                outputs = self._interface.outputs if request.outputs is None else request.outputs
                pipeline.issue("graph", [run], request.inputs, outputs)
            elif loop and (batch := self._batcher.next_batch(pipeline.next_step)):
                inputs = {loop.input: np.array(batch.tokens, np.int32)}
                phase: Phase = "prefill" if batch.has_prefill else "decode"
                pipeline.issue(phase, batch.runs, inputs, [loop.sampled], loop.input)
            else:
                return

    def _retire(self, flight: Flight) -> None:
        reply: m.Message | None = None
        if flight.phase == "graph":
            reply = m.StepResult(request=self._stepping.popleft(), outputs=flight.outputs)
        else:
            (tokens,) = flight.outputs.values()
            if committed := self._batcher.finish(flight.step, tokens.tolist()):
                reply = m.Tokens(items=tuple(map(tuple, committed)))
        timed = flight.timed(self.id)
        self._issue_steps()
        # A client that has its result has also had the step's timing.
        self._emit(timed)
        if reply:
            self._outlets.to_client(reply)

    def _emit(self, event: TimingEvent) -> None:
        if self._outlets.to_log:
            self._outlets.to_log(event)
        if self._wants_timing:
            self._outlets.to_client(m.Timed(event=event))
