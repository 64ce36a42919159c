"""`lahar up`, `lahar scheduler` and `lahar worker`."""

import os
import signal
from collections import Counter
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated

import trio
from typer import Option

from lahar.cli import options
from lahar.cli.configs import ClusterConfig, read_config
from lahar.local import start_cluster, worker_configs
from lahar.protocol.addresses import DEFAULT_ADDRESS
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import stderr_logger
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.models import Model
from lahar.scheduler.service import Scheduler, open_scheduler
from lahar.worker.config import WorkerConfig
from lahar.worker.devices import list_devices
from lahar.worker.process import run_worker
from lahar.worker.vulkan.info import choose_device

Config = Annotated[Path | None, Option(metavar="F", help="A TOML file. Flags override it.")]
Listen = Annotated[
    str | None, Option(metavar="ADDR", help="Where to listen.", show_default=DEFAULT_ADDRESS)
]
Workers = Annotated[
    int | None, Option(metavar="N", min=1, help="Start N workers.", show_default="one per GPU")
]


def up(
    config: Config = None,
    listen: Listen = None,
    workers: Workers = None,
    device: options.Device = None,
) -> None:
    """Start a scheduler and its local workers."""
    members, settings = read_cluster(config, workers, device, listen=listen)
    run_service(start_cluster(members, settings, stderr_logger()), settings, has_workers=True)


def scheduler(config: Config = None, listen: Listen = None) -> None:
    """Start a scheduler. Its workers may start before or after it."""
    settings = read_config(SchedulerConfig, config, listen=listen, api_key=_key_from_environment())
    run_service(open_scheduler(settings, stderr_logger()), settings, has_workers=False)


def worker(
    config: Config = None,
    connect: Annotated[
        str | None, Option(metavar="ADDR", help="The scheduler.", show_default=DEFAULT_ADDRESS)
    ] = None,
    device: options.Device = None,
    name: Annotated[
        str | None, Option(help="Its name in reports.", show_default="host-pid")
    ] = None,
) -> None:
    """Start a worker on one device. It waits for its scheduler, and rejoins if that restarts."""
    run_worker(
        read_config(WorkerConfig, config, connect=connect, device=device, name=name),
        stderr_logger(),
    )


def read_cluster(
    config: Path | None, workers: int | None, device: str | None, **flags: object
) -> tuple[list[WorkerConfig], SchedulerConfig]:
    """The local workers and the scheduler. `flags` override the scheduler's settings."""
    cluster = read_config(ClusterConfig, config)
    if cluster.workers and (workers or device):
        raise LaharError(f"{config} lists the workers; leave out --workers and --device")
    given = cluster.scheduler.model_dump(exclude_unset=True)
    for layer in ({"api_key": _key_from_environment()}, flags):
        given |= {name: value for name, value in layer.items() if value is not None}
    settings = read_config(SchedulerConfig, None, **given)
    device = (device or "auto").lower()
    members = _named(cluster) or worker_configs(workers or _count_gpus(device), device=device)
    return members, settings


def run_service(
    service: AbstractAsyncContextManager[Scheduler], settings: SchedulerConfig, *, has_workers: bool
) -> None:
    """Runs a scheduler until SIGTERM, and serves the model that its settings name."""
    model = None
    if settings.model:
        settings.check_exposure()
        model = Model(settings.model)

    async def serve(scheduler: Scheduler, model: Model) -> None:
        from lahar.scheduler.http.server import serve_http

        await serve_http(scheduler, model, settings, stderr_logger(), must_load=has_workers)

    async def run() -> None:
        with trio.open_signal_receiver(signal.SIGTERM) as terminations:
            async with service as scheduler, trio.open_nursery() as nursery:
                if model:
                    nursery.start_soon(serve, scheduler, model)
                await anext(terminations)
                nursery.cancel_scope.cancel()

    trio.run(run)


def _key_from_environment() -> str | None:
    return os.environ.get("LAHAR_API_KEY") or None


def _named(cluster: ClusterConfig) -> list[WorkerConfig]:
    workers = [
        config
        if "name" in config.model_fields_set
        else config.model_copy(update={"name": f"worker-{n}"})
        for n, config in enumerate(cluster.workers)
    ]
    for name, count in Counter(config.name for config in workers).items():
        if count > 1:
            raise LaharError(f"{count} workers are named {name!r}; give each its own name")
    if any({"connect", "listen"} & config.model_fields_set for config in workers):
        raise LaharError("`lahar up` connects its own workers; leave out their connect and listen")
    return workers


def _count_gpus(wanted: str) -> int:
    if wanted == "cpu":
        return 1
    devices = list_devices()
    return len({choose_device(devices, wanted, turn).uuid for turn in range(len(devices))})
