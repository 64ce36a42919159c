"""A front end, as `hosting` starts it. It reads its launch from stdin, and lives until that closes.

It writes a byte to stdout for each beat, to show that it is not stuck.
"""

import gc
import os
import pickle
import socket
import sys
import threading

import trio

from lahar.protocol.client.asynchronous import connect_async
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.logs import stderr_logger
from lahar.server.admission import Queue
from lahar.server.apis.response_store import ResponseStore
from lahar.server.connections import allow_many_connections, serve_connections
from lahar.server.engine import Engines
from lahar.server.gate import Gate
from lahar.server.handling import Handling
from lahar.server.hosting import BEAT_S
from lahar.server.intake import Intake
from lahar.server.launch import FrontEndLaunch
from lahar.server.live_page import LivePage
from lahar.server.routes import application
from lahar.server.sandboxes import Sandboxes
from lahar.server.zygote import Zygote


async def _serve(launch: FrontEndLaunch, zygote: Zygote) -> None:
    config, log = launch.config, stderr_logger()
    with socket.socket(fileno=launch.listener) as listener, sole_error():
        async with (
            connect_async(launch.scheduler_address, key=launch.scheduler_key) as client,
            trio.open_nursery() as nursery,
        ):
            engines = Engines(launch.models, launch.unopened, client)
            live = LivePage(engines, config.api_key)
            nursery.start_soon(live.follow)
            sandboxes, queue = Sandboxes(zygote, config.sequences), Queue(config.max_queue)
            app = application(Handling(engines, sandboxes, queue, ResponseStore(), log), live)
            nursery.start_soon(serve_connections, Gate(app, config), listener, log)
            while zygote.is_alive:
                os.write(sys.stdout.fileno(), b".")
                await trio.sleep(BEAT_S)
            raise LaharError("the process that makes sandboxes has ended")


def _exit_with_parent(zygote: Zygote) -> None:
    os.read(sys.stdin.fileno(), 1)
    zygote.close()
    os._exit(0)


def main() -> None:
    try:
        launch: FrontEndLaunch = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return
    allow_many_connections()
    intake = Intake(launch.models)
    # A collection would touch, and so copy, every page that the sandboxes share.
    gc.freeze()
    zygote = Zygote(intake, closing=[launch.listener, sys.stdin.fileno(), sys.stdout.fileno()])
    threading.Thread(target=_exit_with_parent, args=[zygote], daemon=True).start()
    try:
        trio.run(_serve, launch, zygote)
    except (LaharError, BrokenPipeError) as error:
        stderr_logger().warning("the front end cannot go on", reason=str(error))
        zygote.close()
        sys.exit(2)


if __name__ == "__main__":
    main()
