"""Runs a section on the GPU, by replaying what was recorded for the step's shape."""

import time
from collections.abc import Callable
from functools import partial

import trio

from lahar.protocol.timing import GpuRun
from lahar.worker.gpu.recorder import SLOTS, Key, Prepared, Recorder, Replay, fill_masks
from lahar.worker.steps import Finish, StageStep

# A software device shares the cores with Python, so it is polled rarely.
_WAIT_SLICE_NS, _SOFTWARE_WAIT_SLICE_NS = 200_000, 5_000_000


class GpuSegment:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.stand_in: Callable[[Key, StageStep], Key] | None = None
        """Names the shape on which to run a step whose own is not prepared. See `WarmUp`."""
        self._gpu = recorder.gpu
        is_software = self._gpu.device.info.kind == "software"
        self._wait_slice_ns = _SOFTWARE_WAIT_SLICE_NS if is_software else _WAIT_SLICE_NS
        # The last one out goes first, so that steps which never overlap record only once.
        self._idle = [*range(SLOTS)]
        self._has_idle = trio.Semaphore(SLOTS)

    @property
    def is_idle(self) -> bool:
        return len(self._idle) == SLOTS

    async def launch(self, step: StageStep) -> Finish:
        try:
            self._has_idle.acquire_nowait()
        except trio.WouldBlock:
            await self._has_idle.acquire()
        recorder, slot = self.recorder, self._idle.pop()
        self._gpu.last_step_s = time.monotonic()
        key = own = recorder.key_of(step.runs, step.wanted)
        if self.stand_in and key not in recorder.prepared:
            key = self.stand_in(own, step)
            step.timed &= key == own  # The padding would make every kernel look slow.
        prepared = recorder.prepared.get(key)
        if not (prepared and (replay := recorder.replay(prepared, slot, step.timed))):
            started_ns = time.perf_counter_ns()
            prepared, replay = await trio.to_thread.run_sync(self._record, key, slot, step)
            step.setup_ns += time.perf_counter_ns() - started_ns
        recorder.keep(key, prepared)
        recorder.fill(plan := prepared.plan, replay.upload, step)
        submitted_ns = time.perf_counter_ns()
        try:
            if step.masks and plan.first_masked:
                # The layers run while the masks are made. Only the draw needs them.
                replay.recording.begin(plan.first_masked)
                await step.receive_masks()
                fill_masks(plan, replay.upload, step)
        finally:
            replay.recording.submit()
        return partial(self._finish, step, own.exported, slot, prepared, replay, submitted_ns)

    def _record(self, key: Key, slot: int, step: StageStep) -> tuple[Prepared, Replay]:
        recorder = self.recorder
        prepared = recorder.prepared.get(key) or (
            recorder.untuned(key) if self.stand_in else recorder.tuned(key, step)
        )
        return prepared, recorder.record(prepared, slot, step.timed)

    async def _finish(
        self,
        step: StageStep,
        exported: frozenset[str],
        slot: int,
        prepared: Prepared,
        replay: Replay,
        submitted_ns: int,
        pass_on: Callable[[], None] | None = None,
    ) -> None:
        while not replay.recording.wait(self._wait_slice_ns):
            await trio.lowlevel.checkpoint()
        signalled_ns, plan = time.perf_counter_ns(), prepared.plan
        for name in exported:
            step.values[name] = plan.result(name, replay.download, step.extents)
        if pass_on:
            pass_on()
        if plan.fetches:
            step.add_fetched(*plan.fetched(replay.download.view()))
        if intervals_ns := replay.recording.intervals_ns():
            began_ns, gpu_ns = replay.recording.began_ns(), sum(intervals_ns)
            step.gpu_ns = (step.gpu_ns or 0) + gpu_ns
            step.gpu_runs.append(GpuRun(submitted_ns, began_ns, began_ns + gpu_ns, signalled_ns))
            if step.timed:
                step.dispatch_ns += intervals_ns[1:-1]
                step.dispatches += plan.infos
                step.shapes.append(prepared.number)
        self._gpu.last_step_s = time.monotonic()
        self._idle.append(slot)
        self._has_idle.release()
