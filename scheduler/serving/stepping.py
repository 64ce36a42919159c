"""The steps that clients feed a program, as opposed to those that generate tokens."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.steps import (
    NO_TOKEN,
    NOT_FINITE,
    PAGE_TOKENS,
    Limits,
    Run,
    lone_run,
    packed_runs,
    pages_for,
)
from lahar.scheduler.serving.inputs import GraphInterface
from lahar.scheduler.serving.pipeline import IssuedStep, Pipeline

MAX_QUEUED_STEPS = 64


class _Step(NamedTuple):
    client: bytes
    request: m.RunStep
    runs: Sequence[Run]


class Stepper:
    def __init__(self, interface: GraphInterface, is_shared: bool) -> None:
        self.position = 0
        """Of the one sequence that steps continue. It stays 0 for a graph without state."""
        self.queued: deque[_Step] = deque()
        self._interface = interface
        self._is_shared = is_shared
        self._in_flight: deque[_Step] = deque()

    def __len__(self) -> int:
        return len(self.queued) + len(self._in_flight)

    @property
    def needs_its_state(self) -> bool:
        """Earlier steps' inputs are not kept, so their state cannot be rebuilt."""
        oldest = self._in_flight or self.queued
        return bool(oldest[0].runs[0].position if oldest else self.position)

    def add(self, client: bytes, request: m.RunStep, limits: Limits) -> None:
        tokens, sizes = self._interface.measure(request.inputs)
        self._interface.check_outputs(request.outputs or ())
        if sum(step.client == client for step in self.queued) >= MAX_QUEUED_STEPS:
            raise LaharError(f"a program queues at most {MAX_QUEUED_STEPS} steps for a client")
        if tokens > limits.step_tokens:
            raise GraphError(
                f"a step takes at most {limits.step_tokens:,} tokens, not {tokens:,}; "
                "send them in parts, or load with a larger step_tokens"
            )
        lengths = request.lengths or (tokens,)
        if request.sampled > (most := min(*lengths, limits.step_rows // len(lengths))):
            raise GraphError(f"this step can sample at most {most} rows, not {request.sampled}")
        if request.lengths:
            self._check_packing(lengths, tokens, limits)
            runs = packed_runs(lengths, limits, request.sampled)
        else:
            runs = [self._continued(tokens, request.sampled, limits)]
        sized = [run.model_copy(update={"sizes": sizes or None}) for run in runs]
        self.queued.append(_Step(client, request, sized))

    def issue(self, pipeline: Pipeline, is_congested: Callable[[bytes], bool]) -> bool:
        """The oldest step whose client is reading its results, if there is one."""
        ready = (at for at, step in enumerate(self.queued) if not is_congested(step.client))
        if (at := next(ready, None)) is None:
            return False
        self._in_flight.append(self.queued[at])
        del self.queued[at]
        _, request, runs = self._in_flight[-1]
        outputs = self._interface.outputs if request.outputs is None else request.outputs
        pipeline.issue("graph", runs, request.inputs, outputs)
        return True

    def retire(self, issued: IssuedStep) -> tuple[bytes, m.Message]:
        (client, request, _), tokens = self._in_flight.popleft(), self._interface.sampled
        if tokens in issued.outputs and NO_TOKEN in issued.outputs[tokens]:
            return client, m.Failed(request=request.request, reason=NOT_FINITE)
        return client, m.StepResult(request=request.request, outputs=issued.outputs)

    def forget(self, client: bytes) -> None:
        self.queued = deque(step for step in self.queued if step.client != client)

    def restart(self) -> None:
        """The steps in flight are lost, and go first again."""
        self.queued.extendleft(reversed(self._in_flight))
        self._in_flight.clear()

    def _continued(self, tokens: int, sampled: int, limits: Limits) -> Run:
        if self._is_shared and limits.kv_pages:
            raise GraphError("a shared graph keeps no state between steps; give the step lengths")
        end = self.position + tokens if limits.kv_pages else 0
        if end > limits.context:
            raise GraphError(
                f"{end:,} tokens do not fit the context of {limits.context:,}; "
                "reset the program, or load it with a larger context"
            )
        position, self.position = self.position, end
        return lone_run(position, tokens, limits, sampled)

    def _check_packing(self, lengths: Sequence[int], tokens: int, limits: Limits) -> None:
        if self.position:
            raise LaharError("this program holds a stepped sequence; reset it first")
        if sum(lengths) != tokens:
            raise GraphError(f"the lengths add up to {sum(lengths):,}, not {tokens:,} tokens")
        pages = min(limits.window_pages.values(), default=limits.kv_pages)
        if pages and (sum(map(pages_for, lengths)) > pages or max(lengths) > limits.context):
            raise GraphError(
                f"these sequences do not fit the context of {limits.context:,}, where each takes "
                f"a multiple of {PAGE_TOKENS} tokens; send fewer, or load with a larger context"
            )
