"""What every request passes before its route: the check of access, and the limits on its body."""

import trio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lahar.scheduler.config import SchedulerConfig
from lahar.server.access import check_access
from lahar.server.errors import ApiError

MAX_BODY_BYTES = 8 * 2**20
BODY_TIMEOUT_S = 60


class Gate:
    """Gives `app` the whole body as `scope["body"]`, and cancels it if the client leaves."""

    def __init__(self, app: ASGIApp, config: SchedulerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        exchange = _Exchange(send)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(exchange.listen, receive, nursery.cancel_scope)
            try:
                headers = Headers(scope=scope)
                check_access(self._config, scope["path"], headers)
                scope["body"] = await exchange.body(int(headers.get("content-length", 0)))
            except ApiError as error:
                await exchange.refuse(error)
            else:
                await self._app(scope, receive, exchange.send)
            nursery.cancel_scope.cancel()
        return None


class _Exchange:
    """Reads all that a client sends, wanted or not: hypercorn hangs if its queue is left full."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._body: bytearray | None = bytearray()
        """None once it is refused."""
        self._is_decided = trio.Event()
        self._is_received = trio.Event()
        self._is_answered = False

    async def listen(self, receive: Receive, work: trio.CancelScope) -> None:
        while (message := await receive())["type"] == "http.request":
            if self._body is not None:
                self._body += message["body"]
                if len(self._body) > MAX_BODY_BYTES:
                    self._body = None
                    self._is_decided.set()
            if not message["more_body"]:
                self._is_decided.set()
                self._is_received.set()
        # Hypercorn also reports a disconnect while it readies the connection for the next request.
        if not self._is_answered:
            work.cancel()

    async def body(self, declared_bytes: int) -> bytes:
        if declared_bytes <= MAX_BODY_BYTES:
            with trio.move_on_after(BODY_TIMEOUT_S) as waiting:
                await self._is_decided.wait()
            if waiting.cancelled_caught:
                raise ApiError(f"the body took over the limit of {BODY_TIMEOUT_S} s", status=408)
            if self._body is not None:
                return bytes(self._body)
        raise ApiError(
            f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413
        )

    async def send(self, message: Message) -> None:
        self._is_answered = "body" in message and not message.get("more_body")
        await self._send(message)

    async def refuse(self, error: ApiError) -> None:
        self._body = None
        response = error.response()
        start = {"status": response.status_code, "headers": response.raw_headers}
        await self.send({"type": "http.response.start", **start})
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Closing on a client that is still sending resets the connection, and loses the answer.
        with trio.move_on_after(BODY_TIMEOUT_S):
            await self._is_received.wait()
        await self.send({"type": "http.response.body", "body": b""})
