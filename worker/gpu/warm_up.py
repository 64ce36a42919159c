"""Keeps a server's steps from waiting for a compile, a tuning or a recording.

A few *covering* shapes, which can run nearly any step, are prepared first. A step of a new shape
runs on the smallest prepared one that covers it, while a thread prepares its own. Tuning waits
until the device is idle.
"""

import gc
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import product

import trio

from lahar.protocol.errors import LaharError
from lahar.protocol.logs import stderr_logger
from lahar.protocol.steps import Run, lone_run
from lahar.worker.gpu.recorder import SLOTS, Key, Prepared
from lahar.worker.gpu.segment import GpuSegment
from lahar.worker.gpu.trials import random_inputs
from lahar.worker.kernels.attention_lone import DEEPEST_TUNED
from lahar.worker.kernels.tables import widest
from lahar.worker.steps import StageStep
from lahar.worker.vulkan.recording import Recording

IDLE_SECONDS = 0.5
_FEW_TOKENS = 8
_DECODES_BESIDE_A_PROMPT = 4


class _BusyError(Exception):
    """A step has come, and the tuner gives way."""


class WarmUp:
    """Call `prepare`, and then `run` beside the steps."""

    def __init__(self, segment: GpuSegment, wanted: Collection[str]) -> None:
        """`wanted` is all that a step might ask for."""
        self._segment, self._recorder = segment, segment.recorder
        limits = self._recorder.limits
        self._depth = min(limits.context, DEEPEST_TUNED)
        self._covers: dict[Key, Sequence[Run]] = {}
        for runs in self._typical_steps():
            shape, exported = self._recorder.key_of(runs, wanted)
            self._covers[Key(widest(shape, limits), exported)] = runs
        self._examples = dict(self._covers)
        """For each shape that is yet to be prepared or tuned, the runs of one of its steps."""
        self._misses = Counter[Key]()
        self._failed: set[Key] = set()
        self._news = trio.lowlevel.ParkingLot()

    def prepare(self) -> None:
        """The two largest covers, which is enough. `run` begins with the others.

        It overwrites state, so no sequence may have any.
        """
        recorder = self._recorder
        recorder.pinned = self._covers.keys()
        largest = sorted(self._covers, key=lambda key: key.shape)[-2:]
        self._misses.update(key for key in self._covers if key not in largest)
        made = {key: recorder.untuned(key) for key in largest}
        recorder.gpu.device.pipelines.compile(
            kernel for each in made.values() for kernel in each.plan.kernels
        )
        with suppress(LaharError):  # Or a winner that needs more would take a second arena.
            recorder.arena_of(max(map(recorder.arena_bytes_once_tuned, made.values())))
        recorder.arena_of(max(each.plan.arena_bytes for each in made.values()))
        for key, prepared in made.items():
            recorder.keep(key, prepared)
            for slot in range(SLOTS):
                recorder.record(prepared, slot, timed=False)
        recorder.fill_state(self._depth)
        recorder.keeps_arenas, self._segment.stand_in = True, self._stand_in

    async def run(self) -> None:
        while True:
            prepared = self._recorder.prepared
            self._examples = {
                key: runs
                for key, runs in self._examples.items()
                if key in self._misses or (key in prepared and not prepared[key].is_tuned)
            }
            untuned = next((key for key in self._examples if key not in self._failed), None)
            if self._misses:
                ((key, _),) = self._misses.most_common(1)
                await self._install(key, self._recorder.untuned)
                del self._misses[key]
            elif untuned and self._is_idle():
                await self._install(untuned, self._tuned)
            else:
                with trio.move_on_after(IDLE_SECONDS):
                    await self._news.park()

    def _typical_steps(self) -> list[list[Run]]:
        """In the order in which they are tuned."""
        limits, depth = self._recorder.limits, self._depth

        def decodes(count: int) -> list[Run]:
            return [lone_run(depth - 1, 1, limits, sampled=1)] * min(count, limits.step_rows)

        beside = decodes(min(_DECODES_BESIDE_A_PROMPT, limits.step_rows - 1))
        length = min(limits.most_tokens - len(beside), depth)
        prompt = [*beside, lone_run(depth - length, length, limits, sampled=1)]
        return [decodes(1), prompt, decodes(_FEW_TOKENS), decodes(limits.step_rows)]

    def _rehearsal(self, key: Key) -> StageStep:
        step = StageStep(0, self._examples[key], {}, key.exported, is_rehearsal=True)
        step.values = random_inputs(self._recorder.prepared[key].plan, step.extents)
        return step

    def _stand_in(self, key: Key, step: StageStep) -> Key:
        """The key itself if nothing covers it, and then the step has to wait."""
        self._examples[key] = step.runs
        covering = [each for each in self._recorder.prepared if each.covers(key)]
        if covering and key not in self._failed:
            self._misses[key] += 1
            self._news.unpark_all()
        return min(covering, key=lambda each: each.shape, default=key)

    async def _install(self, key: Key, make: Callable[[Key], Prepared]) -> None:
        def recorded() -> Prepared:
            prepared = make(key)
            try:
                for slot, timed in product(range(SLOTS), (False, True)):
                    self._recorder.record(prepared, slot, timed)
            except BaseException:
                prepared.close()
                raise
            return prepared

        try:
            with suppress(_BusyError):
                prepared = await trio.to_thread.run_sync(recorded)
                if key in self._recorder.prepared and not self._segment.is_idle:
                    prepared.close()
                else:
                    self._recorder.keep(key, prepared)
        except LaharError as error:
            self._failed.add(key)
            stderr_logger().warning("some steps will run more slowly", reason=str(error))
        # Plans are many small objects, and a collection that walked them all would pause streams.
        gc.freeze()

    def _tuned(self, key: Key) -> Prepared:
        def submit(recording: Recording) -> None:
            if not self._is_idle():
                raise _BusyError
            recording.submit()

        def between_steps(recording: Recording) -> None:
            """On the thread that launches steps, since they use the same arena."""
            trio.from_thread.check_cancelled()
            trio.from_thread.run_sync(submit, recording)

        return self._recorder.tuned(key, self._rehearsal(key), between_steps)

    def _is_idle(self) -> bool:
        since_s = time.monotonic() - self._recorder.gpu.last_step_s
        return self._segment.is_idle and since_s >= IDLE_SECONDS
