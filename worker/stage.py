"""One stage of one epoch: pulls its nodes and weights, then runs its steps in order."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import trio

from lahar.protocol import messages as m
from lahar.protocol.graph import ExecDomain, OpType
from lahar.protocol.narrowing import narrowed, widened
from lahar.protocol.steps import MAX_STEPS_IN_FLIGHT, feed_source
from lahar.protocol.system import usable_cores
from lahar.protocol.timing import DispatchInfo, Recorded, StageSpan
from lahar.protocol.values import Array
from lahar.protocol.wakefulness import stay_awake
from lahar.worker.download import Download
from lahar.worker.executor import Executor
from lahar.worker.host.ceiling import host_gflops
from lahar.worker.host.machine import cluster_uuid
from lahar.worker.steps import Finish, StageStep

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu
    from lahar.worker.gpu.warm_up import WarmUp

_FIRST_STEPS_TIMED = 3
_POLLING_NS, _POLLING_SLICE_NS = 10_000_000, 300_000
# Two workers, a scheduler and a front end.
_FEWEST_CORES_TO_POLL = 4


class StageLinks(Protocol):
    name: str
    sample_every: int

    def download(self, spec: m.BeginStage) -> Download: ...

    def to_scheduler(self, message: m.Message) -> None: ...

    def to_worker(self, address: str, message: m.StageMessage) -> None: ...

    def poll_workers(self) -> None: ...


@dataclass
class _Arrivals:
    """What has come for one step, in any order."""

    step: m.Step | None = None
    received_ns: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)
    sources: set[int] = field(default_factory=set)
    arrived_ns: int | None = None
    source: int | None = None
    fed_by: int | None = None


@dataclass
class _LaunchedStep:
    step: StageStep
    finish: Finish
    outputs: tuple[str, ...]
    arrivals: _Arrivals
    started_ns: int
    finished_ns: int = 0
    sent_bytes: int = 0
    sent_tokens: int = 0


def _size_of(step: m.Step) -> Hashable:
    tokens = sum(run.count for run in step.runs) * math.prod((step.runs[0].sizes or {}).values())
    return (tokens - 1).bit_length(), step.runs[-1].sampled > 0


class Stage:
    def __init__(self, spec: m.BeginStage, gpu: "Gpu | None", links: StageLinks) -> None:
        self.steps_done = 0
        self.addresses = {route.address for route in (*spec.routes, spec.feed) if route}
        """Of the workers that it sends to."""
        self._spec = spec
        self._gpu = gpu
        self._links = links
        self._is_real_gpu = gpu is not None and gpu.device.info.kind != "software"
        # The host and a software device need the cores themselves.
        may_poll = self._is_real_gpu and usable_cores() >= _FEWEST_CORES_TO_POLL
        self._polling_ns = _POLLING_NS if may_poll else 0
        self._was_quick = True
        self._ids: dict[str, Any] = {"epoch": spec.epoch, "stage": spec.stage}
        self._routed = frozenset(name for route in spec.routes for name in route.buffers)
        self._sample_result: str | None = None
        self._download = links.download(spec)
        self._arrivals: dict[int, _Arrivals] = defaultdict(_Arrivals)
        self._sampled: dict[int, tuple[tuple[int, ...], int]] = {}
        """Each recent step's tokens, and when they arrived."""
        self._masks: dict[int, dict[int, Array]] = {}
        self._next_step = 0
        self._news = trio.lowlevel.ParkingLot()
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, int] = {}

    def deliver(self, message: m.StageMessage) -> None:
        match message:
            case m.NodeBatch() | m.WeightData() | m.WeightInFile():
                self._download.deliver(message)
            case m.Step() if self._is_due(message.step):
                arrivals = self._arrivals[message.step]
                arrivals.step, arrivals.received_ns = message, time.perf_counter_ns()
            case m.Activations() if self._is_due(message.step):
                arrivals = self._arrivals[message.step]
                arrivals.source, arrivals.arrived_ns = message.source, time.perf_counter_ns()
                arrivals.arrays |= message.arrays
                for name, scales in message.scales.items():
                    arrivals.arrays[name] = widened(message.arrays[name], scales)
                arrivals.sources.add(message.source)
            case m.Masks() if self._is_due(message.step) or self._is_due(message.step + 1):
                self._masks[message.step] = message.allowed
            case m.Sampled() if message.step < self._next_step:
                self._sampled[message.step] = message.tokens, time.perf_counter_ns()
                for old in [n for n in self._sampled if n < self._next_step - MAX_STEPS_IN_FLIGHT]:
                    del self._sampled[old]
        self._news.unpark_all()

    async def run(self) -> None:
        nodes, buffers = await self._download.batches()
        self._sample_result = next((n.outputs[0] for n in nodes if n.op is OpType.SAMPLE), None)
        limits = self._spec.limits
        if not self._gpu or any(node.domain is ExecDomain.CPU_HOST for node in nodes):
            await trio.to_thread.run_sync(host_gflops)
        executor = await trio.to_thread.run_sync(
            Executor, self._gpu, nodes, buffers, limits, self._spec.offload
        )
        try:
            warm_ups = await self._load(executor)
            self._links.to_scheduler(m.StageReady(**self._ids))
            launched, to_retire = trio.open_memory_channel[_LaunchedStep](MAX_STEPS_IN_FLIGHT)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._retire_steps, to_retire)
                for warm_up in warm_ups:
                    nursery.start_soon(warm_up.run)
                while True:
                    await launched.send(await self._launch_next(executor))
        finally:
            # Closing waits for the steps in flight, and heartbeats must go on meanwhile.
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(executor.__exit__)

    async def _load(self, executor: Executor) -> list["WarmUp"]:
        await self._download.weights(executor)
        # A software device compiles on the cores that its steps need.
        if not (self._spec.warm_outputs and self._is_real_gpu and self._spec.limits.kv_pages):
            return []
        # Beside the download, both would take longer than in turn: they contend for the GIL.
        warm_ups = executor.warm_ups(self._routed.union(self._spec.warm_outputs))
        for warm_up in warm_ups:
            await trio.to_thread.run_sync(warm_up.prepare)
        return warm_ups

    def _is_due(self, step: int) -> bool:
        return 0 <= step - self._next_step <= MAX_STEPS_IN_FLIGHT

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self._news.park()

    async def _until_passed_on(self, ready: Callable[[], object]) -> None:
        """Waits for another stage. Waking is slow, so at first it polls while the GPU idles.

        After a wait that was too long for that, it leaves the core to others.
        """
        await self._until(lambda: ready() or self.steps_done == self._next_step)
        if ready():
            return
        deadline_ns = time.perf_counter_ns() + self._polling_ns
        while self._was_quick and not ready() and (now_ns := time.perf_counter_ns()) < deadline_ns:
            while time.perf_counter_ns() < now_ns + _POLLING_SLICE_NS:
                self._links.poll_workers()
                if ready():
                    return
            await trio.lowlevel.checkpoint()
        await self._until(ready)
        self._was_quick = time.perf_counter_ns() < deadline_ns

    async def _launch_next(self, executor: Executor) -> _LaunchedStep:
        arrivals = self._arrivals[self._next_step]
        await self._until(lambda: arrivals.step)
        await self._until_passed_on(lambda: arrivals.sources.issuperset(self._spec.sources))
        order = arrivals.step
        assert order is not None
        values, fed = order.inputs | arrivals.arrays, order.fed_input
        if fed in values and not executor.feeds_itself:
            values[fed] = await self._with_fed_tokens(values[fed], arrivals)
        await executor.ready()
        started_ns = time.perf_counter_ns()
        del self._arrivals[self._next_step]
        self._next_step += 1
        wanted = self._routed.union(order.outputs)
        size = _size_of(order)
        step = StageStep(order.step, order.runs, values, wanted, due := self._is_timing_due(size))
        if any(run.steering and run.steering.awaits_mask for run in order.runs):
            step.masks = partial(self._masks_of, order.step)
        if executor.feeds_guesses:
            step.on_drawn = partial(self._report_drawn, step, order.outputs)
        finish = await executor.launch(step)
        self._seen[size] += step.timed == due  # A GPU may pass a step's turn on.
        step.submitted_ns = time.perf_counter_ns()
        return _LaunchedStep(step, finish, order.outputs, arrivals, started_ns)

    async def _masks_of(self, step: int) -> dict[int, Array]:
        stay_awake()
        await self._until(lambda: step in self._masks)
        return self._masks.pop(step)

    async def _with_fed_tokens(self, ids: Array, arrivals: _Arrivals) -> Array:
        """Replaces each name of a token by the token, once its step has sampled it."""
        sources = {
            at: feed_source(~name, self._next_step, self._spec.limits)
            for at, name in enumerate(ids.tolist())
            if name < 0
        }
        await self._until_passed_on(
            lambda: all(step in self._sampled for step, _ in sources.values())
        )
        resolved = ids.copy()
        for at, (step, row) in sources.items():
            tokens, arrived_ns = self._sampled[step]
            resolved[at] = max(tokens[row], 0)  # A step that follows NO_TOKEN is thrown away.
            if arrived_ns > (arrivals.arrived_ns or 0):
                arrivals.arrived_ns, arrivals.source, arrivals.fed_by = arrived_ns, None, step
        return resolved

    def _is_timing_due(self, size: Hashable) -> bool:
        """For the first few steps of each size, and then one in `sample_every`."""
        every, number = self._links.sample_every, self._seen[size] + 1
        return every > 0 and (number <= _FIRST_STEPS_TIMED or number % every == 0)

    async def _retire_steps(self, steps: trio.MemoryReceiveChannel[_LaunchedStep]) -> None:
        async for launched in steps:
            await launched.finish(partial(self._pass_on, launched))
            self._report(launched)
            self.steps_done += 1
            self._news.unpark_all()

    def _pass_on(self, launched: _LaunchedStep) -> None:
        launched.finished_ns = time.perf_counter_ns()
        launched.sent_bytes, launched.sent_tokens = (
            self._route(launched.step),
            self._feed(launched.step),
        )

    def _route(self, step: StageStep) -> int:
        ids: dict[str, Any] = {"epoch": self._spec.epoch, "step": step.number}
        sent_bytes = 0
        for route in self._spec.routes:
            arrays, scales = {name: step.values[name] for name in route.buffers}, {}
            for name, array in arrays.items() if route.narrow_from_bytes else ():
                if array.dtype == "<f4" and array.nbytes >= (route.narrow_from_bytes or 0):
                    arrays[name], scales[name] = narrowed(array)
            activations = m.Activations(
                **ids, stage=route.stage, source=self._spec.stage, arrays=arrays, scales=scales
            )
            self._links.to_worker(route.address, activations)
            sent_bytes += sum(array.nbytes for array in arrays.values())
        return sent_bytes

    def _feed(self, step: StageStep) -> int:
        if not ((feed := self._spec.feed) and self._sample_result in step.values):
            return 0
        tokens = step.values[self._sample_result].tolist()
        sampled = m.Sampled(
            epoch=self._spec.epoch, stage=feed.stage, step=step.number, tokens=tokens
        )
        self._links.to_worker(feed.address, sampled)
        return len(tokens)

    def _with_ceiling(self, dispatch: DispatchInfo) -> DispatchInfo:
        gpu = None if dispatch.domain is ExecDomain.CPU_HOST else self._gpu
        gflops = gpu.ceilings.gflops_for(dispatch.kernel) if gpu else host_gflops()
        return dispatch.model_copy(update={"peak_gflops": gflops})

    def _report_drawn(self, step: StageStep, outputs: tuple[str, ...]) -> None:
        step.drawn_ns = time.perf_counter_ns()
        ready = {name: step.values[name] for name in outputs if name in step.values}
        self._links.to_scheduler(m.Drawn(**self._ids, step=step.number, outputs=ready))

    def _report(self, launched: _LaunchedStep) -> None:
        step, recording, recorded = launched.step, None, None
        if step.timed:
            key = tuple(step.shapes)
            recording = self._recordings.get(key)
            if recording is None:
                recording = self._recordings[key] = len(self._recordings)
                recorded = Recorded(
                    program=self._spec.epoch,
                    stage=self._spec.stage,
                    recording=recording,
                    dispatches=tuple(map(self._with_ceiling, step.dispatches)),
                    launch_ns=self._gpu.ceilings.launch_ns if self._gpu else 0,
                    device_uuid=cluster_uuid(self._gpu.device.info.uuid) if self._gpu else None,
                )
        span = StageSpan(
            stage=self._spec.stage,
            worker=self._links.name,
            received_ns=launched.arrivals.received_ns,
            started_ns=launched.started_ns,
            submitted_ns=step.submitted_ns,
            finished_ns=launched.finished_ns,
            gpu_ns=step.gpu_ns,
            host_ns=step.host_ns,
            setup_ns=step.setup_ns,
            draft_ns=step.draft_ns,
            mask_ns=step.mask_ns,
            fetched_bytes=step.fetched_bytes,
            expert_hits=step.expert_hits,
            expert_misses=step.expert_misses,
            sent_bytes=launched.sent_bytes,
            recording=recording,
            dispatch_ns=tuple(step.dispatch_ns) if step.timed else (),
            gpu_runs=tuple(step.gpu_runs),
            arrived_ns=launched.arrivals.arrived_ns,
            source=launched.arrivals.source,
            fed_by=launched.arrivals.fed_by,
            sent_tokens=launched.sent_tokens,
            drawn_ns=step.drawn_ns,
            reported_ns=time.perf_counter_ns(),
        )
        outputs = {name: step.values[name] for name in launched.outputs}
        done = m.StageDone(
            **self._ids, step=step.number, outputs=outputs, span=span, recorded=recorded
        )
        self._links.to_scheduler(done)
