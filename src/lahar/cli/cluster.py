"""`lahar keygen` and `lahar drain`."""

import os
from pathlib import Path
from typing import Annotated

import trio
from typer import Argument, Option

from lahar.cli import options
from lahar.protocol.addresses import DEFAULT_ADDRESS
from lahar.protocol.client.asynchronous import connect_async
from lahar.protocol.errors import LaharError
from lahar.protocol.keys import Key
from lahar.protocol.paths import expanded


def keygen(
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            metavar="F",
            help="A new file that only you can read.",
            show_default="stdout",
        ),
    ] = None,
) -> None:
    """Make the secret that a cluster's machines share."""
    text = Key.generate().text
    if not out:
        print(text)
        return
    try:
        descriptor = os.open(expanded(out), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise LaharError(f"{out} exists, and may be a cluster's key; choose another name") from None
    with os.fdopen(descriptor, "w") as file:
        print(text, file=file)


def drain(
    worker: Annotated[str, Argument(metavar="WORKER", help="Its name in `lahar status`.")],
    connect: options.Scheduler = DEFAULT_ADDRESS,
    key_file: options.KeyFile = None,
) -> None:
    """Move a worker's layers to the others, and end it. Open streams carry on."""

    async def run() -> None:
        async with connect_async(connect, key=options.key_in(key_file)) as client:
            await client.drain(worker)

    trio.run(run)
