"""What the commands that run a graph share: a cluster, a progress bar and the timings."""

import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import trio
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn
from rich.text import Text

from lahar.cli import options
from lahar.local import start_cluster, worker_configs
from lahar.models import Model
from lahar.protocol.client.arrays import weight_bytes
from lahar.protocol.client.asynchronous import AsyncClient, AsyncProgram, connect_async
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.graph import Graph
from lahar.protocol.graph.text import printable
from lahar.protocol.timing import StepTimed, TimingEvent
from lahar.scheduler.reports import Measurements, TimingLog, summary, write_reports
from lahar.scheduler.reports.runs import LOG, PAGE, begin_folder
from lahar.scheduler.reports.units import counted
from lahar.scheduler.service import Scheduler

# Summing shares a thread with a local scheduler, so a run of ordinary length leaves it to the end.
_MAX_UNSUMMED = 8192
_FLUSH_SECONDS = 0.2


@dataclass(frozen=True)
class Where:
    """A running scheduler, or the local workers to start."""

    connect: str | None
    workers: int | None
    device: str | None
    key_file: Path | None = None

    def __post_init__(self) -> None:
        if self.connect == "":
            raise LaharError("--connect is empty; give the scheduler's address, or leave it out")
        if self.connect and (self.workers or self.device):
            raise LaharError(
                "--connect uses that scheduler's workers; leave out --workers and --device"
            )
        if self.key_file and not self.connect:
            raise LaharError("--key-file is for --connect; local workers need no key")


class Timings:
    """Sums a program's timing events, and keeps them in a folder if there is one."""

    def __init__(self, folder: Path | None) -> None:
        self._measurements = Measurements()
        self._folder = folder
        self._graph = Graph()
        self._log: TimingLog | None = None
        self._unread: tuple[StepTimed, int] | None = None
        self._unsummed: deque[TimingEvent] = deque()
        self._flushed = -math.inf

    @property
    def measurements(self) -> Measurements:
        self._release()
        while self._unsummed:
            self._measurements.add(self._unsummed.popleft())
        return self._measurements

    @contextmanager
    def collecting(self, graph: Graph) -> Iterator[None]:
        """A run that is cut short still gets its reports. One that never loads keeps the old."""
        self._graph = graph
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            self._release()
            if self._folder and self._log:
                self._log.close()
                if self._log.dropped:
                    lost = counted(self._log.dropped, "event")
                    print(f"lahar: the disk did not take {lost} of {LOG}", file=sys.stderr)
                write_reports(self._folder, graph, self.measurements)

    def add(self, event: TimingEvent) -> None:
        arrived_ns = time.monotonic_ns()
        self._release()
        if isinstance(event, StepTimed):
            self._unread = event, arrived_ns
        else:
            self._keep(event)

    def result_read(self) -> None:
        """Marks when the last step's result was read. Otherwise its event's arrival stands in."""
        self._release(time.monotonic_ns())

    def print_summary(self, graph: Graph) -> None:
        console = Console(stderr=True)
        console.print("", summary(graph, self.measurements))
        if self._folder:
            note = f"The full report is {printable(str(self._folder / PAGE))}"
            console.print(Text(note), soft_wrap=True)

    def _release(self, read_ns: int | None = None) -> None:
        if self._unread:
            (step, arrived_ns), self._unread = self._unread, None
            self._keep(step.model_copy(update={"delivered_ns": read_ns or arrived_ns}))

    def _keep(self, event: TimingEvent) -> None:
        self._unsummed.append(event)
        if len(self._unsummed) > _MAX_UNSUMMED:
            self._measurements.add(self._unsummed.popleft())
        if not self._folder:
            return
        if not self._log:
            begin_folder(self._folder, self._graph)
            self._log = TimingLog(self._folder / LOG)
        self._log.write(event)
        if (now := time.monotonic()) - self._flushed > _FLUSH_SECONDS:
            self._flushed = now
            self._log.flush()


class Session:
    def __init__(self, client: AsyncClient, local: Scheduler | None) -> None:
        self._client = client
        self._local = local

    @asynccontextmanager
    async def loaded(
        self,
        graph: Graph,
        model: Model | None,
        timings: Timings | None,
        *,
        context: int,
        sequences: int = 1,
        step_tokens: int | None = None,
    ) -> AsyncIterator[AsyncProgram]:
        if self._local:
            self._local.library.weights |= weight_bytes(graph, model.weights if model else {})
            await self._local.wait_for_expected()
        with timings.collecting(graph) if timings else nullcontext():
            with _progress_bar() as on_progress:
                program = await self._client.load(
                    graph,
                    weights=model.weights if model else None,
                    context=context,
                    sequences=sequences,
                    step_tokens=step_tokens,
                    on_timing=timings.add if timings else None,
                    on_progress=on_progress,
                )
            with program:
                yield program


@asynccontextmanager
async def open_session(where: Where, **worker_settings: object) -> AsyncIterator[Session]:
    """Yields at once, so that the caller can read a model while local workers start."""
    if where.connect:
        async with (
            _until_terminated(),
            connect_async(where.connect, key=options.key_in(where.key_file)) as client,
        ):
            yield Session(client, None)
        return
    configs = worker_configs(where.workers or 1, device=where.device or "auto", **worker_settings)
    async with (
        _until_terminated(),
        start_cluster(configs) as scheduler,
        connect_async(scheduler.address) as client,
    ):
        yield Session(client, scheduler)


@asynccontextmanager
async def _until_terminated() -> AsyncIterator[None]:
    """SIGTERM unwinds the command as Ctrl-C does, so that its reports are written."""

    async def watch(terminations: AsyncIterator[int]) -> None:
        sys.exit(128 + await anext(terminations))

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with trio.open_signal_receiver(signal.SIGTERM) as terminations, sole_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, terminations)
            yield
            nursery.cancel_scope.cancel()


async def graph_of(model: Model) -> Graph:
    """The first use of a file hashes it, which must not stall the scheduler."""
    return await trio.to_thread.run_sync(lambda: model.graph, abandon_on_cancel=True)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = ("Loading", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
