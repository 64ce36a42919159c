"""A scheduler in this process, with workers in child processes."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial

import trio
from pydantic import ValidationError

from lahar.protocol.addresses import endpoint
from lahar.protocol.errors import LaharError, explain
from lahar.protocol.logs import Logger, stderr_logger
from lahar.protocol.paths import private_folder
from lahar.protocol.restarts import keep_running
from lahar.scheduler.cluster.membership import MAX_WORKERS
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler, open_scheduler
from lahar.worker import standby
from lahar.worker.children import Child, WorkerLaunch
from lahar.worker.config import WorkerConfig


@contextmanager
def local_cluster(
    workers: int = 1,
    *,
    device: str | int = "auto",
    max_memory: int | str | None = None,
    allow_custom_kernels: bool = False,
    max_host_memory: int | str | None = None,
) -> Iterator[str]:
    """Starts a scheduler and `workers` worker processes, and yields the scheduler's address.

    The other arguments are as in a worker's config.
    """
    from anyio.from_thread import start_blocking_portal

    configs = worker_configs(
        workers,
        device=device,
        max_memory=max_memory,
        max_host_memory=max_host_memory,
        allow_custom_kernels=allow_custom_kernels,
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
    ample_bytes: int | None = None,
) -> AsyncIterator[Scheduler]:
    """Yields while the workers are still starting. One that fails to start raises `LaharError`.

    With a `config` it is a service, whose workers are measured and restarted. Without one, or with
    `is_private`, the address is private. A worker that has `ample_bytes` free is not measured.
    """
    is_service = config is not None
    log = log or stderr_logger(quiet=True)
    with private_folder() as folder:
        config = config or SchedulerConfig(
            join_timeout_s=0, recovery_timeout_s=0, placement="spread"
        )
        if is_private or not is_service:
            config = config.model_copy(update={"listen": f"ipc://{folder}/scheduler"})
        async with open_scheduler(config, log, folder) as scheduler:
            scheduler.roster.expected.update(worker.name for worker in workers)
            # The workers end first, or they would complain that they had lost the scheduler.
            with ExitStack() as children:
                async with trio.open_nursery() as nursery:
                    for turn, worker in enumerate(workers):
                        launch = WorkerLaunch(
                            config=_joining(worker, scheduler),
                            turn=turn,
                            siblings=len(workers),
                            folder=folder,
                            measures=is_service,
                            ample_bytes=ample_bytes,
                        )
                        child = children.enter_context(Child(launch, scheduler.key))
                        if is_service:
                            scheduler.roster.on_hang.append(child.kill_if)
                        run = partial(_run, child, worker.name, scheduler)
                        nursery.start_soon(
                            keep_running if is_service else _run_once, run, worker.name, log
                        )
                    standby.dismiss()
                    yield scheduler
                    nursery.cancel_scope.cancel()


def _joining(worker: WorkerConfig, scheduler: Scheduler) -> WorkerConfig:
    """It listens wherever the scheduler does, for the workers that others start."""
    public = endpoint(scheduler.public_address)
    listen = worker.listen or (public and str(public._replace(port=0)))
    return worker.model_copy(update={"connect": scheduler.address, "listen": listen})


async def _run(child: Child, name: str, scheduler: Scheduler) -> str | None:
    reason = await child.run()
    if name in scheduler.roster.expected:
        raise LaharError(reason)
    return reason


async def _run_once(run: Callable[[], Awaitable[str | None]], name: str, log: Logger) -> None:
    if reason := await run():
        log.warning("a worker exited", name=name, reason=reason)
