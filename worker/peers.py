"""A worker's links to other workers. Messages on them may overtake one another."""

import secrets
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Self

import trio
import zmq

from lahar.protocol import messages as m
from lahar.protocol import system
from lahar.protocol.codec import Frame, MalformedMessage, decode, encode
from lahar.protocol.dialling import Connection, Refused, dial
from lahar.protocol.errors import LaharError
from lahar.protocol.interfaces import reachable_at
from lahar.protocol.keys import Key
from lahar.protocol.logs import Logger, Throttled
from lahar.protocol.shortcut import Shortcut
from lahar.protocol.sockets import PeerGone, Socket

Deliver = Callable[[m.StageMessage], None]
Send = Callable[[str, m.StageMessage], None]

# No ZeroMQ peer has this identity.
_BY_SHORTCUT = b""


class LinkError(LaharError):
    def __init__(self, address: str) -> None:
        super().__init__(f"the link to {address} broke")
        self.address = address


class Peers:
    """`listen` may have an ipc address, for this machine, before a TCP one."""

    def __init__(
        self,
        listen: Sequence[str],
        log: Logger,
        key: Key | None = None,
        advertise: str | None = None,
    ) -> None:
        self.key = key
        self.incarnation = secrets.token_hex(8)
        self._warn = Throttled(log.warning)
        with ExitStack() as stack:
            self._inbox = stack.enter_context(Socket.open(zmq.ROUTER, key))
            self._bound = [self._inbox.bind(address) for address in listen]
            self._advertise = advertise
            self._shortcut = (
                stack.enter_context(Shortcut(self._bound[0])) if system.HAS_UNIX_SOCKETS else None
            )
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def addresses(self) -> list[str]:
        """Where others may reach it. A machine's interfaces can change."""
        *private, public = self._bound
        return [*private, *reachable_at(public, self._advertise)][: m.MAX_ADDRESSES]

    @asynccontextmanager
    async def linked(self, addresses: Collection[str], patience_s: float) -> AsyncIterator[Send]:
        """Raises `LinkError` as soon as a message to one of them may have been lost."""
        connections: dict[str, Connection] = {}

        def send(address: str, message: m.StageMessage) -> None:
            if not self.by_shortcut(address, frames := encode(message)):
                connections[address].socket.send_frames(frames)

        async def watch(address: str) -> None:
            await connections[address].monitor.disconnected()
            raise LinkError(address)

        with ExitStack() as stack:
            for address in addresses:
                with trio.move_on_after(patience_s), suppress(Refused):
                    connection = await dial(address, self.key, patience_s)
                    connections[address] = stack.enter_context(connection)
                if address not in connections:
                    raise LinkError(address)
            async with trio.open_nursery() as nursery:
                for address in addresses:
                    nursery.start_soon(watch, address)
                yield send
                nursery.cancel_scope.cancel()

    def by_shortcut(self, address: str, frames: Sequence[Frame]) -> bool:
        """Whether the message could be sent that way."""
        return bool(self._shortcut and self._shortcut.send(address, frames))

    def poll(self, deliver: Deliver) -> None:
        """Delivers a message if one has arrived, sooner than `listen` would."""
        if self._shortcut and (frame := self._shortcut.poll()):
            self._accept([_BY_SHORTCUT, frame], deliver)
        elif frames := self._inbox.poll():
            self._accept(frames, deliver)

    async def listen(self, deliver: Deliver) -> None:
        async def on_shortcut() -> None:
            while self._shortcut:
                self._accept([_BY_SHORTCUT, await self._shortcut.receive()], deliver)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(on_shortcut)
            while True:
                self._accept(await self._inbox.receive_frames(), deliver)

    def _accept(self, frames: Sequence[Frame], deliver: Deliver) -> None:
        try:
            message = decode(frames[1:])
        except MalformedMessage as error:
            self._warn("dropped a message", reason=str(error))
            return
        match message:
            case m.Activations() | m.Sampled():
                deliver(message)
            case m.Step() | m.Masks() if frames[0] == _BY_SHORTCUT:
                deliver(message)
            case m.Echo():
                with suppress(PeerGone):
                    self._inbox.send(m.Echoed(incarnation=self.incarnation), to=bytes(frames[0]))
            case _:
                self._warn("dropped a message", reason=f"unexpected {type(message).__name__}")
