"""Calls a listener until it answers, and tells a refusal from an absence."""

import math
from contextlib import ExitStack, suppress
from typing import Self

import trio
import zmq

from lahar.protocol.addresses import endpoint
from lahar.protocol.errors import LaharError
from lahar.protocol.ipc import needs_signpost
from lahar.protocol.keys import HOW_TO_GIVE, Key
from lahar.protocol.sockets import DEFAULT_PATIENCE_S, Socket

# One failed handshake may be a listener that was just ending.
_REFUSALS = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0
_GREETING_S = 3
# A listener that starts again puts up another signpost, so it is read anew.
_SIGNPOST_S = 1
# The start of a ZMTP 3.1 greeting (RFC 37). The other end answers with its own, whole.
_HELLO = b"\xff" + bytes(8) + b"\x7f\x03\x01"
_MECHANISM = slice(12, 32)


class Refused(LaharError):
    """The listener's key is not the caller's."""


class Connection:
    """A DEALER socket that has one peer."""

    def __init__(self, key: Key | None, patience_s: float) -> None:
        with ExitStack() as stack:
            self.socket = stack.enter_context(Socket.open(zmq.DEALER, key, patience_s))
            self.monitor = stack.enter_context(self.socket.monitored())
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


async def dial(address: str, key: Key | None, patience_s: float = DEFAULT_PATIENCE_S) -> Connection:
    """Waits for as long as nobody listens there."""
    refusals, pause_s = 0, _FIRST_PAUSE_S
    while True:
        with ExitStack() as stack:
            connection = stack.enter_context(Connection(key, patience_s))
            connection.socket.connect(address)
            with trio.move_on_after(_SIGNPOST_S + pause_s if needs_signpost(address) else math.inf):
                if await connection.monitor.handshake():
                    stack.pop_all()
                    return connection
        reason = _why_refused(await _mechanism_at(address), key)
        refusals = refusals + 1 if reason else 0
        if refusals == _REFUSALS:
            raise Refused(f"{address} refused the connection: {reason}")
        await trio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _why_refused(mechanism: bytes, key: Key | None) -> str | None:
    if mechanism == b"CURVE":
        return f"{'its key is not this one' if key else 'it needs a key'}; {HOW_TO_GIVE}"
    if mechanism == b"NULL" and key:
        return "it has no key, and this end has one; give it the key too, or leave that out here"
    return None


async def _mechanism_at(address: str) -> bytes:
    """A listener says nothing to a caller that it refuses, but its greeting is in the clear."""
    greeting = b""
    if target := endpoint(address):
        with trio.move_on_after(_GREETING_S), suppress(OSError, trio.BrokenResourceError):
            async with await trio.open_tcp_stream(*target) as stream:
                await stream.send_all(_HELLO)
                while len(greeting) < _MECHANISM.stop and (more := await stream.receive_some(64)):
                    greeting += more
    return greeting[_MECHANISM].rstrip(b"\0")
