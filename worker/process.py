"""A worker's whole life: opens its device, checks it, and serves."""

import trio

from lahar.protocol.logs import Logger
from lahar.worker.config import WorkerConfig
from lahar.worker.devices import SOFTWARE_ONLY, open_device
from lahar.worker.selftest import self_test
from lahar.worker.service import serve


def run_worker(config: WorkerConfig, log: Logger, turn: int | None = None) -> None:
    """A scheduler numbers its own children by `turn`, so that they spread over the devices."""
    with open_device(config, turn or 0) as gpu:
        if gpu and gpu.device.info.kind == "software" and config.device == "auto" and not turn:
            log.warning(SOFTWARE_ONLY, device=gpu.device.info.name)
        if gpu:
            trio.run(self_test, gpu)
        trio.run(serve, config, gpu, log, turn is not None)
