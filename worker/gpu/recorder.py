"""Lowers a section for each shape of step, and records the plans for replay."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol, Self

import numpy as np

from lahar.protocol.graph import Buffer, BufferKind, Node
from lahar.protocol.graph.general_signatures import GENERAL_SIGNATURES
from lahar.protocol.steps import PAGE_TOKENS, Limits, Run
from lahar.worker.gpu.store import GpuStore
from lahar.worker.gpu.trials import StepTrials
from lahar.worker.kernels.attention_runs import can_tile
from lahar.worker.kernels.dispatch import Chooser, Target
from lahar.worker.kernels.hoisting import hoisted
from lahar.worker.kernels.plan import Plan
from lahar.worker.kernels.steering import write_masks
from lahar.worker.kernels.tables import StepShape, exact_shape_of, fill_tables, shape_of
from lahar.worker.kernels.tuning import Tuner
from lahar.worker.steps import Section, StageStep
from lahar.worker.vulkan.commands import Copy
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.memory import Home, Pool, Region, round_up
from lahar.worker.vulkan.recording import Recording

SLOTS = 3
"""Each step in flight has a slot, with its own upload and download. They share the arena."""
_MAX_SHAPES = 128
# Selecting rows early pays once a step has this many tokens for each that is sampled.
_TOKENS_TO_HOIST = 8


class Tuned(Protocol):
    """A device, and what has been measured of it."""

    device: Device
    tuner: Tuner
    bandwidth_gbps: float
    last_step_s: float
    """When a step of any graph last began or ended on it."""


class Key(NamedTuple):
    shape: StepShape
    exported: frozenset[str]

    def covers(self, other: "Key") -> bool:
        return self.exported >= other.exported and self.shape.covers(other.shape)


@dataclass(frozen=True)
class Replay:
    recording: Recording
    arena: Region
    upload: Region
    download: Region


@dataclass
class Prepared:
    plan: Plan
    is_tuned: bool
    replays: dict[tuple[int, bool], Replay] = field(default_factory=dict)
    """By slot, and by whether they time each dispatch."""
    turns_passed: int = 0
    """By steps that were to be timed, since one that was not."""
    number: int = field(default_factory=itertools.count().__next__)

    def close(self) -> None:
        while self.replays:
            self.replays.popitem()[1].recording.close()


class Recorder:
    """Lowering, tuning and recording are slow, and may run on any thread."""

    def __init__(
        self,
        gpu: Tuned,
        section: Section,
        buffers: Mapping[str, Buffer],
        store: GpuStore,
        limits: Limits,
    ) -> None:
        self.gpu, self.limits = gpu, limits
        self.prepared: dict[Key, Prepared] = {}
        """The one used longest ago comes first."""
        self.pinned: Collection[Key] = ()
        """These are never forgotten to make room."""
        self.keeps_arenas = False
        """Whether an arena that is outgrown stays, for the replays that use it."""
        self._section, self._store = section, store
        self._hoisted = hoisted(section.nodes, buffers)
        self._buffers = {**buffers, **self._hoisted.buffers} if self._hoisted else buffers
        self._made = frozenset(node.outputs[0] for node in section.nodes)
        self._has_general_ops = any(node.op in GENERAL_SIGNATURES for node in section.nodes)
        self._can_tile = can_tile(gpu.device.info, section.nodes, buffers)
        self._stack = ExitStack()

        def pool(home: Home) -> Pool:
            return self._stack.enter_context(Pool(gpu.device.memory, home))

        self._arenas = pool(Home.DEVICE)
        self._arena: Region | None = None
        self._transfers = [(pool(Home.HOST), pool(Home.HOST)) for _ in range(SLOTS)]
        self._copiers: dict[int, Recording] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for each in self.prepared.values():
                each.close()

    @property
    def pads(self) -> bool:
        """Whether a step may run on a larger shape than its own."""
        return not self._has_general_ops

    def key_of(self, runs: Sequence[Run], wanted: Collection[str]) -> Key:
        of = shape_of if self.pads and not runs[0].sizes else exact_shape_of
        exported = self._made & self._section.passes_on.union(wanted)
        return Key(of(runs, self.limits, self._can_tile), exported)

    def keep(self, key: Key, prepared: Prepared) -> None:
        """As the one used last. Any other that it replaces must have no step in flight."""
        if (replaced := self.prepared.pop(key, prepared)) is not prepared:
            replaced.close()
        self.prepared[key] = prepared
        if len(self.prepared) > _MAX_SHAPES:
            oldest = next(old for old in self.prepared if old not in self.pinned)
            self.prepared.pop(oldest).close()

    def untuned(self, key: Key) -> Prepared:
        """With the variants that have won before, and the first of any other problem."""
        lower = partial(self._lower, key.shape, self.gpu.device.info, *self._whole(key))
        return Prepared(*self.gpu.tuner.known(lower))

    def tuned(
        self, key: Key, step: StageStep, submit: Callable[[Recording], None] = Recording.submit
    ) -> Prepared:
        lower, whole = partial(self._lower, key.shape), self._whole(key)
        trials = StepTrials(self.gpu.device, self, lower, whole, step, submit)
        plan = self.gpu.tuner.plan(partial(lower, self.gpu.device.info, *whole), trials)
        return Prepared(plan, is_tuned=True)

    def arena_bytes_once_tuned(self, prepared: Prepared) -> int:
        """An estimate, from each problem alone, since whole plans are slow to make."""
        plan, info = prepared.plan, self.gpu.device.info
        if prepared.is_tuned:
            return plan.arena_bytes

        def growth(problem: str) -> int:
            lower = partial(self._lower, plan.shape, info, *plan.part(problem))
            sizes = [each.arena_bytes for each in self.gpu.tuner.candidates(lower)]
            return max(sizes) - sizes[0]

        problems = {each.problem for each in plan.dispatches if each.problem and each.nodes}
        most = max([*map(growth, problems), plan.arena_bytes // 64])
        # The winners of neighbouring problems need memory at once, and leave gaps.
        return plan.arena_bytes + most * 3 // 2

    def replay(self, prepared: Prepared, slot: int, timed: bool) -> Replay | None:
        found = prepared.replays.get((slot, timed))
        return found if found and (self.keeps_arenas or found.arena is self._arena) else None

    def record(self, prepared: Prepared, slot: int, timed: bool) -> Replay:
        plan, (uploads, downloads) = prepared.plan, self._transfers[slot]
        transfers = uploads.at_least(plan.upload_bytes), downloads.at_least(plan.download_bytes)
        arena = self.arena_of(plan.arena_bytes)
        replay = Replay(self.recording(plan, arena, *transfers, timed), arena, *transfers)
        if outdated := prepared.replays.get((slot, timed)):
            outdated.recording.close()
        prepared.replays[slot, timed] = replay
        return replay

    def arena_of(self, size: int) -> Region:
        """Unless arenas are kept, growing frees the old one first, which outdates every replay."""
        if self._arena and self._arena.size >= size:
            return self._arena
        if self._arena and not self.keeps_arenas:
            with Recording(self.gpu.device, []) as after_steps_in_flight:
                after_steps_in_flight.run()
            self._arena = None
            self._arenas.clear()
        arena = self._arena = self._arenas.at_least(size)
        return arena

    def recording(
        self, plan: Plan, arena: Region, upload: Region, download: Region, timed: bool
    ) -> Recording:
        return Recording(
            self.gpu.device,
            plan.commands(arena, upload, download, self.gpu.bandwidth_gbps),
            stamps=range(plan.dispatch_range.stop if timed else 0),
            cuts=plan.cuts(self.gpu.bandwidth_gbps),
            pause=plan.first_masked,
        )

    def copy(self, copies: Sequence[Copy], slot: int) -> None:
        """Submits them, for the step that the slot runs next."""
        if slot not in self._copiers:
            self._copiers[slot] = self._stack.enter_context(Recording(self.gpu.device, []))
        copier = self._copiers[slot]
        copier.wait()
        copier.record(copies)
        copier.submit()

    def fill(self, plan: Plan, upload: Region, step: StageStep) -> None:
        view = upload.view().data
        for table, content in fill_tables(plan.tables, step, plan.shape, self.limits).items():
            view[plan.tables[table]] = content
        for name, place in plan.imports.items():
            data = np.ascontiguousarray(step.values[name]).reshape(-1).view(np.uint8).data
            view[place][: len(data)] = data
        fill_masks(plan, upload, step)

    def fill_state(self, depth: int) -> None:
        """Gives a `lone_run` up to that depth some state to read, in place of stale memory."""
        read = {name for node in self._section.nodes for name in node.inputs}
        extents = {"slots": round_up(depth, PAGE_TOKENS), "sequences": 1}
        states = (each for name in read if (each := self._buffers[name]).kind is BufferKind.STATE)
        self._store.fill_randomly({each.name: each.nbytes(extents) for each in states})

    def _whole(self, key: Key) -> tuple[list[Node], frozenset[str]]:
        section, early = self._section, self._hoisted
        samples_few = key.shape.sampled * _TOKENS_TO_HOIST <= key.shape.tokens
        if early and samples_few and early.lost.isdisjoint(key.exported):
            section = replace(section, nodes=early.nodes)
        nodes = section.nodes_for(key.exported)
        return [node.at(key.shape.extents) for node in nodes], key.exported

    def _lower(
        self,
        shape: StepShape,
        info: DeviceInfo,
        nodes: Sequence[Node],
        exported: Collection[str],
        choose: Chooser,
    ) -> Plan:
        store, extents = self._store, shape.extents
        target = Target(
            info,
            shape,
            {name: buffer.at(extents) for name, buffer in self._buffers.items()}
            if shape.sizes
            else self._buffers,
            store.resident,
            store.feed,
            store.grids,
            choose,
            store.host,
        )
        return Plan(nodes, exported, target)


def fill_masks(plan: Plan, upload: Region, step: StageStep) -> None:
    if plan.masks:
        words = upload.view()[plan.masks].view(np.int32)
        write_masks(step.runs, words.reshape(plan.shape.sampled, -1))
