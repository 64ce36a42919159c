"""ZeroMQ sockets under trio, with no thread between them."""

import socket as system
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import trio
import zmq
from zmq.utils.monitor import parse_monitor_message

from lahar.protocol.addresses import local_address
from lahar.protocol.codec import MAX_FRAME_BYTES, Frame, decode, encode
from lahar.protocol.errors import LaharError
from lahar.protocol.messages import Message

MAX_QUEUED_MESSAGES = 20_000

_RECONNECT_MS = 20
_POLLIN = int(zmq.POLLIN)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)


class PeerGone(LaharError):
    """The peer has disconnected, or has stopped reading."""


class PeerStalled(PeerGone):
    """The peer is still connected, but its queue is full."""


class Socket:
    """Any task may send, and sending never blocks. One task at a time may receive."""

    def __init__(self, raw: zmq.Socket[bytes]) -> None:
        self._raw = raw
        self._waiting = trio.CancelScope()

    @classmethod
    def open(cls, kind: zmq.SocketType) -> Self:
        raw: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        raw.linger = 0
        raw.sndhwm = MAX_QUEUED_MESSAGES
        raw.maxmsgsize = MAX_FRAME_BYTES
        raw.reconnect_ivl = _RECONNECT_MS
        if kind == zmq.ROUTER:
            raw.router_mandatory = True
        return cls(raw)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._raw.close()

    def bind(self, address: str) -> str:
        """Returns the address with the port filled in, if it was 0."""
        address = local_address(address)
        try:
            _refuse_if_taken(address)
            self._raw.bind(address)
        except (zmq.ZMQError, OSError) as error:
            raise LaharError(f"cannot listen on {address}: {error.strerror}") from None
        return self._raw.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, address: str) -> None:
        try:
            self._raw.connect(local_address(address))
        except zmq.ZMQError as error:
            raise LaharError(f"cannot connect to {address}: {error.strerror}") from None

    @contextmanager
    def monitored(self) -> Iterator["Monitor"]:
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with Socket(self._raw.get_monitor_socket(events)) as source:
            try:
                yield Monitor(source)
            finally:
                self._raw.disable_monitor()

    def send(self, message: Message, to: bytes | None = None) -> None:
        self.send_frames(encode(message) if to is None else [to, *encode(message)])

    def send_frames(self, frames: Sequence[Frame]) -> None:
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
    """Follows the connection of a socket that has one peer."""

    def __init__(self, source: Socket) -> None:
        self._source = source

    async def connected(self) -> None:
        await self._wait_for(zmq.EVENT_HANDSHAKE_SUCCEEDED)

    async def disconnected(self) -> None:
        await self._wait_for(zmq.EVENT_DISCONNECTED)

    async def _wait_for(self, event: int) -> None:
        while True:
            frames = await self._source.receive_frames()
            if parse_monitor_message([bytes(frame) for frame in frames])["event"] == event:
                return


def _refuse_if_taken(address: str) -> None:
    """ZeroMQ deletes whatever is at an ipc path, be it a live socket or a user's file."""
    if not address.startswith("ipc://"):
        return
    path = Path(address.removeprefix("ipc://"))
    if not path.exists():
        return
    with system.socket(system.AF_UNIX) as probe:
        if not path.is_socket() or probe.connect_ex(str(path)) == 0:
            raise OSError(0, "the path is in use")
