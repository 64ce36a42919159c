"""ZeroMQ sockets under trio, with no thread between them."""

import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

import trio
import zmq
from zmq.utils.monitor import parse_monitor_message

from lahar.protocol import curve, ipc, system
from lahar.protocol.addresses import Endpoint, endpoint, is_local, normalised
from lahar.protocol.codec import MAX_FRAME_BYTES, Frame, decode, encode
from lahar.protocol.errors import LaharError
from lahar.protocol.keys import HOW_TO_GIVE, Key
from lahar.protocol.messages import Message
from lahar.protocol.silence import break_if_silent

MAX_QUEUED_MESSAGES = 20_000
DEFAULT_PATIENCE_S = 30.0

_LONGEST_PATIENCE_S = 3600
_MAX_UNREAD_MESSAGES = 32
_CURVE_BYTES = 33
_RECONNECT_MS, _LONGEST_RECONNECT_MS = 20, 250
_CONNECT_MS, _HANDSHAKE_MS = 3000, 10_000
_OPENED = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED
_POLLIN = int(zmq.POLLIN)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)


class PeerGone(LaharError):
    """The peer has disconnected, or has stopped reading."""


class PeerStalled(PeerGone):
    """The peer is still connected, but its queue is full."""


class Socket:
    """Any task may send, and sending never blocks. One task at a time may receive.

    With a key, its TCP links are encrypted, and both their ends must have that key. Without one,
    they cannot leave the machine. File permissions alone guard ipc links.
    """

    def __init__(
        self,
        raw: zmq.Socket[bytes],
        key: Key | None = None,
        owned: ExitStack | None = None,
        patience_s: float = DEFAULT_PATIENCE_S,
        admitted: list[Key] | None = None,
    ) -> None:
        self._raw = raw
        self._key = key
        self._waiting = trio.CancelScope()
        self._owned = owned or ExitStack()
        self._patience_s = patience_s
        self._admitted = [] if admitted is None else admitted

    @classmethod
    def open(
        cls, kind: zmq.SocketType, key: Key | None = None, patience_s: float = DEFAULT_PATIENCE_S
    ) -> Self:
        """A TCP link with a key breaks once the other machine has been silent for `patience_s`.

        Keepalives see to that while the link is idle, and a `Monitor` while data waits on it.
        """
        owned = ExitStack()
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        admitted = [key] if key else []
        if kind == zmq.ROUTER and (key or not system.HAS_UNIX_SOCKETS):
            context = owned.enter_context(curve.guarded_context(admitted))
        raw: zmq.Socket[bytes] = context.socket(kind)
        raw.linger = 0
        raw.sndhwm = MAX_QUEUED_MESSAGES
        raw.maxmsgsize = MAX_FRAME_BYTES + _CURVE_BYTES
        raw.reconnect_ivl, raw.reconnect_ivl_max = _RECONNECT_MS, _LONGEST_RECONNECT_MS
        raw.connect_timeout, raw.handshake_ivl = _CONNECT_MS, _HANDSHAKE_MS
        if key:
            patience_s = min(patience_s, _LONGEST_PATIENCE_S)
            raw.tcp_keepalive, raw.tcp_keepalive_cnt = 1, 3
            raw.tcp_keepalive_idle = raw.tcp_keepalive_intvl = max(1, round(patience_s / 4))
        if kind == zmq.ROUTER:
            raw.router_mandatory = True
            raw.rcvhwm = _MAX_UNREAD_MESSAGES
        return cls(raw, key, owned, patience_s, admitted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._raw.close()
        self._owned.close()

    def bind(self, address: str) -> str:
        """Returns the address with the port filled in, if it was 0. Bind ipc addresses first."""
        require_key(address := normalised(address), self._key)
        try:
            if where := endpoint(address):
                return self._bind(_resolved(where), self._key)
            ipc.refuse_if_taken(path := ipc.path_of(address))
            if system.HAS_UNIX_SOCKETS:
                self._raw.bind(address)
            else:
                self._admitted.append(key := Key.generate())
                ipc.Signpost(self._bind(Endpoint("127.0.0.1", 0), key), key).put(path)
                self._owned.callback(ipc.remove, path)
        except (zmq.ZMQError, OSError) as error:
            raise LaharError(f"cannot listen on {address}: {error.strerror}") from None
        return address

    def connect(self, address: str) -> None:
        """It goes on trying until somebody listens, unless the address needs a signpost."""
        require_key(address := normalised(address), key := self._key)
        if ipc.needs_signpost(address):
            if not (signpost := ipc.Signpost.at(ipc.path_of(address))):
                return
            address, key = signpost
        if where := endpoint(address):
            self._raw.ipv6 = where.is_ipv6
            if key:
                curve.as_caller(self._raw, key)
        try:
            self._raw.connect(address)
        except zmq.ZMQError as error:
            raise LaharError(f"cannot connect to {address}: {error.strerror}") from None

    def _bind(self, where: Endpoint, key: Key | None) -> str:
        self._raw.ipv6 = where.is_ipv6
        curve.as_listener(self._raw, key)
        self._raw.bind(str(where))
        return self._raw.getsockopt_string(zmq.LAST_ENDPOINT)

    @contextmanager
    def monitored(self) -> Iterator["Monitor"]:
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _OPENED
        with Socket(self._raw.get_monitor_socket(events)) as source:
            try:
                yield Monitor(source, self._patience_s if self._key else None)
            finally:
                self._raw.disable_monitor()

    def send(self, message: Message, to: bytes | None = None) -> None:
        self.send_frames(encode(message) if to is None else [to, *encode(message)])

    def send_frames(self, frames: Sequence[Frame | zmq.Frame]) -> None:
        try:
            for frame in frames[:-1]:
                self._raw.send(frame, _MORE, copy=False)
            self._raw.send(frames[-1], zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            if error.errno == zmq.EAGAIN:
                raise PeerStalled("the peer has stopped reading") from None
            if error.errno == zmq.EHOSTUNREACH:
                raise PeerGone("the peer has disconnected") from None
            raise
        finally:
            self._wake_receiver()

    def poll(self) -> list[Frame]:
        """The next message's frames, or none. Any task may call it."""
        if not self._is_readable():
            return []
        frames = self._take_frames()
        self._wake_receiver()
        return frames

    async def receive(self) -> Message:
        return decode(await self.receive_frames())

    async def receive_frames(self) -> list[Frame]:
        if self._is_readable():
            await trio.lowlevel.checkpoint()
        while not self._is_readable():
            with trio.CancelScope() as self._waiting:
                await trio.lowlevel.wait_readable(self._raw.fileno())
        return self._take_frames()

    def _wake_receiver(self) -> None:
        """The descriptor is edge-triggered, and any other call can swallow the edge."""
        if self._is_readable():
            self._waiting.cancel()

    def _take_frames(self) -> list[Frame]:
        frames = [self._raw.recv(zmq.NOBLOCK, copy=False)]
        while frames[-1].more:
            frames.append(self._raw.recv(zmq.NOBLOCK, copy=False))
        return [frame.buffer for frame in frames]

    def _is_readable(self) -> bool:
        return bool(int(self._raw.get(zmq.EVENTS)) & _POLLIN)


class Monitor:
    """Follows a socket's connections. While it is awaited, it breaks those that fall silent."""

    def __init__(self, source: Socket, patience_s: float | None) -> None:
        self._source = source
        self._patience_s = patience_s or math.inf
        self._descriptors: set[int] = set()
        self._next_check_s = 0.0

    async def handshake(self) -> bool:
        """Waits for the listener, and tells whether it took the connection."""
        return await self._next_event() == zmq.EVENT_HANDSHAKE_SUCCEEDED

    async def disconnected(self) -> None:
        while await self._next_event() != zmq.EVENT_DISCONNECTED:
            pass

    async def drop_silent_peers(self) -> None:
        while True:
            await self._next_event()

    async def _next_event(self) -> int:
        while True:
            with trio.move_on_at(self._next_check_s) as waiting:
                frames = await self._source.receive_frames()
            if waiting.cancelled_caught:
                self._next_check_s = trio.current_time() + self._patience_s / 4
                for descriptor in self._descriptors:
                    break_if_silent(descriptor, self._patience_s)
                continue
            event = parse_monitor_message([bytes(frame) for frame in frames])
            if event["event"] & _OPENED:
                self._descriptors.add(event["value"])
                continue
            if event["event"] == zmq.EVENT_DISCONNECTED:
                self._descriptors.discard(event["value"])
            return int(event["event"])


def require_key(address: str, key: Key | None) -> None:
    if not (key or is_local(address)):
        raise LaharError(
            f"{address!r} is not on loopback, so it needs a key; make one with `lahar keygen`, "
            f"and {HOW_TO_GIVE}"
        )


def _resolved(where: Endpoint) -> Endpoint:
    """ZeroMQ would take a host name for the name of an interface."""
    return where if where.is_ipv6 else where._replace(host=socket.gethostbyname(where.host))
