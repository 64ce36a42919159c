"""A client's connection: matches replies to requests, and serves weights to workers."""

import itertools
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import trio

from lahar.protocol import messages as m
from lahar.protocol.dialling import dial
from lahar.protocol.errors import GraphError, LaharError, ModelError, sole_error
from lahar.protocol.keys import Key
from lahar.protocol.scattered import WeightReader
from lahar.protocol.sockets import Monitor, PeerGone, Socket
from lahar.protocol.timing import TimingEvent

Answer: TypeAlias = m.Reply | m.Committed


@dataclass(eq=False)
class LoadedGraph:
    """What the link keeps for a graph that is loading or loaded."""

    reader: WeightReader
    on_timing: Callable[[TimingEvent], object] | None
    program: int | None = None
    lost: str | None = None
    interrupted: str | None = None
    on_moved: Callable[[m.Moved], object] | None = None
    exchanges: set["Exchange"] = field(default_factory=set)

    @property
    def awaits_weights(self) -> bool:
        return self.program is None or self.interrupted is not None


class Exchange:
    """One request and its answers."""

    def __init__(self, link: "Link", request: int, held: LoadedGraph | None) -> None:
        self.request = request
        self.received = 0
        self._link = link
        self._held = held
        # The scheduler sends no more than the request asked for.
        self._sender, self._answers = trio.open_memory_channel[Answer | LaharError](math.inf)
        self._is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=failure is not None)

    def deliver(self, answer: Answer | LaharError) -> None:
        self._sender.send_nowait(answer)

    async def answer(self) -> Answer:
        answer = await self._answers.receive()
        if isinstance(answer, LaharError):
            self.close(cancel=False)
            self.deliver(answer)
            raise answer
        return answer

    def close(self, *, cancel: bool) -> None:
        if self._is_open:
            self._is_open = False
            self._link.exchanges.pop(self.request)
            if self._held:
                self._held.exchanges.discard(self)
            if cancel:
                self._link.notify(m.Cancel(request=self.request))


class Link:
    def __init__(self, socket: Socket) -> None:
        self.exchanges: dict[int, Exchange] = {}
        self.graphs: dict[int, LoadedGraph] = {}
        """By the number of the request that loaded each."""
        self._socket = socket
        self._numbers = itertools.count()
        self._broken: str | None = None

    def ask(self, build: Callable[[int], m.Request], held: LoadedGraph | None = None) -> Exchange:
        """Sends the request that `build` makes from a fresh number."""
        if reason := self._broken or (held and held.lost):
            raise LaharError(reason)
        request = build(next(self._numbers))
        self._socket.send(request)
        exchange = self.exchanges[request.request] = Exchange(self, request.request, held)
        if held:
            held.exchanges.add(exchange)
        return exchange

    def why_lost(self, held: LoadedGraph) -> str | None:
        return self._broken or held.lost

    def notify(self, message: m.Message) -> None:
        if not self._broken:
            with suppress(PeerGone):
                self._socket.send(message)

    def lose(self, request: int, reason: str, kind: type[LaharError] = LaharError) -> None:
        if held := self.graphs.pop(request, None):
            held.lost = reason
            for exchange in held.exchanges:
                exchange.deliver(kind(reason))

    def break_off(self, reason: str) -> None:
        self._broken = self._broken or reason
        for exchange in self.exchanges.values():
            exchange.deliver(LaharError(self._broken))

    async def listen(self) -> None:
        while True:
            match message := await self._socket.receive():
                case m.Tokens():
                    for item in message.items:
                        self._deliver(item.request, item)
                case m.Timed():
                    for held in self.graphs.values():
                        if held.program == message.event.program and held.on_timing:
                            held.on_timing(message.event)
                            break
                case m.Loaded() if message.request in self.graphs:
                    self._loaded(self.graphs[message.request], message)
                case m.Reply():
                    self._deliver(message.request, message)
                case m.Failed(request=None):
                    self.break_off(message.reason)
                case m.Failed(request=int(request)):
                    kind = GraphError if message.blames_graph else LaharError
                    self._deliver(request, kind(message.reason))
                case m.Lost():
                    self.lose(message.request, message.reason)
                case m.Interrupted() if message.request in self.graphs:
                    self.graphs[message.request].interrupted = message.reason
                case m.Moved() if message.request in self.graphs:
                    self._moved(self.graphs[message.request], message)
                case m.WantWeight():
                    self._send_weight(message)

    async def watch(self, connection: Monitor, address: str) -> None:
        await connection.disconnected()
        self.break_off(f"lost the connection to the scheduler at {address}")

    def _deliver(self, request: int, answer: Answer | LaharError) -> None:
        if exchange := self.exchanges.get(request):
            exchange.received += not isinstance(answer, LaharError)
            exchange.deliver(answer)

    def _loaded(self, held: LoadedGraph, loaded: m.Loaded) -> None:
        """Here, since the next message may already be one of its timing events."""
        held.program = loaded.placed.program
        if held.on_timing:
            held.on_timing(loaded.placed)
            for event in loaded.recorded:
                held.on_timing(event)
        self._deliver(loaded.request, loaded)

    def _moved(self, held: LoadedGraph, moved: m.Moved) -> None:
        held.interrupted = None
        if held.on_moved:
            held.on_moved(moved)
        if held.on_timing:
            held.on_timing(moved.placed)

    def _send_weight(self, want: m.WantWeight) -> None:
        """Any graph with that hash will do. If none can give it, those that wait for it fail."""
        errors = {}
        for request, graph in self.graphs.items():
            if want.sha256 in graph.reader.weights:
                try:
                    data = graph.reader.read(want.sha256, want.offset, want.size)
                except ModelError as error:
                    errors[request] = str(error)
                else:
                    self.notify(m.WeightData(epoch=want.epoch, stage=want.stage, data=data))
                    return
        waiting = [request for request in errors if self.graphs[request].awaits_weights]
        for request in waiting or errors:
            self.notify(m.Cancel(request=request))
            self.lose(request, errors[request], ModelError)


@asynccontextmanager
async def open_link(address: str, key: Key | None, timeout_s: float) -> AsyncIterator[Link]:
    with trio.move_on_after(timeout_s) as waiting:
        connection = await dial(address, key)
    if waiting.cancelled_caught:
        raise LaharError(
            f"no scheduler answered at {address} within {timeout_s:g} s; start one with `lahar up`"
        )
    with connection, sole_error():
        link = Link(connection.socket)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(link.listen)
                nursery.start_soon(link.watch, connection.monitor, address)
                yield link
                nursery.cancel_scope.cancel()
        finally:
            link.break_off("the client is closed")
