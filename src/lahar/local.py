"""A scheduler in this process, with workers in child processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

import trio
from pydantic import ValidationError

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.logs import Logger, stderr_logger
from lahar.scheduler.cluster.membership import MAX_WORKERS
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler, open_scheduler
from lahar.worker.config import WorkerConfig

# A Unix socket's path has a limit of about 100 bytes.
_MAX_FOLDER_BYTES = 80
_ANY_PORT = "tcp://127.0.0.1:0"


@contextmanager
def local_cluster(
    workers: int = 1,
    *,
    device: str | int = "auto",
    max_memory: int | str | None = None,
    allow_custom_kernels: bool = False,
) -> Iterator[str]:
    """Starts a scheduler and `workers` worker processes, and yields the scheduler's address.

    The other arguments are as in a worker's config.
    """
    from anyio.from_thread import start_blocking_portal

    configs = worker_configs(
        workers, device=device, max_memory=max_memory, allow_custom_kernels=allow_custom_kernels
    )
    with (
        start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(open_cluster(configs)) as scheduler,
    ):
        yield scheduler.address


def worker_configs(count: int, **settings: object) -> list[WorkerConfig]:
    if not 1 <= count <= MAX_WORKERS:
        raise LaharError(f"the number of workers must be from 1 to {MAX_WORKERS}, not {count}")
    try:
        return [
            WorkerConfig.model_validate({"name": f"worker-{n}", **settings}) for n in range(count)
        ]
    except ValidationError as error:
        raise LaharError(explain(error)) from None


@asynccontextmanager
async def open_cluster(workers: Sequence[WorkerConfig]) -> AsyncIterator[Scheduler]:
    """Yields once every worker has joined."""
    async with start_cluster(workers) as scheduler:
        await scheduler.wait_for_expected()
        yield scheduler


@asynccontextmanager
async def start_cluster(
    workers: Sequence[WorkerConfig],
    config: SchedulerConfig | None = None,
    log: Logger | None = None,
    *,
    is_private: bool = False,
) -> AsyncIterator[Scheduler]:
    """Yields while the workers are still starting. One that fails to start raises `LaharError`.

    Without a `config`, or with `is_private`, the address is private.
    """
    with tempfile.TemporaryDirectory(prefix="lahar-") as folder:

        def private(name: str) -> str:
            fits = len(os.fsencode(folder)) <= _MAX_FOLDER_BYTES
            return f"ipc://{folder}/{name}" if fits else _ANY_PORT

        config = config or SchedulerConfig(listen=private("scheduler"), join_timeout_s=0)
        if is_private:
            config = config.model_copy(update={"listen": private("scheduler")})
        log = log or stderr_logger(quiet=True)
        async with open_scheduler(config, log) as scheduler:
            scheduler.expected.update(worker.name for worker in workers)
            # The workers end first, or they would complain that they had lost the scheduler.
            with ExitStack() as children:
                async with trio.open_nursery() as nursery:
                    for turn, worker in enumerate(workers):
                        addresses = {"connect": scheduler.address, "listen": private(str(turn))}
                        child = children.enter_context(
                            _child(worker.model_copy(update=addresses), turn, folder, len(workers))
                        )
                        nursery.start_soon(_watch, child, worker.name, scheduler, log)
                    yield scheduler
                    nursery.cancel_scope.cancel()


@contextmanager
def _child(
    config: WorkerConfig, turn: int, folder: str, siblings: int
) -> Iterator[subprocess.Popen[bytes]]:
    # -P keeps the user's files in the current folder from shadowing modules. In a session of its
    # own, the worker does not get the terminal's Ctrl-C.
    command = [
        sys.executable,
        "-P",
        "-m",
        "lahar.worker",
        config.model_dump_json(),
        str(turn),
        folder,
    ]
    # Idle BLAS threads spin, so workers that each claim every core slow one another severalfold.
    environment = {
        "OPENBLAS_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // siblings)),
        **os.environ,
    }
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    ) as child:
        try:
            yield child
        finally:
            child.kill()


async def _watch(
    child: subprocess.Popen[bytes], name: str, scheduler: Scheduler, log: Logger
) -> None:
    assert child.stdout
    said = bytearray()
    async with trio.lowlevel.FdStream(os.dup(child.stdout.fileno())) as stdout:
        async for chunk in stdout:
            said += chunk
    status = await trio.to_thread.run_sync(child.wait, abandon_on_cancel=True)
    reason = said.decode(errors="replace").strip() or f"worker {name!r} exited with status {status}"
    if name in scheduler.expected:
        raise LaharError(reason)
    log.warning("a worker exited", name=name, reason=reason)
