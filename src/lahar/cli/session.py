"""What the commands that run a graph share: a cluster, and a program on it."""

import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from lahar.cli import options
from lahar.local import start_cluster, worker_configs
from lahar.models import Model
from lahar.models.model import fingerprint_of, served_graph
from lahar.protocol.client.arrays import weight_bytes
from lahar.protocol.client.asynchronous import AsyncProgram, ServiceClient, connect_service
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.graph import Graph
from lahar.protocol.graph.text import printable
from lahar.protocol.status import ModelStatus
from lahar.protocol.system import TERMINATION
from lahar.scheduler.reports.timings import Timings
from lahar.scheduler.reports.words import offloading
from lahar.scheduler.service import Scheduler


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


@dataclass(frozen=True)
class Room:
    """What a command needs of a model's program."""

    context: int
    sequences: int = 1
    least_context: int = 1
    """A served model will do if it has this much."""
    may_grow_to: int | None = None
    """On local workers, the context is as much of this as fits."""


class Session:
    def __init__(self, client: ServiceClient, local: Scheduler | None) -> None:
        self._client = client
        self._local = local

    @asynccontextmanager
    async def generating(
        self, model: Model, kv_cache: str | None, room: Room, timings: Timings | None
    ) -> AsyncIterator[AsyncProgram]:
        """The scheduler's copy of the model, if it serves one that will do, or else a new one."""
        if served := await self._served(model, kv_cache, room):
            graph = await trio.to_thread.run_sync(
                served_graph, model, served.kv_cache, served.drafts
            )
            with timings.collecting(graph) if timings else nullcontext():
                on_timing = timings.add if timings else None
                with await self._client.attach(served.name, on_timing=on_timing) as program:
                    _say_offloading(program)
                    yield program
        else:
            async with self.loaded(await graph_of(model), model, timings, room) as program:
                yield program

    @asynccontextmanager
    async def loaded(
        self,
        graph: Graph,
        model: Model | None,
        timings: Timings | None,
        room: Room,
        step_tokens: int | None = None,
    ) -> AsyncIterator[AsyncProgram]:
        if self._local:
            self._local.library.weights |= weight_bytes(graph, model.weights if model else {})
            await self._local.wait_for_expected()
        with timings.collecting(graph) if timings else nullcontext():
            with _progress_bar() as on_progress:
                shared: dict[str, Any] = {
                    "weights": model.weights if model else {},
                    "sequences": room.sequences,
                    "on_timing": timings.add if timings else None,
                    "on_progress": on_progress,
                }
                if self._local and room.may_grow_to:
                    program = await self._client.serve(graph, context=room.may_grow_to, **shared)
                else:
                    shared |= {"context": room.context, "step_tokens": step_tokens}
                    program = await self._client.load(graph, **shared)
            with program:
                _say_offloading(program)
                yield program

    async def _served(self, model: Model, kv_cache: str | None, room: Room) -> ModelStatus | None:
        """A model that has never been loaded is known only by its name, until it is."""
        models = () if self._local else (await self._client.status()).models
        if not (listed := [each for each in models if kv_cache in (None, each.kv_cache)]):
            return None
        own = await trio.to_thread.run_sync(fingerprint_of, model, abandon_on_cancel=True)
        for each in listed:
            if each.fingerprint == own or (each.fingerprint is None and each.name == model.name):
                with await self._client.attach(each.name) as program:
                    fits = program.context >= room.least_context
                    fits &= program.sequences >= room.sequences
                known = {it.name: it.fingerprint for it in (await self._client.status()).models}
                if fits and known[each.name] == own:
                    return each
        return None


@asynccontextmanager
async def open_session(where: Where, **worker_settings: object) -> AsyncIterator[Session]:
    """Yields at once, so that the caller can read a model while local workers start."""
    if where.connect:
        async with (
            _until_terminated(),
            connect_service(where.connect, key=options.key_in(where.key_file)) as client,
        ):
            yield Session(client, None)
        return
    configs = worker_configs(where.workers or 1, device=where.device or "auto", **worker_settings)
    async with (
        _until_terminated(),
        start_cluster(configs) as scheduler,
        connect_service(scheduler.address) as client,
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
    with trio.open_signal_receiver(TERMINATION) as terminations, sole_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, terminations)
            yield
            nursery.cancel_scope.cancel()


def _say_offloading(program: AsyncProgram) -> None:
    for note in offloading(program.stages):
        print(printable(note), file=sys.stderr)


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
