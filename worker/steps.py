"""A step as one stage sees it, and the segments that carry it out."""

import hashlib
import struct
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from lahar.protocol.graph import Extents, Node, OpType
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

    def noise_keys(self) -> tuple[int, int]:
        """Depend on nothing but the seed and the position, so a replayed step draws the same."""
        material = struct.pack("<QQ", self.sampling.seed % 2**64, self.position)
        first, second = struct.unpack("<II", hashlib.blake2b(material, digest_size=8).digest())
        return first, second


def sampled_rows(runs: Sequence[Run]) -> list[SampledRow]:
    rows, end = [], 0
    for run in runs:
        end += run.count
        rows += [
            SampledRow(
                end - back, run.position + run.count - back, run.sampling or _GREEDY, run.steering
            )
            for back in range(run.sampled, 0, -1)
        ]
    return rows


def slots_of(run: Run, positions: Array) -> Array:
    """The rows of the KV cache that hold these positions of the run's sequence."""
    pages = np.asarray(run.pages)[positions // PAGE_TOKENS]
    return np.asarray(pages * PAGE_TOKENS + positions % PAGE_TOKENS)


@dataclass
class StageStep:
    """Segments read `values`, and add their results and their timings."""

    number: int
    runs: Sequence[Run]
    values: dict[str, Array]
    wanted: frozenset[str]
    """The buffers that leave the stage."""
    timed: bool = False
    gpu_ns: int | None = None
    gpu_runs: list[GpuRun] = field(default_factory=list)
    host_ns: int = 0
    setup_ns: int = 0
    dispatch_ns: list[int] = field(default_factory=list)
    dispatches: list[DispatchInfo] = field(default_factory=list)
    shapes: list[Hashable] = field(default_factory=list)
    """Timed steps with equal shapes ran the same dispatches."""

    @property
    def extents(self) -> Extents:
        return {
            "tokens": sum(run.count for run in self.runs),
            "sampled": sum(run.sampled for run in self.runs),
        }


@dataclass(frozen=True)
class Section:
    """Consecutive nodes of a stage that run in one place, with no host sync between them."""

    nodes: Sequence[Node]
    on_host: bool
    passes_on: frozenset[str]
    """What later sections of the stage read."""

    def nodes_for(self, wanted: Collection[str]) -> Sequence[Node]:
        """Log-probabilities are costly, so they are computed only when asked for."""
        if all(node.op is not OpType.TOP_LOGPROBS for node in self.nodes):
            return self.nodes
        used = {*wanted, *self.passes_on, *(name for node in self.nodes for name in node.inputs)}
        return [n for n in self.nodes if n.op is not OpType.TOP_LOGPROBS or n.outputs[0] in used]


class Finish(Protocol):
    async def __call__(self, pass_on: Callable[[], None] | None = None) -> None:
        """Waits for the step. `pass_on` is called once it has its values, ahead of its timings."""


class Segment(Protocol):
    """Runs a section."""

    async def launch(self, step: StageStep) -> Finish:
        """Starts the step. Later steps may be launched before it is finished."""
