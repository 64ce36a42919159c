"""Serves a model over HTTP, in its scheduler's loop."""

from functools import partial

import trio

from lahar.models import Model
from lahar.protocol.client.asynchronous import connect_async
from lahar.protocol.errors import sole_error
from lahar.protocol.logs import Logger
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler
from lahar.server.connections import (
    allow_many_connections,
    listening,
    serve_connections,
    url_of,
)
from lahar.server.engine import Engine
from lahar.server.gate import Gate
from lahar.server.jobs import Planner
from lahar.server.live_page import LivePage
from lahar.server.routes import application


async def serve_http(
    scheduler: Scheduler, model: Model, config: SchedulerConfig, log: Logger, *, must_load: bool
) -> None:
    """Runs until it is cancelled. Requests get 503 until the model is loaded.

    With `must_load`, a first load that fails is an error, and not a reason to wait for workers.
    """
    engine = Engine(model, config)
    live = LivePage(engine, scheduler.timings, config.api_key)
    allow_many_connections()
    with listening(config.host, config.port) as listener, sole_error():
        log.info(f"the API is at {url_of(listener)}/v1, and the live page at {url_of(listener)}/")
        async with connect_async(scheduler.address) as client, trio.open_nursery() as nursery:
            nursery.start_soon(partial(engine.keep_loaded, scheduler, log, must_load=must_load))
            planner = await trio.to_thread.run_sync(Planner, model, abandon_on_cancel=True)
            app = application(engine, planner, live, client, log)
            await serve_connections(Gate(app, config), listener, log)
