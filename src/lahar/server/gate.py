"""What every request passes before its route: the check of access, and the limits on its body."""

from dataclasses import dataclass

import trio
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lahar.scheduler.config import SchedulerConfig
from lahar.server.access import check_access
from lahar.server.errors import ApiError

MAX_BODY_BYTES = 8 * 2**20
BODY_TIMEOUT_S = 60
MAX_HELD_BYTES = 128 * 2**20
"""Of all the bodies that are arriving, or that wait to be read."""

# So that large bodies cannot keep ordinary requests out.
_UNCOUNTED_BYTES = 2**16


@dataclass
class _Tally:
    bytes: int = 0


class Body:
    """A request's bytes. They count toward `MAX_HELD_BYTES` until they are taken."""

    def __init__(self, held: _Tally) -> None:
        self._held = held
        self._data = bytearray()

    def add(self, more: bytes) -> None:
        size = len(self._data) + len(more)
        if size > MAX_BODY_BYTES:
            raise _too_large()
        if size > _UNCOUNTED_BYTES and self._held.bytes + len(more) > MAX_HELD_BYTES:
            raise ApiError(
                f"the bodies that wait are at their limit of {MAX_HELD_BYTES >> 20} MiB; "
                "try again later",
                status=503,
                code="queue_full",
            )
        self._data += more
        self._held.bytes += len(more)

    def take(self) -> bytearray:
        data, self._data = self._data, bytearray()
        self._held.bytes -= len(data)
        return data


class Gate:
    """Gives `app` the whole `Body` as `scope["body"]`, and cancels it if the client leaves."""

    def __init__(self, app: ASGIApp, config: SchedulerConfig) -> None:
        self._app = app
        self._config = config
        self._tally = _Tally()
        self._entrance: ASGIApp = self._admit
        if config.cors_origins:
            self._entrance = CORSMiddleware(
                self._admit,
                allow_origins=config.cors_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        exchange = _Exchange(send, body := Body(self._tally))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(exchange.listen, receive, nursery.cancel_scope)
                scope = {**scope, "body": body, "exchange": exchange}
                await self._entrance(scope, receive, exchange.send)
                nursery.cancel_scope.cancel()
        finally:
            body.take()
        return None

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: _Exchange = scope["exchange"]
        try:
            headers = Headers(scope=scope)
            check_access(self._config, scope["path"], headers)
            await exchange.wait_for_body(int(headers.get("content-length", 0)))
        except ApiError as error:
            await exchange.refuse(error, scope["path"], send)
        else:
            await self._app(scope, receive, send)


class _Exchange:
    """Reads all that a client sends, wanted or not: hypercorn hangs if its queue is left full."""

    def __init__(self, send: Send, body: Body) -> None:
        self._send = send
        self._body = body
        self._refusal: ApiError | None = None
        self._is_decided = trio.Event()
        self._is_received = trio.Event()
        self._is_answered = False

    async def listen(self, receive: Receive, work: trio.CancelScope) -> None:
        while (message := await receive())["type"] == "http.request":
            try:
                self._body.add(b"" if self._refusal else message["body"])
            except ApiError as error:
                self._refusal = error
                self._is_decided.set()
            if not message["more_body"]:
                self._is_decided.set()
                self._is_received.set()
        # Hypercorn also reports a disconnect while it readies the connection for the next request.
        if not self._is_answered:
            work.cancel()

    async def wait_for_body(self, declared_bytes: int) -> None:
        if declared_bytes > MAX_BODY_BYTES:
            raise _too_large()
        with trio.move_on_after(BODY_TIMEOUT_S) as waiting:
            await self._is_decided.wait()
        if waiting.cancelled_caught:
            raise ApiError(f"the body took over the limit of {BODY_TIMEOUT_S} s", status=408)
        if self._refusal:
            raise self._refusal

    async def send(self, message: Message) -> None:
        self._is_answered = "body" in message and not message.get("more_body")
        await self._send(message)

    async def refuse(self, error: ApiError, path: str, send: Send) -> None:
        self._refusal = error
        self._body.take()
        response = error.response(path)
        start = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Closing on a client that is still sending resets the connection, and loses the answer.
        with trio.move_on_after(BODY_TIMEOUT_S):
            await self._is_received.wait()
        await send({"type": "http.response.body", "body": b""})


def _too_large() -> ApiError:
    return ApiError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)
