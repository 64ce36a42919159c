"""One stage of one epoch: pulls its nodes and weights, then runs its steps in order."""

import hashlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import trio

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.steps import MAX_STEPS_IN_FLIGHT, feed_source
from lahar.protocol.timing import Recorded, StageSpan
from lahar.protocol.values import Array
from lahar.worker.executor import Executor
from lahar.worker.jobs import Finish, Job

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

_BATCHES_AT_ONCE = 64
_PIECES_IN_FLIGHT = 8
_FIRST_STEPS_TIMED = 3

_Download = TypeVar("_Download", m.Batch, m.WeightData)


class Links(Protocol):
    name: str
    sample_every: int

    def to_scheduler(self, message: m.Message) -> None: ...

    def to_worker(self, address: str, message: m.StageMessage) -> None: ...


@dataclass
class _Arrivals:
    """What has come for one step, in any order."""

    step: m.Step | None = None
    received_ns: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)
    sources: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class _Launched:
    job: Job
    finish: Finish
    outputs: tuple[str, ...]
    instants: dict[str, int]


class Stage:
    def __init__(self, spec: m.BeginStage, gpu: "Gpu | None", links: Links) -> None:
        self.steps_done = 0
        self.addresses = {route.address for route in (*spec.routes, spec.feed) if route}
        """Of the workers that it sends to."""
        self._spec = spec
        self._gpu = gpu
        self._links = links
        self._ids: dict[str, Any] = {"epoch": spec.epoch, "stage": spec.stage}
        self._routed = frozenset(name for route in spec.routes for name in route.buffers)
        self._sample_result: str | None = None
        self._downloads: deque[m.Batch | m.WeightData] = deque()
        self._arrivals: dict[int, _Arrivals] = defaultdict(_Arrivals)
        self._sampled: dict[int, tuple[int, ...]] = {}
        self._next_step = 0
        self._news = trio.lowlevel.ParkingLot()
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, int] = {}

    def deliver(self, message: m.StageMessage) -> None:
        match message:
            case m.Batch() | m.WeightData() if len(self._downloads) < _BATCHES_AT_ONCE:
                self._downloads.append(message)
            case m.Step() if self._is_due(message.step):
                arrivals = self._arrivals[message.step]
                arrivals.step, arrivals.received_ns = message, time.monotonic_ns()
            case m.Activations() if self._is_due(message.step):
                self._arrivals[message.step].arrays |= message.arrays
                self._arrivals[message.step].sources.add(message.source)
            case m.Sampled() if message.step < self._next_step:
                self._sampled[message.step] = message.tokens
                for old in [n for n in self._sampled if n < self._next_step - MAX_STEPS_IN_FLIGHT]:
                    del self._sampled[old]
        self._news.unpark_all()

    async def run(self) -> None:
        nodes, buffers = await self._pull_batches()
        self._sample_result = next((n.outputs[0] for n in nodes if n.op is OpType.SAMPLE), None)
        limits = self._spec.limits
        executor = await trio.to_thread.run_sync(Executor, self._gpu, nodes, buffers, limits)
        try:
            await self._pull_weights(executor)
            self._links.to_scheduler(m.StageReady(**self._ids))
            launched, to_retire = trio.open_memory_channel[_Launched](MAX_STEPS_IN_FLIGHT)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._retire_steps, to_retire)
                while True:
                    await launched.send(await self._launch_next(executor))
        finally:
            # Closing waits for the steps in flight, and heartbeats must go on meanwhile.
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(executor.__exit__)

    def _is_due(self, step: int) -> bool:
        return 0 <= step - self._next_step <= MAX_STEPS_IN_FLIGHT

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self._news.park()

    async def _download(self, kind: type[_Download]) -> _Download:
        await self._until(lambda: self._downloads)
        message = self._downloads.popleft()
        if not isinstance(message, kind):
            raise LaharError(f"expected {kind.__name__}, but {type(message).__name__} came")
        return message

    async def _pull_batches(self) -> tuple[list[Node], dict[str, Buffer]]:
        nodes: list[Node] = []
        buffers: dict[str, Buffer] = {}
        for index in range(self._spec.batch_count):
            if index % _BATCHES_AT_ONCE == 0:
                self._links.to_scheduler(
                    m.WantBatches(**self._ids, first=index, count=_BATCHES_AT_ONCE)
                )
            batch = await self._download(m.Batch)
            nodes += batch.nodes
            buffers |= {buffer.name: buffer for buffer in batch.buffers}
        return nodes, buffers

    async def _pull_weights(self, executor: Executor) -> None:
        pieces = list(executor.pieces())
        unverified = set(self._spec.unverified)
        digests = {w.name: hashlib.sha256() for w in executor.weights if w.sha256 in unverified}

        def ask(some: list[tuple[Buffer, int, int]]) -> None:
            for weight, offset, size in some:
                want = m.WantWeight(
                    **self._ids, sha256=str(weight.sha256), offset=offset, size=size
                )
                self._links.to_scheduler(want)

        def store(weight: Buffer, offset: int, data: Array) -> None:
            if weight.name in digests:
                digests[weight.name].update(data.data)
            executor.write(weight, offset, data)

        ask(pieces[:_PIECES_IN_FLIGHT])
        for index, (weight, offset, size) in enumerate(pieces):
            data = (await self._download(m.WeightData)).data
            if data.shape != (size,) or data.itemsize != 1:
                raise LaharError(f"a piece of weight {weight.name!r} came with the wrong size")
            ask(pieces[index + _PIECES_IN_FLIGHT :][:1])
            await trio.to_thread.run_sync(store, weight, offset, data)
        await trio.to_thread.run_sync(executor.finish_loading)
        for weight in executor.weights:
            if weight.name in digests and digests[weight.name].hexdigest() != weight.sha256:
                raise LaharError(f"the bytes of weight {weight.name!r} do not match its sha256")

    async def _launch_next(self, executor: Executor) -> _Launched:
        arrivals = self._arrivals[self._next_step]
        await self._until(lambda: arrivals.step and arrivals.sources.issuperset(self._spec.sources))
        step = arrivals.step
        assert step is not None
        values = step.inputs | arrivals.arrays
        if step.fed_input in values and not executor.feeds_itself:
            values[step.fed_input] = await self._with_fed_tokens(values[step.fed_input])
        started_ns = time.monotonic_ns()
        del self._arrivals[self._next_step]
        self._next_step += 1
        wanted = self._routed.union(step.outputs)
        job = Job(step.step, step.runs, values, wanted, self._should_time(step))
        finish = await executor.launch(job)
        instants = {
            "received_ns": arrivals.received_ns,
            "started_ns": started_ns,
            "submitted_ns": time.monotonic_ns(),
        }
        return _Launched(job, finish, step.outputs, instants)

    async def _with_fed_tokens(self, ids: Array) -> Array:
        """Replaces each name of a token by the token, once its step has sampled it."""
        sources = {
            at: feed_source(~name, self._next_step, self._spec.limits)
            for at, name in enumerate(ids.tolist())
            if name < 0
        }
        await self._until(lambda: all(step in self._sampled for step, _ in sources.values()))
        resolved = ids.copy()
        for at, (step, row) in sources.items():
            resolved[at] = self._sampled[step][row]
        return resolved

    def _should_time(self, step: m.Step) -> bool:
        """The first few steps of each size, and then one in `sample_every`."""
        every = self._links.sample_every
        size = (sum(run.count for run in step.runs) - 1).bit_length(), step.runs[-1].sampled > 0
        self._seen[size] += 1
        return every > 0 and (
            self._seen[size] <= _FIRST_STEPS_TIMED or self._seen[size] % every == 0
        )

    async def _retire_steps(self, launched: trio.MemoryReceiveChannel[_Launched]) -> None:
        async for step in launched:
            await step.finish()
            finished_ns = time.monotonic_ns()
            sent_bytes = self._pass_on(step.job)
            self._report(step, finished_ns, sent_bytes)
            self.steps_done += 1

    def _pass_on(self, job: Job) -> int:
        ids: dict[str, Any] = {"epoch": self._spec.epoch, "step": job.step}
        sent_bytes = 0
        for route in self._spec.routes:
            arrays = {name: job.values[name] for name in route.buffers}
            activations = m.Activations(
                **ids, stage=route.stage, source=self._spec.stage, arrays=arrays
            )
            self._links.to_worker(route.address, activations)
            sent_bytes += sum(array.nbytes for array in arrays.values())
        if (feed := self._spec.feed) and self._sample_result in job.values:
            tokens = job.values[self._sample_result].tolist()
            self._links.to_worker(feed.address, m.Sampled(**ids, stage=feed.stage, tokens=tokens))
        return sent_bytes

    def _report(self, step: _Launched, finished_ns: int, sent_bytes: int) -> None:
        job, recording, recorded = step.job, None, None
        if job.timed:
            key = tuple(job.shapes)
            recording = self._recordings.get(key)
            if recording is None:
                recording = self._recordings[key] = len(self._recordings)
                recorded = Recorded(
                    program=self._spec.epoch,
                    stage=self._spec.stage,
                    recording=recording,
                    dispatches=tuple(job.dispatches),
                )
        span = StageSpan(
            stage=self._spec.stage,
            worker=self._links.name,
            **step.instants,
            finished_ns=finished_ns,
            gpu_ns=job.gpu_ns,
            host_ns=job.host_ns,
            setup_ns=job.setup_ns,
            sent_bytes=sent_bytes,
            recording=recording,
            dispatch_ns=tuple(job.dispatch_ns),
        )
        outputs = {name: job.values[name] for name in step.outputs}
        done = m.StageDone(
            **self._ids, step=job.step, outputs=outputs, span=span, recorded=recorded
        )
        self._links.to_scheduler(done)
