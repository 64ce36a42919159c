"""`lahar worker`."""

from contextlib import ExitStack
from typing import Annotated

import trio
from typer import Option

from lahar.cli import options
from lahar.cli.configs import read_config
from lahar.protocol.addresses import DEFAULT_ADDRESS
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.keys import Key, find_key
from lahar.protocol.logs import Logger, stderr_logger
from lahar.protocol.restarts import keep_running
from lahar.protocol.sockets import require_key
from lahar.worker.children import Child, WorkerLaunch
from lahar.worker.config import WorkerConfig
from lahar.worker.devices import SOFTWARE_ONLY, list_devices
from lahar.worker.process import run_worker
from lahar.worker.service import Identity
from lahar.worker.vulkan.info import physical_gpus

_STARTING_S = 60


def worker(
    config: options.Config = None,
    connect: Annotated[
        str | None, Option(metavar="ADDR", help="The scheduler.", show_default=DEFAULT_ADDRESS)
    ] = None,
    key_file: options.KeyFile = None,
    device: Annotated[
        str | None,
        Option(
            help="auto, cpu, or an index or part of a name from `lahar devices`.",
            show_default="every GPU",
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="Its name in reports and pins.", show_default="host-pid")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="ADDR", help="Where other workers reach it.", show_default="a free port"),
    ] = None,
    advertise: Annotated[
        str | None,
        Option(metavar="ADDR", help="What they call.", show_default="each interface's address"),
    ] = None,
    allow_custom_kernels: options.AllowCustom = False,
) -> None:
    """Start a worker for each GPU. They wait for their scheduler, and rejoin if it restarts."""
    settings = read_config(
        WorkerConfig,
        config,
        connect=connect,
        key_file=key_file,
        device=device,
        name=name,
        listen=listen,
        advertise=advertise,
        allow_custom_kernels=allow_custom_kernels or None,
    )
    key, log = find_key(settings.key_file), stderr_logger()
    for address in (settings.connect, settings.inbox):
        require_key(address, key)
    configs = [settings] if "device" in settings.model_fields_set else _for_each_gpu(settings, key)
    if len(configs) == 1:
        run_worker(Identity(configs[0], key, log))
    else:
        trio.run(_supervise, configs, key, log)


def _for_each_gpu(config: WorkerConfig, key: Key | None) -> list[WorkerConfig]:
    gpus = physical_gpus(devices := list_devices())
    if not gpus and key and any(device.kind == "software" for device in devices):
        raise LaharError(
            f"{SOFTWARE_ONLY}. To join without one, give --device auto or --device cpu"
        )

    return [
        config.numbered(number).model_copy(update={"device": gpu.uuid})
        for number, gpu in enumerate(gpus)
    ] or [config]


async def _supervise(configs: list[WorkerConfig], key: Key | None, log: Logger) -> None:
    """One bad GPU does not stop the others. If all are refused or fail to start, so does this."""
    first_runs: dict[str, bool] = {}
    starting_until = trio.current_time() + _STARTING_S

    async def supervise(child: Child, name: str) -> None:
        async def run() -> str | None:
            reason = await child.run()
            first_runs.setdefault(name, child.gave_up and trio.current_time() < starting_until)
            if sum(first_runs.values()) == len(configs):
                raise LaharError(reason)
            return reason

        await keep_running(run, name, log)

    with ExitStack() as children, sole_error():
        async with trio.open_nursery() as nursery:
            for config in configs:
                child = Child(WorkerLaunch(config=config, siblings=len(configs)), key)
                nursery.start_soon(supervise, children.enter_context(child), config.name)
