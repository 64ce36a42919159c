"""A step as one stage sees it, and the segments that carry it out."""

import hashlib
import struct
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import trio

from lahar.protocol.graph import Extents, Node
from lahar.protocol.steps import PAGE_TOKENS, Run, Sampling, Steering
from lahar.protocol.timing import DispatchInfo, GpuRun
from lahar.protocol.values import Array

PIECE_BYTES = 32 * 2**20
"""Weights stream in pieces of at most this size, unless one quantised row is larger."""

_GREEDY = Sampling()


class SampledRow(NamedTuple):
    token: int
    """Its index in the step."""
    position: int
    sampling: Sampling
    steering: Steering | None = None
    later: int = 0
    """How many rows of its run come after it."""

    def repeated(self, steering: Steering) -> slice:
        """The part of that list which the row sees."""
        end = max(0, len(steering.repeated) - self.later)
        return slice(max(0, end - (self.sampling.repetition_window or end)), end)

    def generated(self, steering: Steering) -> slice:
        return slice(0, max(0, len(steering.generated) - self.later))

    def forced(self, steering: Steering) -> int | None:
        return steering.forced[~self.later] if steering.forced else None

    def noise_keys(self) -> tuple[int, int]:
        """Depend on nothing but the seed and the position, so a replayed step draws the same."""
        material = struct.pack("<QQ", self.sampling.seed % 2**64, self.position)
        first, second = struct.unpack("<II", hashlib.blake2b(material, digest_size=8).digest())
        return first, second


def sampled_rows(runs: Sequence[Run]) -> list[SampledRow]:
    rows, end = [], 0
    for run in runs:
        end += run.count
        # A guess is drawn with the noise of the draw that will check it, so they often agree.
        last, sampling = run.position + run.count - 1 + run.is_draft, run.sampling or _GREEDY
        rows += [
            SampledRow(end - 1 - later, last - later, sampling, run.steering, later)
            for later in reversed(range(run.sampled))
        ]
    return rows


def with_steering(run: Run, **changes: Array) -> Run:
    assert run.steering
    return run.model_copy(update={"steering": run.steering.model_copy(update=changes)})


def slots_of(run: Run, positions: Array) -> Array:
    """The rows of the KV cache that hold these positions of the run's sequence."""
    pages = np.asarray(run.pages)[positions // PAGE_TOKENS]
    return np.asarray(pages * PAGE_TOKENS + positions % PAGE_TOKENS)


class Carried(NamedTuple):
    """Rows of a result of the step that a GPU segment launched last, which may still be running."""

    name: str
    rows: Sequence[int]


@dataclass
class StageStep:
    """Segments read `values`, and add their results and their timings."""

    number: int
    runs: Sequence[Run]
    values: dict[str, Array]
    wanted: frozenset[str]
    """The buffers that leave the stage."""
    timed: bool = False
    masks: Callable[[], Awaitable[Mapping[int, Array]]] | None = None
    """Waits for the masks that its runs await. They are keyed by the index of the run."""
    is_rehearsal: bool = False
    """Then a GPU stores none of its keys, values or sampled tokens."""
    carried: Mapping[str, Carried] = field(default_factory=dict)
    """The GPU copies these over the inputs that they are keyed by."""
    feeds: Sequence[int] = ()
    """For a drafter's pass: where each guess waits for later steps."""
    on_drawn: Callable[[], None] | None = None
    """Is called before a step drafts, once it has its other values."""
    drawn_ns: int | None = None
    submitted_ns: int = 0
    """The last of its work was launched."""
    gpu_ns: int | None = None
    gpu_runs: list[GpuRun] = field(default_factory=list)
    host_ns: int = 0
    setup_ns: int = 0
    draft_ns: int = 0
    mask_ns: int = 0
    fetched_bytes: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    dispatch_ns: list[int] = field(default_factory=list)
    dispatches: list[DispatchInfo] = field(default_factory=list)
    shapes: list[Hashable] = field(default_factory=list)
    """Timed steps with equal shapes ran the same dispatches."""

    def add_fetched(self, total_bytes: int, hits: int, misses: int) -> None:
        self.fetched_bytes += total_bytes
        self.expert_hits += hits
        self.expert_misses += misses

    @property
    def extents(self) -> Extents:
        return {
            "tokens": sum(run.count for run in self.runs),
            "sampled": sum(run.sampled for run in self.runs),
            **(self.runs[0].sizes or {}),
        }

    async def receive_masks(self) -> None:
        """Call it as late as can be: the scheduler may still be waiting for them."""
        if self.masks:
            found, self.masks = await self.masks(), None
            self.runs = [
                with_steering(run, allowed=found[index]) if index in found else run
                for index, run in enumerate(self.runs)
            ]


@dataclass(frozen=True)
class Section:
    """Consecutive nodes of a stage that run in one place, with no host sync between them."""

    nodes: Sequence[Node]
    on_host: bool
    passes_on: frozenset[str]
    """What later sections of the stage read."""
    optional: frozenset[str] = frozenset()
    """Results that are computed only for a step that wants them."""

    def nodes_for(self, wanted: Collection[str]) -> Sequence[Node]:
        if not self.optional:
            return self.nodes
        used = {*wanted, *self.passes_on, *(name for node in self.nodes for name in node.inputs)}
        unwanted = self.optional - used
        return [node for node in self.nodes if node.outputs[0] not in unwanted]


class Finish(Protocol):
    async def __call__(self, pass_on: Callable[[], None] | None = None) -> None:
        """Waits for the step. `pass_on` is called once it has its values, ahead of its timings."""


async def already_finished(pass_on: Callable[[], None] | None = None) -> None:
    await trio.lowlevel.checkpoint()
    if pass_on:
        pass_on()


class Segment(Protocol):
    """Runs a section."""

    async def launch(self, step: StageStep) -> Finish:
        """Starts the step. Later steps may be launched before it is finished."""
