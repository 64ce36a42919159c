"""Workers as Ray tasks, one for each GPU. Ray only starts them: data flows over ZeroMQ."""

import logging
import platform
import subprocess
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from lahar.protocol.addresses import endpoint, is_loopback
from lahar.protocol.errors import LaharError
from lahar.protocol.keys import Key
from lahar.protocol.logs import Logger
from lahar.protocol.restarts import keep_running
from lahar.scheduler.service import Scheduler
from lahar.worker.children import Child, WorkerLaunch
from lahar.worker.config import WorkerConfig
from lahar.worker.devices import SOFTWARE_ONLY, list_devices
from lahar.worker.vulkan.info import physical_gpus

_LOOK_EVERY_S = 1


async def supervise(
    ray_address: str, template: WorkerConfig, scheduler: Scheduler, log: Logger
) -> None:
    """Keeps a worker on each GPU of the Ray cluster, as its nodes come and go."""
    ray = await trio.to_thread.run_sync(_connect, ray_address, abandon_on_cancel=True)
    try:
        config = template.model_copy(update={"connect": _address_for(ray, scheduler)})
        is_chosen = "device" in template.model_fields_set
        start = partial(_remote(ray).remote, config.model_dump_json(), is_chosen, scheduler.key)
        running = 0
        async with trio.open_nursery() as nursery:
            while True:
                resources = await trio.to_thread.run_sync(
                    ray.cluster_resources, abandon_on_cancel=True
                )
                if not (gpus := int(resources.get("GPU", 0))) and not running:
                    raise LaharError(
                        f"the Ray cluster at {ray_address} has no GPU; declare each node's with "
                        "`ray start --num-gpus N`"
                    )
                # The task of a node that is gone waits in Ray for the next free GPU.
                for number in range(running, running := max(running, gpus)):
                    run = partial(_outcome, ray, start)
                    nursery.start_soon(keep_running, run, f"Ray task {number}", log)
                await trio.sleep(_LOOK_EVERY_S)
    finally:
        # Ray then ends the tasks, which closes each worker's stdin.
        ray.shutdown()


def _connect(address: str) -> Any:
    try:
        import ray
    except ImportError:
        raise LaharError("--ray needs Ray; install Lahar with its `ray` extra") from None
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise LaharError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray


def _address_for(ray: Any, scheduler: Scheduler) -> str:
    where = endpoint(scheduler.public_address)
    if where and where.is_wildcard:
        return str(where._replace(host=ray.util.get_node_ip_address()))
    hosts = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if (not where or is_loopback(where.host)) and sum(not is_loopback(h) for h in hosts) > 1:
        raise LaharError(
            f"Ray's other machines cannot reach {scheduler.public_address}; give --listen "
            "0.0.0.0:7470, and a key"
        )
    return scheduler.public_address


def _remote(ray: Any) -> Any:
    return ray.remote(num_gpus=1, num_cpus=0, max_retries=0)(_work)


async def _outcome(ray: Any, start: Any) -> str | None:
    try:
        reason: str | None = await trio.to_thread.run_sync(
            lambda: ray.get(start()), abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
        )
    except ray.exceptions.RayError as error:
        return str(error).strip().rpartition("\n")[2]
    return reason


def _work(config_json: str, is_device_chosen: bool, key: Key | None) -> str | None:
    """Runs in Ray. The worker is a process of its own, so a driver's crash spares Ray's."""
    import ray

    (gpu,) = map(str, ray.get_gpu_ids())
    node = ray.get_runtime_context().get_node_id()[:4]
    update = {"name": f"{platform.node()}-{node}-gpu{gpu}"}
    if not is_device_chosen:
        update["device"] = _vulkan_uuid(gpu)
    number = int(gpu) if gpu.isdecimal() else 0
    config = WorkerConfig.model_validate_json(config_json).numbered(number)
    launch = WorkerLaunch(config=config.model_copy(update=update), turn=number)
    with Child(launch, key) as child:
        return trio.run(child.run)


def _vulkan_uuid(gpu: str) -> str:
    """Ray numbers GPUs as their vendor's tools do, and Vulkan may not."""
    uuids = [device.uuid for device in physical_gpus(list_devices())]
    if not uuids:
        raise LaharError(SOFTWARE_ONLY)
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=uuid", "--format=csv,noheader"]
        said = subprocess.check_output(query, text=True, timeout=10)
        if (uuid := said.strip().removeprefix("GPU-").replace("-", "")) in uuids:
            return uuid
    return uuids[int(gpu) % len(uuids) if gpu.isdecimal() else 0]
