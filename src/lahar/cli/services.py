"""`lahar up`, `lahar scheduler` and `lahar worker`."""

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
from lahar.scheduler.service import open_scheduler
from lahar.worker.config import WorkerConfig
from lahar.worker.devices import list_devices
from lahar.worker.process import run_worker
from lahar.worker.vulkan.info import choose_device

Config = Annotated[Path | None, Option(metavar="F", help="A TOML file. Flags override it.")]
Listen = Annotated[
    str | None, Option(metavar="ADDR", help="Where to listen.", show_default=DEFAULT_ADDRESS)
]


def up(
    config: Config = None,
    listen: Listen = None,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Start N workers.", show_default="one per GPU")
    ] = None,
    device: options.Device = None,
) -> None:
    """Start a scheduler and its local workers."""
    cluster = read_config(ClusterConfig, config)
    if cluster.workers and (workers or device):
        raise LaharError(f"{config} lists the workers; leave out --workers and --device")
    device = (device or "auto").lower()
    members = _named(cluster) or worker_configs(workers or _count_gpus(device), device=device)
    given = cluster.scheduler.model_dump(exclude_unset=True) | (
        {"listen": listen} if listen else {}
    )
    settings = read_config(SchedulerConfig, None, **given)
    trio.run(_serve, start_cluster(members, settings, stderr_logger()))


def scheduler(config: Config = None, listen: Listen = None) -> None:
    """Start a scheduler. Its workers may start before or after it."""
    settings = read_config(SchedulerConfig, config, listen=listen)
    trio.run(_serve, open_scheduler(settings, stderr_logger()))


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


async def _serve(service: AbstractAsyncContextManager[object]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM) as terminations:
        async with service:
            await anext(terminations)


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
