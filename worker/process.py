"""A worker's whole life: opens its device, checks it, measures it, and serves."""

import gc
import os
import sys

import trio
from threadpoolctl import threadpool_limits

from lahar.worker.calibration import calibrate
from lahar.worker.devices import SOFTWARE_ONLY, open_device
from lahar.worker.host.machine import blas_threads
from lahar.worker.selftest import self_test
from lahar.worker.service import Identity, serve

# While a thread lowers a plan, each step waits this long for the interpreter, many times over.
_SWITCH_SECONDS = 0.0002


def run_worker(
    identity: Identity,
    turn: int = 0,
    siblings: int = 1,
    *,
    measures: bool = True,
    ample_bytes: int | None = None,
) -> None:
    """A parent numbers its workers by `turn`, so that they spread over the devices."""
    config, log = identity.config, identity.log
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        threadpool_limits(blas_threads(siblings))
    with open_device(config, turn) as gpu:
        gc.freeze()  # The modules are no garbage.
        if gpu and gpu.device.info.kind == "software" and config.device == "auto" and not turn:
            log.warning(SOFTWARE_ONLY, device=gpu.device.info.name)
        if gpu:
            sys.setswitchinterval(_SWITCH_SECONDS)
            trio.run(self_test, gpu)
        speeds = trio.run(calibrate, gpu, config.max_memory, ample_bytes) if measures else None
        trio.run(serve, identity, gpu, speeds)
