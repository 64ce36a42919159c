"""A front end, as `hosting` starts it. It reads its launch from stdin, and lives until that closes.

It writes a byte to stdout for each beat, to show that it is not stuck.
"""

import gc
import os
import pickle
import socket
import sys
import threading
from functools import partial
from typing import BinaryIO

import trio

from lahar.protocol import system
from lahar.protocol.client.asynchronous import connect_async
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.logs import stderr_logger
from lahar.server.admission import Queue
from lahar.server.apis.response_store import ResponseStore
from lahar.server.batcher import Batcher
from lahar.server.connections import OPEN_FILES, serve_connections
from lahar.server.engine import Engines
from lahar.server.gate import Gate
from lahar.server.handling import Handling
from lahar.server.hosting import BEAT_S
from lahar.server.intake import Intake
from lahar.server.launch import FrontEndLaunch
from lahar.server.live_page import LivePage
from lahar.server.routes import application
from lahar.server.sandboxes import Sandboxes, Source
from lahar.server.spawner import Spawner


async def _serve(launch: FrontEndLaunch, listener: socket.socket, source: Source) -> None:
    config, log = launch.config, stderr_logger()
    with listener, sole_error():
        async with (
            connect_async(launch.scheduler_address, key=launch.scheduler_key) as client,
            trio.open_nursery() as nursery,
        ):
            engines = Engines(launch.models, launch.unopened, client)
            live = LivePage(engines, config.api_key, log)
            nursery.start_soon(live.follow)
            nursery.start_soon(source.run)
            sandboxes, queue = Sandboxes(source, config.sequences), Queue(config.max_queue)
            batchers = {e: Batcher(e, e.model.recipe) for e in engines if e.model.recipe}
            for batcher in batchers.values():
                nursery.start_soon(batcher.run)
            handling = Handling(engines, sandboxes, queue, ResponseStore(), log)
            app = application(handling, batchers, live)
            nursery.start_soon(serve_connections, Gate(app, config), listener, log)
            while source.is_alive:
                os.write(sys.stdout.fileno(), b".")
                await trio.sleep(BEAT_S)
            raise LaharError("the process that makes sandboxes has ended")


def _source_of_sandboxes(launch: FrontEndLaunch, private: list[int]) -> Source:
    """No sandbox gets the `private` descriptors."""
    if sys.platform == "linux":
        from lahar.server.zygote import Zygote

        intake = Intake(launch.models)
        # A collection would touch, and so copy, every page that the sandboxes share.
        gc.freeze()
        return Zygote(intake, closing=private)
    return Spawner(partial(Intake, launch.models))


def _exit_with_parent(stdin: BinaryIO, source: Source) -> None:
    os.read(stdin.fileno(), 1)
    source.close()
    os._exit(0)


def main() -> None:
    stdin = system.taken_from(sys.stdin.fileno(), "r")
    try:
        launch: FrontEndLaunch = pickle.load(stdin)
        listener = system.adopted(pickle.load(stdin))
    except (EOFError, pickle.UnpicklingError):
        return
    system.allow_open_files(OPEN_FILES)
    source = _source_of_sandboxes(launch, [each.fileno() for each in (listener, stdin, sys.stdout)])
    threading.Thread(target=_exit_with_parent, args=[stdin, source], daemon=True).start()
    try:
        trio.run(_serve, launch, listener, source)
    except (LaharError, BrokenPipeError) as error:
        stderr_logger().warning("the front end cannot go on", reason=str(error))
        source.close()
        sys.exit(2)


if __name__ == "__main__":
    main()
