"""A worker's links to other workers. Messages on them may overtake one another."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Self

import trio
import zmq

from lahar.protocol import messages as m
from lahar.protocol.codec import Frame, MalformedMessage, decode, encode
from lahar.protocol.logs import Logger
from lahar.protocol.sockets import Socket
from lahar.worker.shortcut import Shortcut

Deliver = Callable[[m.StageMessage], None]


class Peers:
    def __init__(self, listen: str, log: Logger) -> None:
        self._log = log
        self._outgoing: dict[str, Socket] = {}
        with ExitStack() as stack:
            self._inbox = stack.enter_context(Socket.open(zmq.PULL))
            self.address = self._inbox.bind(listen)
            self._shortcut = stack.enter_context(Shortcut(self.address))
            stack.callback(self.keep_only, ())
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def send(self, address: str, message: m.StageMessage) -> None:
        frames = encode(message)
        if len(frames) == 1 and self._shortcut.send(address, frames[0]):
            return
        if address not in self._outgoing:
            self._outgoing[address] = Socket.open(zmq.PUSH)
            self._outgoing[address].connect(address)
        self._outgoing[address].send_frames(frames)

    def keep_only(self, addresses: Collection[str]) -> None:
        """A socket would call a dead worker's address for ever, and another may take that over."""
        for address in self._outgoing.keys() - addresses:
            self._outgoing.pop(address).close()

    def poll(self, deliver: Deliver) -> None:
        """Delivers a message if one has arrived, sooner than `listen` would."""
        if frame := self._shortcut.poll():
            self._accept([frame], deliver)
        elif frames := self._inbox.poll():
            self._accept(frames, deliver)

    async def listen(self, deliver: Deliver) -> None:
        async def on_shortcut() -> None:
            while True:
                self._accept([await self._shortcut.receive()], deliver)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(on_shortcut)
            while True:
                self._accept(await self._inbox.receive_frames(), deliver)

    def _accept(self, frames: Sequence[Frame], deliver: Deliver) -> None:
        try:
            message = decode(frames)
        except MalformedMessage as error:
            self._log.warning("dropped a message", reason=str(error))
            return
        if isinstance(message, m.Activations | m.Sampled):
            deliver(message)
        else:
            self._log.warning("dropped a message", reason=f"unexpected {type(message).__name__}")
