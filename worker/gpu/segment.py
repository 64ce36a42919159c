"""Runs a section on the GPU: records it once for each shape of step, then replays it."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self, TypeAlias

import numpy as np
import trio

from lahar.protocol.graph import Buffer, Node
from lahar.protocol.graph.general_signatures import GENERAL_SIGNATURES
from lahar.protocol.steps import Limits
from lahar.protocol.timing import GpuRun
from lahar.worker.gpu.store import GpuStore
from lahar.worker.gpu.trials import StepTrials
from lahar.worker.kernels.attention import can_tile
from lahar.worker.kernels.dispatch import Chooser, Target
from lahar.worker.kernels.plan import Plan
from lahar.worker.kernels.steering import write_masks
from lahar.worker.kernels.tables import StepShape, exact_shape_of, fill_tables, shape_of
from lahar.worker.kernels.tuning import Tuner
from lahar.worker.steps import Finish, Section, StageStep
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.memory import Home, Pool, Region
from lahar.worker.vulkan.recording import Recording

_SLOTS = 3
_MAX_PLANS = 128
_MAX_REPLAYS_PER_SLOT = 128
# A software device shares the cores with Python, so it is polled rarely.
_WAIT_SLICE_NS, _SOFTWARE_WAIT_SLICE_NS = 200_000, 5_000_000

_Key: TypeAlias = tuple[StepShape, frozenset[str]]


class Tuned(Protocol):
    """A device, and what has been measured of it."""

    device: Device
    tuner: Tuner
    bandwidth_gbps: float


@dataclass(frozen=True)
class _Replay:
    plan: Plan
    recording: Recording
    arena: Region
    upload: Region
    download: Region


@dataclass
class _Slot:
    """What one step in flight owns. The arena is shared, since steps run in order."""

    uploads: Pool
    downloads: Pool
    replays: dict[tuple[_Key, bool], _Replay] = field(default_factory=dict)

    def forget(self, keep: int = 0) -> None:
        while len(self.replays) > keep:
            self.replays.pop(next(iter(self.replays))).recording.close()


def _fill_masks(plan: Plan, upload: Region, step: StageStep) -> None:
    if plan.masks:
        words = upload.view()[plan.masks].view(np.int32)
        write_masks(step.runs, words.reshape(plan.shape.sampled, -1))


class GpuSegment:
    def __init__(
        self,
        gpu: Tuned,
        section: Section,
        buffers: Mapping[str, Buffer],
        store: GpuStore,
        limits: Limits,
    ) -> None:
        self._gpu = gpu
        self._section = section
        self._buffers = buffers
        self._store = store
        self._limits = limits
        self._made = frozenset(node.outputs[0] for node in section.nodes)
        self._has_general_ops = any(node.op in GENERAL_SIGNATURES for node in section.nodes)
        self._plans: dict[_Key, Plan] = {}
        device = gpu.device
        self._wait_slice_ns = (
            _SOFTWARE_WAIT_SLICE_NS if device.info.kind == "software" else _WAIT_SLICE_NS
        )
        self._can_tile = can_tile(device.info, section.nodes, buffers)
        self._stack = ExitStack()
        self._arena_pool = self._stack.enter_context(Pool(device.memory, Home.DEVICE))
        self._arena: Region | None = None
        # The last one out goes first, so that steps which never overlap record only once.
        self._idle: list[_Slot] = []
        self._has_idle = trio.Semaphore(_SLOTS)
        for _ in range(_SLOTS):
            up, down = (self._stack.enter_context(Pool(device.memory, Home.HOST)) for _ in range(2))
            slot = _Slot(up, down)
            self._stack.callback(slot.forget)
            self._idle.append(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def launch(self, step: StageStep) -> Finish:
        try:
            self._has_idle.acquire_nowait()
        except trio.WouldBlock:
            await self._has_idle.acquire()
        slot = self._idle.pop()
        is_exact = self._has_general_ops or step.runs[0].sizes
        shape = (exact_shape_of if is_exact else shape_of)(step.runs, self._limits, self._can_tile)
        key = shape, self._made & (step.wanted | self._section.passes_on)
        replay = slot.replays.get((key, step.timed))
        if replay is None or replay.arena is not self._arena:
            started_ns = time.perf_counter_ns()
            replay = await trio.to_thread.run_sync(self._record, key, slot, step)
            step.setup_ns += time.perf_counter_ns() - started_ns
        self.fill(replay.plan, replay.upload, step)
        submitted_ns = time.perf_counter_ns()
        try:
            if step.masks and replay.plan.first_masked:
                # The layers run while the masks are made. Only the draw needs them.
                replay.recording.begin(replay.plan.first_masked)
                await step.receive_masks()
                _fill_masks(replay.plan, replay.upload, step)
        finally:
            replay.recording.submit()
        return partial(self._finish, step, key, slot, replay, submitted_ns)

    async def _finish(
        self,
        step: StageStep,
        key: _Key,
        slot: _Slot,
        replay: _Replay,
        submitted_ns: int,
        pass_on: Callable[[], None] | None = None,
    ) -> None:
        while not replay.recording.wait(self._wait_slice_ns):
            await trio.lowlevel.checkpoint()
        signalled_ns = time.perf_counter_ns()
        for name in key[1]:
            step.values[name] = replay.plan.result(name, replay.download, step.extents)
        if pass_on:
            pass_on()
        if self._store.host.names:
            step.add_fetched(*replay.plan.fetched(replay.download.view()))
        if intervals_ns := replay.recording.intervals_ns():
            began_ns, gpu_ns = replay.recording.began_ns(), sum(intervals_ns)
            step.gpu_ns = (step.gpu_ns or 0) + gpu_ns
            step.gpu_runs.append(GpuRun(submitted_ns, began_ns, began_ns + gpu_ns, signalled_ns))
            if step.timed:
                step.dispatch_ns += intervals_ns[1:-1]
                step.dispatches += replay.plan.infos
                step.shapes.append(key)
        self._idle.append(slot)
        self._has_idle.release()

    def fill(self, plan: Plan, upload: Region, step: StageStep) -> None:
        view = upload.view().data
        if plan.tables:
            tables = fill_tables(plan.tables, step.number, step.runs, plan.shape, self._limits)
            for table, place in plan.tables.items():
                view[place] = tables[table]
        for name, place in plan.imports.items():
            data = np.ascontiguousarray(step.values[name]).reshape(-1).view(np.uint8).data
            view[place][: len(data)] = data
        _fill_masks(plan, upload, step)

    def _record(self, key: _Key, slot: _Slot, step: StageStep) -> _Replay:
        if key not in self._plans:
            if len(self._plans) >= _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            (shape, exported), device = key, self._gpu.device
            nodes = [node.at(shape.extents) for node in self._section.nodes_for(exported)]
            lower = partial(self._lower, shape)
            trials = StepTrials(device, self, lower, (nodes, exported), step)
            whole = partial(lower, device.info, nodes, exported)
            self._plans[key] = self._gpu.tuner.plan(whole, trials)
        plan = self._plans[key]
        upload = slot.uploads.at_least(plan.upload_bytes)
        download = slot.downloads.at_least(plan.download_bytes)
        arena = self.arena_of(plan.arena_bytes)
        recording = self.recording(plan, arena, upload, download, step.timed)
        if outdated := slot.replays.pop((key, step.timed), None):
            outdated.recording.close()
        slot.forget(keep=_MAX_REPLAYS_PER_SLOT - 1)
        slot.replays[key, step.timed] = replay = _Replay(plan, recording, arena, upload, download)
        return replay

    def arena_of(self, size: int) -> Region:
        """Growing frees the old arena first, which outdates every replay made so far."""
        if self._arena and self._arena.size < size:
            with Recording(self._gpu.device, []) as after_steps_in_flight:
                after_steps_in_flight.run()
            self._arena = None
            self._arena_pool.clear()
        self._arena = self._arena or self._arena_pool.at_least(size)
        return self._arena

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

    def recording(
        self, plan: Plan, arena: Region, upload: Region, download: Region, timed: bool
    ) -> Recording:
        return Recording(
            self._gpu.device,
            plan.commands(arena, upload, download, self._gpu.bandwidth_gbps),
            stamps=range(plan.dispatch_range.stop if timed else 0),
            cuts=plan.cuts(self._gpu.bandwidth_gbps),
        )
