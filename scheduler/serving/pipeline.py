"""Sends steps to the stages of a placement, and gathers their results."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from lahar.protocol import messages as m
from lahar.protocol.steps import Run, steps_in_flight
from lahar.protocol.timing import StageSpan, StepTimed
from lahar.protocol.values import Array
from lahar.scheduler.planning.placement import Placement

Phase: TypeAlias = Literal["prefill", "decode", "graph"]
ToStage: TypeAlias = Callable[[m.StageMessage], None]


@dataclass
class IssuedStep:
    """A step that has been issued."""

    step: int
    phase: Phase
    runs: Sequence[Run]
    issued_ns: int
    was_alone: bool
    """Whether no earlier step was in flight."""
    drafted: int = 0
    accepted: int = 0
    committed: int | None = None
    drawn_ns: int | None = None
    outputs: dict[str, Array] = field(default_factory=dict)
    spans: dict[int, StageSpan] = field(default_factory=dict)
    returned_ns: dict[int, int] = field(default_factory=dict)

    @property
    def stages_s(self) -> list[float]:
        """Each stage's work on it, drafting aside. A GPU without a clock also counts its queue."""
        return [
            (
                span.host_ns + (span.gpu_ns or 0) - span.draft_ns
                or span.finished_ns - span.submitted_ns
            )
            / 1e9
            for span in self.spans.values()
        ]

    def timed(self, program: int) -> StepTimed:
        stages = sorted(self.spans)
        return StepTimed(
            program=program,
            step=self.step,
            phase=self.phase,
            tokens=sum(run.count for run in self.runs),
            sequences=len(self.runs),
            sampled=sum(run.sampled for run in self.runs),
            drafted=self.drafted,
            accepted=self.accepted,
            committed=self.committed,
            sizes=self.runs[0].sizes,
            depth=max(run.position + run.count for run in self.runs),
            issued_ns=self.issued_ns,
            finished_ns=time.perf_counter_ns(),
            stages=tuple(self.spans[stage] for stage in stages),
            drawn_ns=self.drawn_ns,
            returned_ns=tuple(self.returned_ns[stage] for stage in stages),
        )


class Pipeline:
    """Every stage takes steps in order, so steps also finish in order."""

    def __init__(self, epoch: int, placement: Placement, to_stage: ToStage) -> None:
        self.next_step = 0
        self._epoch = epoch
        self._stages = placement.stages
        self._to_stage = to_stage
        routes = (route for stage in placement.stages for route in stage.routes)
        slow_links = sum(route.narrow_from_bytes is not None for route in routes)
        self._depth = steps_in_flight(placement.devices)
        # A slow link is busy with one step of a prompt, as a device is.
        self._prefill_depth = steps_in_flight(placement.devices + slow_links)
        self._issued: dict[int, IssuedStep] = {}

    @property
    def has_room(self) -> bool:
        newest = self._issued.get(self.next_step - 1)
        is_prefilling = newest and newest.phase == "prefill"
        return len(self._issued) < (self._prefill_depth if is_prefilling else self._depth)

    def issue(
        self,
        phase: Phase,
        runs: Sequence[Run],
        inputs: Mapping[str, Array],
        outputs: Sequence[str],
        fed_input: str | None = None,
    ) -> None:
        self._issued[self.next_step] = IssuedStep(
            self.next_step, phase, runs, time.perf_counter_ns(), was_alone=not self._issued
        )
        for stage in self._stages:
            wanted = tuple(name for name in outputs if name in stage.writes)
            self._to_stage(
                m.Step(
                    epoch=self._epoch,
                    stage=stage.index,
                    step=self.next_step,
                    runs=tuple(runs if wanted else map(_unsteered, runs)),
                    inputs={name: array for name, array in inputs.items() if name in stage.reads},
                    outputs=wanted,
                    fed_input=fed_input,
                )
            )
        self.next_step += 1

    def send_masks(self, step: int, sampled: str, allowed: dict[int, Array]) -> None:
        """To the stage that writes the buffer `sampled`."""
        stage = next(stage.index for stage in self._stages if sampled in stage.writes)
        self._to_stage(m.Masks(epoch=self._epoch, stage=stage, step=step, allowed=allowed))

    def drawn(self, drawn: m.Drawn) -> IssuedStep | None:
        """The step, if its tokens can be taken now. Otherwise they come again when it is done."""
        issued = next(iter(self._issued.values()), None)
        if (
            not issued
            or issued.step != drawn.step
            or issued.phase == "graph"
            or len(self._stages) > 1
        ):
            return None
        issued.outputs |= drawn.outputs
        issued.drawn_ns = time.perf_counter_ns()
        return issued

    def stage_done(self, done: m.StageDone) -> Iterator[IssuedStep]:
        """The steps that are now finished. Reports may overtake one another on their way."""
        issued = self._issued[done.step]
        issued.returned_ns[done.stage] = time.perf_counter_ns()
        issued.outputs |= done.outputs
        issued.spans[done.stage] = done.span
        while self._issued:
            oldest = next(iter(self._issued.values()))
            if len(oldest.spans) < len(self._stages):
                return
            yield self._issued.pop(oldest.step)


def _unsteered(run: Run) -> Run:
    """Steering and drafting are large, and matter only to the stage that returns the tokens."""
    has_either = run.steering or run.drafting
    return run.model_copy(update={"steering": None, "drafting": None}) if has_either else run
