"""The one sequence that a program's owner feeds step by step."""

from collections import deque

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.steps import NO_TOKEN, NOT_FINITE, Limits, Run, lone_run
from lahar.scheduler.serving.inputs import GraphInterface
from lahar.scheduler.serving.pipeline import IssuedStep, Pipeline

MAX_QUEUED_STEPS = 64


class Stepper:
    def __init__(self, interface: GraphInterface) -> None:
        self.position = 0
        """Stays 0 for a graph without state."""
        self.queued: deque[tuple[m.RunStep, Run]] = deque()
        self._interface = interface
        self._in_flight: deque[tuple[m.RunStep, Run]] = deque()

    def __len__(self) -> int:
        return len(self.queued) + len(self._in_flight)

    @property
    def needs_its_state(self) -> bool:
        """Earlier steps' inputs are not kept, so their state cannot be rebuilt."""
        oldest = self._in_flight or self.queued
        return bool(oldest[0][1].position if oldest else self.position)

    def add(self, request: m.RunStep, limits: Limits) -> None:
        tokens = self._interface.count_tokens(request.inputs)
        self._interface.check_outputs(request.outputs or ())
        if len(self.queued) >= MAX_QUEUED_STEPS:
            raise LaharError(f"a program queues at most {MAX_QUEUED_STEPS} steps")
        if tokens > limits.step_tokens:
            raise GraphError(
                f"a step takes at most {limits.step_tokens:,} tokens, not {tokens:,}; "
                "send them in parts, or load with a larger step_tokens"
            )
        if request.sampled > (most := min(tokens, limits.step_rows)):
            raise GraphError(f"this step can sample at most {most} rows, not {request.sampled}")
        end = self.position + tokens if limits.kv_pages else 0
        if end > limits.context:
            raise GraphError(
                f"{end:,} tokens do not fit the context of {limits.context:,}; "
                "reset the program, or load it with a larger context"
            )
        self.queued.append((request, lone_run(self.position, tokens, limits, request.sampled)))
        self.position = end

    def issue(self, pipeline: Pipeline) -> None:
        self._in_flight.append(self.queued.popleft())
        request, run = self._in_flight[-1]
        outputs = self._interface.outputs if request.outputs is None else request.outputs
        pipeline.issue("graph", [run], request.inputs, outputs)

    def retire(self, issued: IssuedStep) -> m.StepResult | m.Failed:
        request, tokens = self._in_flight.popleft()[0].request, self._interface.sampled
        if tokens in issued.outputs and NO_TOKEN in issued.outputs[tokens]:
            return m.Failed(request=request, reason=NOT_FINITE)
        return m.StepResult(request=request, outputs=issued.outputs)

    def restart(self) -> None:
        """The steps in flight are lost, and go first again."""
        self.queued.extendleft(reversed(self._in_flight))
        self._in_flight.clear()
