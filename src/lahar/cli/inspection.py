"""`lahar devices` and `lahar status`."""

import json
import sys
from typing import Annotated

import trio
import typer

from lahar.cli import options
from lahar.cli.tables import layer_span, print_table
from lahar.protocol.addresses import DEFAULT_ADDRESS
from lahar.protocol.client.asynchronous import connect_async
from lahar.protocol.errors import LaharError
from lahar.protocol.graph.text import printable
from lahar.protocol.status import ClusterStatus
from lahar.scheduler.reports.units import counted, size
from lahar.worker.devices import SOFTWARE_ONLY, list_devices
from lahar.worker.vulkan.info import DeviceInfo

_STATUS_SECONDS = 3
_DEVICE_KEYS = (
    *("index", "name", "kind", "uuid", "driver", "problem"),
    *("memory_bytes", "free_bytes", "compute_units", "subgroup_size"),
)


def devices(
    as_json: options.Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Run every kernel against NumPy, and time it.")
    ] = False,
    device: Annotated[str, typer.Option(metavar="D", help="The device to check.")] = "auto",
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Check only this case.")
    ] = None,
) -> None:
    """List the Vulkan devices, or say why there are none."""
    if check:
        # It needs the Vulkan loader, which other commands may do without.
        from lahar.cli.device_check import check_device

        check_device(device, case or (), as_json)
        return
    if case or device != "auto":
        raise LaharError("--device and --case go with --check")
    found = list_devices()
    if as_json:
        rows = [
            {key: getattr(d, key) for key in _DEVICE_KEYS} | {"features": _features(d)}
            for d in found
        ]
        print(json.dumps({"devices": rows}))
    else:
        print_table(
            ("#", "Device", "Kind", "Memory", "Driver", "Fast paths"),
            (
                (
                    str(d.index),
                    d.name,
                    d.kind,
                    size(d.memory_bytes),
                    d.driver,
                    ", ".join(_features(d)) or "none",
                )
                for d in found
            ),
        )
    for unusable in (each for each in found if each.problem):
        print(printable(f"Cannot use {unusable.name}: {unusable.problem}."), file=sys.stderr)
    if all(device.kind == "software" for device in found):
        print(f"{SOFTWARE_ONLY}.", file=sys.stderr)


def status(
    connect: options.Scheduler = DEFAULT_ADDRESS,
    key_file: options.KeyFile = None,
    as_json: options.Json = False,
) -> None:
    """Show a running scheduler's workers and graphs."""
    found = trio.run(_fetch_status, connect, options.key_in(key_file))
    if as_json:
        print(json.dumps(found.model_dump()))
        return
    print(printable(f"{connect}: {counted(len(found.workers), 'worker')}"))
    if found.workers:
        print_table(
            ("Worker", "PID", "Device", "Used", "Memory", "Layers"),
            (
                (
                    w.name,
                    str(w.pid),
                    w.device,
                    size(w.used_bytes),
                    size(w.memory_bytes),
                    layer_span(w.layers),
                )
                for w in found.workers
            ),
        )
    for name in found.graphs:
        print(f"Loaded: {printable(name)}")
    for worker in (worker for worker in found.workers if worker.unused):
        print(printable(f"Left out {worker.name}: {worker.unused}"))
    for link in (link for link in found.links if link.problem):
        target = link.target or "the scheduler"
        print(printable(f"No link from {link.source} to {target}: {link.problem}"))


async def _fetch_status(address: str, key: str | None) -> ClusterStatus:
    async with connect_async(address, timeout_s=_STATUS_SECONDS, key=key) as client:
        with trio.move_on_after(_STATUS_SECONDS):
            return await client.status()
    raise LaharError(f"the scheduler at {address} did not answer within {_STATUS_SECONDS} s")


def _features(device: DeviceInfo) -> list[str]:
    return ["int8_dot"] * device.int8_dot + ["cooperative_matrix"] * bool(device.tile)
