"""`lahar devices` and `lahar status`."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import trio
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from lahar.cli import options
from lahar.protocol.addresses import DEFAULT_ADDRESS
from lahar.protocol.client.asynchronous import connect_async
from lahar.protocol.errors import LaharError
from lahar.protocol.graph.text import printable
from lahar.protocol.messages import ClusterStatus
from lahar.scheduler.reports.units import counted, size
from lahar.worker.devices import SOFTWARE_ONLY, list_devices
from lahar.worker.vulkan.info import DeviceInfo

_STATUS_SECONDS = 3
_DEVICE_KEYS = (
    *("index", "name", "kind", "uuid", "driver", "problem"),
    *("memory_bytes", "free_bytes", "compute_units", "subgroup_size"),
)


def devices(as_json: options.Json = False) -> None:
    """List the Vulkan devices, or say why there are none."""
    found = list_devices()
    if as_json:
        rows = [
            {key: getattr(d, key) for key in _DEVICE_KEYS} | {"features": _features(d)}
            for d in found
        ]
        print(json.dumps({"devices": rows}))
    else:
        _print_table(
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
    for device in found:
        if device.problem:
            print(printable(f"Cannot use {device.name}: {device.problem}."), file=sys.stderr)
    if all(device.kind == "software" for device in found):
        print(f"{SOFTWARE_ONLY}.", file=sys.stderr)


def status(
    connect: Annotated[str, Option(metavar="ADDR", help="The scheduler.")] = DEFAULT_ADDRESS,
    as_json: options.Json = False,
) -> None:
    """Show a running scheduler's workers and graphs."""
    found = trio.run(_fetch_status, connect)
    if as_json:
        print(json.dumps(found.model_dump()))
        return
    print(printable(f"{connect}: {counted(len(found.workers), 'worker')}"))
    if found.workers:
        _print_table(
            ("Worker", "PID", "Device", "Used", "Memory", "Layers"),
            (
                (
                    w.name,
                    str(w.pid),
                    w.device,
                    size(w.used_bytes),
                    size(w.memory_bytes),
                    _span(w.layers),
                )
                for w in found.workers
            ),
        )
    for name in found.graphs:
        print(f"Loaded: {printable(name)}")


async def _fetch_status(address: str) -> ClusterStatus:
    async with connect_async(address, timeout_s=_STATUS_SECONDS) as client:
        with trio.move_on_after(_STATUS_SECONDS):
            return await client.status()
    raise LaharError(f"the scheduler at {address} did not answer within {_STATUS_SECONDS} s")


def _features(device: DeviceInfo) -> list[str]:
    return ["int8_dot"] * device.int8_dot + ["cooperative_matrix"] * bool(device.tile)


def _span(layers: tuple[int, int] | None) -> str:
    return f"{layers[0]} to {layers[1]}" if layers else "-"


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
