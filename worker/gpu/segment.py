"""Runs a section on the GPU, by replaying what was recorded for the step's shape."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import trio

from lahar.protocol.graph import Extents
from lahar.protocol.timing import GpuRun
from lahar.protocol.values import Array
from lahar.worker.gpu.recorder import SLOTS, Key, Prepared, Recorder, Replay, fill_masks
from lahar.worker.kernels.plan import Plan
from lahar.worker.steps import Finish, StageStep
from lahar.worker.vulkan.commands import Copy
from lahar.worker.vulkan.memory import Region

# A software device shares the cores with Python, so it is polled rarely.
_WAIT_SLICE_NS, _SOFTWARE_WAIT_SLICE_NS = 200_000, 5_000_000
# The next step arrives while a drafter runs, and takes several turns of the loop to launch.
_DRAFT_SLICES = 8
_MOST_TURNS_PASSED = 8


class _Launched(NamedTuple):
    """The step itself may have moved on by the time that this finishes."""

    slot: int
    prepared: Prepared
    replay: Replay
    exported: frozenset[str]
    values: dict[str, Array]
    extents: Extents
    submitted_ns: int
    has_paused: bool


class GpuSegment:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.stand_in: Callable[[Key, StageStep], Key] | None = None
        """Names the shape on which to run a step whose own is not prepared. See `WarmUp`."""
        self._gpu = recorder.gpu
        is_software = self._gpu.device.info.kind == "software"
        self._wait_slice_ns = _SOFTWARE_WAIT_SLICE_NS if is_software else _WAIT_SLICE_NS
        # The last one out goes first, so that steps which never overlap record only once.
        self._idle = list(range(SLOTS))
        self._has_idle = trio.Semaphore(SLOTS)
        self._last: _Launched | None = None

    @property
    def is_idle(self) -> bool:
        return len(self._idle) == SLOTS

    async def launch(self, step: StageStep) -> Finish:
        try:
            self._has_idle.acquire_nowait()
        except trio.WouldBlock:
            await self._has_idle.acquire()
        recorder = self.recorder
        self._gpu.last_step_s = time.monotonic()
        key = own = recorder.key_of(step.runs, step.wanted)
        if self.stand_in and key not in recorder.prepared:
            key = self.stand_in(own, step)
            step.timed &= key == own  # The padding would make every kernel look slow.
        prepared = recorder.prepared.get(key)
        self._idle.remove(slot := self._slot_for(prepared, step) if prepared else self._idle[-1])
        if not (prepared and (replay := recorder.replay(prepared, slot, step.timed))):
            started_ns = time.perf_counter_ns()
            prepared, replay = await trio.to_thread.run_sync(self._record, key, slot, step)
            step.setup_ns += time.perf_counter_ns() - started_ns
        recorder.keep(key, prepared)
        recorder.fill(plan := prepared.plan, replay.upload, step)
        submitted_ns = time.perf_counter_ns()
        if step.carried:
            recorder.copy([*self._copies(step, plan, replay.upload)], slot)
        pauses = bool(step.masks and plan.first_masked)
        try:
            if pauses:
                # The layers run while the masks are made. Only the draw needs them.
                replay.recording.begin()
                await step.receive_masks()
                fill_masks(plan, replay.upload, step)
        finally:
            replay.recording.submit()
        self._last = _Launched(
            slot, prepared, replay, own.exported, step.values, step.extents, submitted_ns, pauses
        )
        return partial(self._finish, step, self._last)

    def _slot_for(self, prepared: Prepared, step: StageStep) -> int:
        """An idle one, with a recording if any has. Making one costs as much as many steps."""

        def recorded(timed: bool) -> list[int]:
            return [slot for slot in range(SLOTS) if self.recorder.replay(prepared, slot, timed)]

        # One timed recording is enough, unless earlier steps keep on holding its slot.
        if not step.timed:
            prepared.turns_passed = 0
        elif not step.runs[0].is_draft and prepared.turns_passed < _MOST_TURNS_PASSED:
            slots = recorded(timed=True)
            step.timed = not slots or any(slot in self._idle for slot in slots)
            prepared.turns_passed += not step.timed
        slots = recorded(step.timed)
        return next((slot for slot in reversed(self._idle) if slot in slots), self._idle[-1])

    def _copies(self, step: StageStep, plan: Plan, upload: Region) -> Iterator[Copy]:
        assert self._last
        exports, download = self._last.prepared.plan.exports, self._last.replay.download
        for name, (source, rows) in step.carried.items():
            size = step.values[name][:1].nbytes
            for place, row in enumerate(rows):
                yield Copy(
                    download.part(exports[source].start + row * size, size),
                    upload.part(plan.imports[name].start + place * size, size),
                )

    def _record(self, key: Key, slot: int, step: StageStep) -> tuple[Prepared, Replay]:
        recorder = self.recorder
        prepared = recorder.prepared.get(key) or (
            recorder.untuned(key) if self.stand_in else recorder.tuned(key, step)
        )
        return prepared, recorder.record(prepared, slot, step.timed)

    async def _finish(
        self, step: StageStep, launched: _Launched, pass_on: Callable[[], None] | None = None
    ) -> None:
        slot, prepared, replay, exported, values, extents, submitted_ns, has_paused = launched
        slice_ns = self._wait_slice_ns // (_DRAFT_SLICES if step.runs[0].is_draft else 1)
        while not replay.recording.wait(slice_ns):
            await trio.lowlevel.checkpoint()
        signalled_ns, plan = time.perf_counter_ns(), prepared.plan
        for name in exported:
            values[name] = plan.result(name, replay.download, extents)
        if pass_on:
            pass_on()
        if plan.fetches:
            step.add_fetched(*plan.fetched(replay.download.view()))
        if intervals_ns := replay.recording.intervals_ns():
            began_ns, gpu_ns = replay.recording.began_ns(), sum(intervals_ns)
            step.gpu_ns = (step.gpu_ns or 0) + gpu_ns
            paused_ns = replay.recording.paused_ns() if has_paused else 0
            step.mask_ns += paused_ns
            ended_ns = began_ns + gpu_ns + paused_ns
            step.gpu_runs.append(GpuRun(submitted_ns, began_ns, ended_ns, signalled_ns))
            if step.timed:
                step.dispatch_ns += intervals_ns[1:-1]
                step.dispatches += plan.infos
                step.shapes.append(prepared.number)
        self._gpu.last_step_s = time.monotonic()
        self._idle.append(slot)
        self._has_idle.release()
