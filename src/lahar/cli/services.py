"""`lahar up` and `lahar scheduler`, and what `lahar serve` shares with them."""

import os
import sys
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Annotated

import trio
from typer import Option

from lahar.cli import options
from lahar.cli.configs import ClusterConfig, read_config
from lahar.local import start_cluster, worker_configs
from lahar.protocol.addresses import DEFAULT_ADDRESS, is_local
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import stderr_logger
from lahar.protocol.system import TERMINATION
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler, open_scheduler
from lahar.server.hosting import host
from lahar.server.served_models import Opened, open_models
from lahar.worker.config import WorkerConfig
from lahar.worker.devices import list_devices
from lahar.worker.vulkan.info import choose_device

# While a thread builds a tokenizer or a graph, each message waits this long for the interpreter.
_SWITCH_SECONDS = 0.0005

Listen = Annotated[
    str | None, Option(metavar="ADDR", help="Where to listen.", show_default=DEFAULT_ADDRESS)
]
Workers = Annotated[
    int | None,
    Option(
        metavar="N", min=0, help="Start N workers, and use them all.", show_default="one per GPU"
    ),
]
Context = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Room for N tokens in a sequence.", show_default="what fits"),
]


def up(
    config: options.Config = None,
    listen: Listen = None,
    key_file: options.KeyFile = None,
    workers: Workers = None,
    device: options.Device = None,
    placement: options.Placement = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Start the workers on this Ray cluster, one for each GPU."),
    ] = None,
) -> None:
    """Start a scheduler and its workers, and restart those that die."""
    flags = {"listen": listen, "key_file": key_file, "placement": placement}
    if ray is None:
        members, settings = read_cluster(config, workers, device, **flags)
        service = start_cluster(members, settings, stderr_logger())
        run_service(service, settings, has_workers=bool(members))
        return
    cluster = read_config(ClusterConfig, config)
    if workers is not None or len(cluster.workers) > 1 or (cluster.workers and device):
        raise LaharError(
            "--ray starts a worker for each GPU, all alike; give --device or one [[workers]] "
            "table, and no --workers"
        )
    template = next(iter(cluster.workers), None) or read_config(WorkerConfig, None, device=device)
    settings = _settings(cluster, flags)
    run_service(_on_ray(ray, template, settings), settings, has_workers=False)


def scheduler(
    config: options.Config = None,
    listen: Listen = None,
    key_file: options.KeyFile = None,
    placement: options.Placement = None,
) -> None:
    """Start a scheduler. Its workers may start before or after it."""
    settings = read_config(
        SchedulerConfig,
        config,
        listen=listen,
        key_file=key_file,
        placement=placement,
        api_key=_key_from_environment(),
    )
    run_service(open_scheduler(settings, stderr_logger()), settings, has_workers=False)


def read_cluster(
    config: Path | None, workers: int | None, device: str | None, **flags: object
) -> tuple[list[WorkerConfig], SchedulerConfig]:
    """The local workers and the scheduler. `flags` override the scheduler's settings."""
    cluster = read_config(ClusterConfig, config)
    if cluster.workers and (workers or device):
        raise LaharError(f"{config} lists the workers; leave out --workers and --device")
    settings = _settings(cluster, flags)
    if workers == 0:
        return [], settings
    # Where other machines can join, the planner still has to choose.
    has_only_these = is_local(settings.listen) and not cluster.hypothetical
    if workers and has_only_these and "placement" not in settings.model_fields_set:
        settings = settings.model_copy(update={"placement": "spread"})
    device = (device or "auto").lower()
    members = _named(cluster) or worker_configs(workers or _count_gpus(device), device=device)
    return members, settings


def open_served(settings: SchedulerConfig) -> Opened:
    settings.check_exposure()
    return open_models(settings, stderr_logger())


def run_service(
    service: AbstractAsyncContextManager[Scheduler],
    settings: SchedulerConfig,
    *,
    has_workers: bool,
    opened: Opened | None = None,
) -> None:
    """Runs a scheduler until SIGTERM, and serves the models that its settings name."""
    if settings.models and not opened:
        opened = open_served(settings)

    async def serve(scheduler: Scheduler, opened: Opened) -> None:
        must_load = has_workers and is_local(settings.listen) and not scheduler.key
        await host(scheduler, opened, settings, stderr_logger(), must_load=must_load)

    async def run() -> None:
        with trio.open_signal_receiver(TERMINATION) as terminations:
            async with service as scheduler, trio.open_nursery() as nursery:
                if opened:
                    nursery.start_soon(serve, scheduler, opened)
                await anext(terminations)
                nursery.cancel_scope.cancel()

    sys.setswitchinterval(_SWITCH_SECONDS)
    trio.run(run)


@asynccontextmanager
async def _on_ray(
    address: str, template: WorkerConfig, settings: SchedulerConfig
) -> AsyncIterator[Scheduler]:
    from lahar.on_ray import supervise

    log = stderr_logger()
    async with open_scheduler(settings, log) as scheduler, trio.open_nursery() as nursery:
        nursery.start_soon(supervise, address, template, scheduler, log)
        yield scheduler
        nursery.cancel_scope.cancel()


def _settings(cluster: ClusterConfig, flags: Mapping[str, object]) -> SchedulerConfig:
    given = cluster.scheduler.model_dump(exclude_unset=True)
    for layer in ({"api_key": _key_from_environment()}, flags):
        given |= {name: value for name, value in layer.items() if value is not None}
    return read_config(SchedulerConfig, None, **given)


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
    if any({"connect", "key_file"} & config.model_fields_set for config in workers):
        raise LaharError(
            "`lahar up` connects its own workers; leave out their connect and key_file"
        )
    return workers


def _count_gpus(wanted: str) -> int:
    if wanted == "cpu":
        return 1
    devices = list_devices()
    return len({choose_device(devices, wanted, turn).uuid for turn in range(len(devices))})
