"""What the commands that run a graph share: a cluster, a progress bar and the timings."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import trio
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from lahar.local import start_cluster, worker_configs
from lahar.protocol.client.asynchronous import AsyncClient, AsyncProgram, connect_async
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.timing import TimingEvent
from lahar.scheduler.models import Model
from lahar.scheduler.reports import Measurements, TimingLog, summary, write_reports
from lahar.scheduler.service import Scheduler


@dataclass(frozen=True)
class Where:
    """A running scheduler, or the local workers to start."""

    connect: str | None
    workers: int | None
    device: str | None

    def __post_init__(self) -> None:
        if self.connect == "":
            raise LaharError("--connect is empty; give the scheduler's address, or leave it out")
        if self.connect and (self.workers or self.device):
            raise LaharError(
                "--connect uses that scheduler's workers; leave out --workers and --device"
            )


class Timings:
    """Sums a program's timing events, and keeps them in a folder if there is one."""

    def __init__(self, folder: Path | None) -> None:
        self.measurements = Measurements()
        self._folder = folder
        self._log: TimingLog | None = None

    @contextmanager
    def collecting(self, graph: Graph) -> Iterator[None]:
        """A run that is cut short still gets its reports. One that never loads keeps the old."""
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            if self._folder and self._log:
                self._log.close()
                write_reports(self._folder, graph, self.measurements)

    def add(self, event: TimingEvent) -> None:
        self.measurements.add(event)
        if self._folder:
            self._log = self._log or TimingLog(self._folder / "timing.jsonl")
            self._log.write(event)

    def print_summary(self, graph: Graph) -> None:
        Console(stderr=True).print("", summary(graph, self.measurements))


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
            self._local.library.add(graph, model)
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
        async with connect_async(where.connect) as client:
            yield Session(client, None)
        return
    configs = worker_configs(where.workers or 1, device=where.device or "auto", **worker_settings)
    async with start_cluster(configs) as scheduler, connect_async(scheduler.address) as client:
        yield Session(client, scheduler)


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
