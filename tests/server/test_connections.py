"""Timeouts, on a clock that the test moves."""

from contextlib import asynccontextmanager

import trio
import trio.testing

from lahar.protocol.logs import stderr_logger
from lahar.scheduler.config import SchedulerConfig
from lahar.server.connections import (
    IDLE_TIMEOUT_S,
    STALL_TIMEOUT_S,
    serve_connections,
)
from lahar.server.gate import BODY_TIMEOUT_S, Gate
from lahar.server.hosting import listening

HEAD = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


class Firehose:
    is_running = False

    async def __call__(self, scope, receive, send):
        self.is_running = True
        try:
            await send({"type": "http.response.start", "status": 200})
            while True:
                await send({"type": "http.response.body", "body": bytes(2**16), "more_body": True})
        finally:
            self.is_running = False


async def settle():
    await trio.testing.wait_all_tasks_blocked(0.3)


@asynccontextmanager
async def connected(app, request):
    """The server ends first, whatever its client is doing."""
    with listening("127.0.0.1", 0) as listener:
        client = await trio.open_tcp_stream(*listener.getsockname())
        async with client, trio.open_nursery() as nursery:
            gate = Gate(app, SchedulerConfig())
            nursery.start_soon(serve_connections, gate, listener, stderr_logger())
            await client.send_all(request)
            await settle()
            yield client
            nursery.cancel_scope.cancel()


async def test_a_client_that_stops_reading_is_dropped(mock_clock):
    async with connected(app := Firehose(), HEAD % 0):
        mock_clock.jump(STALL_TIMEOUT_S - 1)
        await settle()
        assert app.is_running
        mock_clock.jump(2)
        await settle()
        assert not app.is_running


async def test_a_stalled_client_does_not_hold_up_the_end(mock_clock):
    async with connected(app := Firehose(), HEAD % 0):
        assert app.is_running
    assert not app.is_running


async def test_a_body_that_never_ends_gets_408(mock_clock):
    async with connected(Firehose(), HEAD % 10 + b"half") as client:
        mock_clock.jump(BODY_TIMEOUT_S)
        assert (await client.receive_some()).startswith(b"HTTP/1.1 408")


async def test_an_oversized_body_is_refused_before_it_is_sent(mock_clock):
    async with connected(Firehose(), HEAD % 2**40) as client:
        assert (await client.receive_some()).startswith(b"HTTP/1.1 413")


async def test_headers_that_never_end_are_dropped(mock_clock):
    async with connected(Firehose(), HEAD[:20]) as client:
        mock_clock.jump(IDLE_TIMEOUT_S)
        assert await client.receive_some() == b""
