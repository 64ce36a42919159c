"""Times and checks kernel variants, on a step that needs them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from lahar.protocol.graph import Extents, Node, TensorType
from lahar.protocol.values import Array
from lahar.worker.checks.tolerance import is_close
from lahar.worker.kernels.dispatch import Chooser
from lahar.worker.kernels.plan import Plan
from lahar.worker.kernels.tuning import Timer, Trial
from lahar.worker.steps import StageStep
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.memory import Home, Pool, Region
from lahar.worker.vulkan.recording import Recording

# Of the random inputs. Larger queries would make attention on trained keys depend on rounding.
_SPREAD = 0.1
_IDS = 2**15

Lower = Callable[[DeviceInfo, Sequence[Node], Collection[str], Chooser], Plan]


class Recorder(Protocol):
    keeps_arenas: bool

    def arena_of(self, size: int) -> Region: ...

    def recording(
        self, plan: Plan, arena: Region, upload: Region, download: Region, timed: bool
    ) -> Recording: ...

    def fill(self, plan: Plan, upload: Region, step: StageStep) -> None: ...


def random_inputs(plan: Plan, extents: Extents) -> dict[str, Array]:
    """Kernels clamp an index that is out of range."""
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(0, _IDS, buffer.sized(extents), np.int32)
        if (buffer := plan.buffers[name]).type is TensorType.I32
        else rng.standard_normal(buffer.sized(extents), np.float32) * _SPREAD
        for name in plan.imports
    }


class StepTrials:
    """Trials write only the step's own keys and values, which the real step then writes again.

    A rehearsal writes none. Recurrent state would move on with each trial, so they never save it.
    """

    def __init__(
        self,
        device: Device,
        recorder: Recorder,
        lower: Lower,
        whole: tuple[Sequence[Node], Collection[str]],
        step: StageStep,
        submit: Callable[[Recording], None],
    ) -> None:
        self._device, self._recorder, self._lower, self._whole = device, recorder, lower, whole
        self._step, self._submit = step, submit
        self._plainest = replace(device.info, int8_dot=False, tile=0)

    @contextmanager
    def timers(self, plans: Sequence[Plan]) -> Iterator[list[Timer]]:
        step = self._without_saves()

        def run(plan: Plan, recording: Recording) -> list[int]:
            self._run(plan, recording, upload, step)
            return recording.intervals_ns()[1:-1]

        # The checks will need the reference's kernels, and compiles run in parallel.
        self._device.pipelines.compile(
            k for plan in (*plans, self.reference()) for k in plan.kernels
        )
        with self._recorded(plans) as (recordings, upload, _):
            yield [partial(run, *pair) for pair in zip(plans, recordings, strict=True)]

    def is_right(self, plan: Plan, problem: str, choose: Chooser) -> bool:
        part = plan.part(problem)
        tried = self._lower(self._device.info, *part, choose)
        reference = self._lower(self._plainest, *part, Trial({}, 0))
        inputs = random_inputs(tried, extents := self._step.extents)
        step, results = replace(self._without_saves(), values=inputs), list[list[Array]]()
        # The reference runs second, or a variant that writes nothing could pass on its results.
        with self._recorded([tried, reference]) as (recordings, upload, download):
            for each, recording in zip((tried, reference), recordings, strict=True):
                self._run(each, recording, upload, step)
                results.append([each.result(name, download, extents) for name in part[1]])
        return all(map(is_close, *results))

    def reference(self) -> Plan:
        return self._lower(self._plainest, *self._whole, Trial({}, 0))

    def _run(self, plan: Plan, recording: Recording, upload: Region, step: StageStep) -> None:
        self._recorder.fill(plan, upload, step)
        self._submit(recording)
        recording.wait()

    def _without_saves(self) -> StageStep:
        runs = [run.model_copy(update={"saves": ()}) for run in self._step.runs]
        return replace(self._step, runs=runs)

    @contextmanager
    def _recorded(self, plans: Sequence[Plan]) -> Iterator[tuple[list[Recording], Region, Region]]:
        """They share one upload and one download."""
        self._device.pipelines.compile(kernel for plan in plans for kernel in plan.kernels)
        with ExitStack() as stack:
            size = max(plan.arena_bytes for plan in plans)
            arena = self._recorder.arena_of(0 if self._recorder.keeps_arenas else size)
            if arena.size < size:
                arena = stack.enter_context(Pool(self._device.memory, Home.DEVICE)).region(size)
            sizes = zip(*((plan.upload_bytes, plan.download_bytes) for plan in plans), strict=True)
            pool = stack.enter_context(Pool(self._device.memory, Home.HOST))
            upload, download = pool.regions([max(each) + 4 for each in sizes])
            made = (self._recorder.recording(plan, arena, upload, download, True) for plan in plans)
            yield [*map(stack.enter_context, made)], upload, download
