"""The scheduler's side of serving: it keeps the model loaded, and a front end running."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from lahar.models import Model
from lahar.protocol.client.arrays import weight_bytes
from lahar.protocol.client.asynchronous import AsyncProgram, ServiceClient, connect_service
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.graph import Graph
from lahar.protocol.graph.signatures import MAX_TOP_LOGPROBS
from lahar.protocol.logs import Logger
from lahar.protocol.restarts import keep_running
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler
from lahar.server.launch import FrontEndLaunch, ModelCard

BEAT_S = 0.5
_STARTING_BEATS = 240
_ENDING_S = 2
_POLL_S, _RETRY_S = 0.1, 1
_LONGEST_RESTART_PAUSE_S = 2
# A front end forks, so it must start no threads.
_NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


async def host(
    scheduler: Scheduler, model: Model, config: SchedulerConfig, log: Logger, *, must_load: bool
) -> None:
    """Runs until it is cancelled. Requests get 503 until the model is loaded.

    With `must_load`, a first load that fails is an error, and not a reason to wait for workers.
    """
    scheduler.why_unserved = "the served model is still loading"
    with listening(config.host, config.port) as listener, sole_error():
        log.info(f"the API is at {_url_of(listener)}/v1, and the live page at {_url_of(listener)}/")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_keep_loaded, scheduler, model, config, log, must_load)

            def launch() -> bytes:
                key = scheduler.key.text if scheduler.key else None
                card, address = ModelCard.of(model), scheduler.address
                return pickle.dumps(FrontEndLaunch(card, config, address, key, listener.fileno()))

            pickled = await trio.to_thread.run_sync(launch, abandon_on_cancel=True)
            run = partial(_run_front_end, pickled, listener, config.worker_timeout_s)
            await keep_running(run, None, log, "the front end", _LONGEST_RESTART_PAUSE_S)


@contextmanager
def listening(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise LaharError(
            f"cannot listen on {host} port {port}: {reason}; choose another host or port"
        ) from None
    with listener:
        yield listener


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _run_front_end(launch: bytes, listener: socket.socket, timeout_s: float) -> str:
    """Returns why it ended. It ends by itself when its stdin closes, however this process does."""
    process = await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", "lahar.server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[listener.fileno()],
        env=os.environ | _NO_THREADS,
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    try:
        with trio.move_on_after(_STARTING_BEATS * BEAT_S), suppress(trio.BrokenResourceError):
            await process.stdin.send_all(launch)
        if await _falls_silent(process.stdout, timeout_s):
            return f"it was silent for {timeout_s:g} s"
        return f"its status was {await process.wait()}"
    finally:
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            with trio.move_on_after(_ENDING_S):
                await process.wait()
            process.kill()
            await process.wait()
            await process.stdout.aclose()


async def _falls_silent(beats: trio.abc.ReceiveStream, timeout_s: float) -> bool:
    """False if it ends. Missed beats are counted, so a suspended machine blames nobody."""
    spare = float(_STARTING_BEATS)
    while (spare := spare - 1) >= 0:
        with trio.move_on_after(BEAT_S):
            if not await beats.receive_some():
                return False
            spare = timeout_s / BEAT_S + 1
    return True


async def _keep_loaded(
    scheduler: Scheduler, model: Model, config: SchedulerConfig, log: Logger, must_load: bool
) -> None:
    """Loads the model again whenever it is lost."""
    logged = None
    while True:
        try:
            async with connect_service(scheduler.address) as client:
                program = await load_served(scheduler, client, model, config)
                must_load, logged = False, None
                log.info("serving", model=model.name, context=program.context)
                while not (trouble := program.lost):  # noqa: ASYNC110 (it has no such event)
                    await trio.sleep(_POLL_S)
        except LaharError as error:
            if must_load:
                raise
            trouble = str(error)
        if trouble != logged:
            log.warning("the model is not loaded; trying again", reason=trouble)
        scheduler.why_unserved = logged = trouble
        await trio.sleep(_RETRY_S)


async def load_served(
    scheduler: Scheduler, client: ServiceClient, model: Model, config: SchedulerConfig
) -> AsyncProgram:
    """Without a `context`, a sequence may be as long as the model and the KV pool allow."""
    graph = await trio.to_thread.run_sync(_with_logprobs, model, abandon_on_cancel=True)
    scheduler.library.weights |= weight_bytes(graph, model.weights)
    return await client.serve(
        graph,
        model.weights,
        context=config.context or model.context_length,
        is_context_fixed=config.context is not None,
        sequences=config.sequences,
        kv_tokens=config.kv_tokens,
    )


def _with_logprobs(model: Model) -> Graph:
    graph, count = model.graph.copy(), min(MAX_TOP_LOGPROBS, model.vocabulary_size)
    graph.output(graph.apply("top_logprobs", "logits", "next_token", name="logprobs", count=count))
    return graph
