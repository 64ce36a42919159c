"""The scheduler: one socket, on which workers register and clients load and run graphs."""

import itertools
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import TypeAlias

import trio
import zmq

from lahar.protocol import messages as m
from lahar.protocol.codec import MalformedMessage, decode
from lahar.protocol.errors import GraphError, LaharError, sole_error
from lahar.protocol.graph import Graph
from lahar.protocol.logs import Logger
from lahar.protocol.sockets import PeerGone, PeerStalled, Socket
from lahar.protocol.steps import pages_for
from lahar.scheduler.cluster.membership import Member, Membership
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.placement import place
from lahar.scheduler.planning.sizing import place_to_fit
from lahar.scheduler.reports.outlet import TimingOutlet
from lahar.scheduler.reports.units import counted
from lahar.scheduler.serving.library import Library
from lahar.scheduler.serving.program import Outlets, Program
from lahar.scheduler.serving.programs import Programs

MAX_GRAPHS_PER_CLIENT = 64

_TICK_SECONDS = 0.2
_STALLED = m.Failed(
    request=None, reason="the scheduler dropped this client, which had stopped reading"
)


_Loads: TypeAlias = dict[int, trio.CancelScope]
"""A client's graphs that wait for workers or are being planned, by request."""


@asynccontextmanager
async def open_scheduler(config: SchedulerConfig, log: Logger) -> AsyncIterator["Scheduler"]:
    with ExitStack() as stack, sole_error():
        socket = stack.enter_context(Socket.open(zmq.ROUTER))
        address = socket.bind(config.listen)
        timings = stack.enter_context(TimingOutlet(config.timing_log, log))
        async with trio.open_nursery() as nursery:
            scheduler = Scheduler(config, address, socket, nursery, log, timings)
            nursery.start_soon(scheduler.listen)
            nursery.start_soon(scheduler.watch_peers)
            log.info("listening", address=address)
            yield scheduler
            nursery.cancel_scope.cancel()


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        address: str,
        socket: Socket,
        nursery: trio.Nursery,
        log: Logger,
        timings: TimingOutlet,
    ) -> None:
        self.address = address
        self.library = Library()
        self.expected: set[str] = set()
        """The names of local workers that are still starting. Graphs wait for them."""
        self._config = config
        self._socket = socket
        self._nursery = nursery
        self._log = log
        self.timings = timings
        self._workers = Membership(config.worker_timeout_s)
        self._joined = trio.lowlevel.ParkingLot()
        self._clients: dict[bytes, _Loads] = {}
        self._programs = Programs()
        self._program_ids = itertools.count(1)
        self._planning = trio.Lock()
        self._gone: set[bytes] = set()
        self._farewells: dict[bytes, m.Message] = {}
        """For peers that were dropped with a full queue, and have yet to hear of it."""

    async def wait_for_expected(self) -> None:
        while self.expected:
            await self._joined.park()

    async def listen(self) -> None:
        while True:
            identity, *frames = await self._socket.receive_frames()
            peer, request = bytes(identity), None
            try:
                message = decode(frames)
                request = getattr(message, "request", None)
                self._handle(peer, message)
            except MalformedMessage as error:
                self._log.warning("refused a message", reason=str(error))
                self._refuse(peer, error.request, error)
            except Exception as error:
                self._refuse(peer, request, error)
            self._forget_gone()

    async def watch_peers(self) -> None:
        while True:
            await trio.sleep(_TICK_SECONDS)
            for peer in (*self._clients, *(worker.peer for worker in self._workers)):
                self._send(peer, m.Ping())
            for peer in list(self._farewells):
                self._send(peer, self._farewells.pop(peer))
            self._forget_gone()
            for worker in self._workers.tick(_TICK_SECONDS):
                self._send(worker.peer, m.Rejoin())
                self._lose_worker(worker, f"was silent for {self._config.worker_timeout_s:g} s")
            self.timings.flush()

    def _handle(self, peer: bytes, message: m.Message) -> None:
        match message:
            case m.WeightData():
                if (program := self._programs.get(message.epoch)) and program.owner == peer:
                    program.from_client(peer, message)
            case m.StageMessage():
                self._from_stage(peer, message)
            case m.RunStep() | m.Reset() | m.Generate() | m.Allow():
                self._programs.held_by(peer, message.program).from_client(peer, message)
            case m.Heartbeat():
                self._workers.beat(message)
            case m.Register():
                self._register(peer, message)
            case m.Load():
                self._start_load(peer, message)
            case m.Attach():
                if not (served := self._programs.served):
                    raise LaharError("this scheduler serves no model; start it with `lahar serve`")
                self._clients.setdefault(peer, {})
                served.attach(peer, message.request)
            case m.Cancel():
                if loading := self._clients.get(peer, {}).get(message.request):
                    loading.cancel()
                self._programs.cancel(peer, message)
            case m.GetStatus():
                cluster = self._programs.status([worker.registration for worker in self._workers])
                self._send(peer, m.Status(request=message.request, cluster=cluster))
            case _:
                raise LaharError(f"a scheduler does not take {type(message).__name__} messages")

    # Workers

    def _register(self, peer: bytes, registration: m.Register) -> None:
        # A worker that restarts quickly can be back before its absence was noticed.
        if namesake := self._workers.named(registration.name):
            self._send(namesake.peer, m.Ping())
            self._forget_gone()
        self._workers.join(peer, registration)
        self._log.info("worker joined", name=registration.name, device=registration.device.name)
        self.expected.discard(registration.name)
        self._joined.unpark_all()

    def _lose_worker(self, worker: Member, how: str) -> None:
        self._workers.leave(worker)
        self._log.warning(f"a worker {how}", name=worker.name)
        for program in self._programs:
            if any(stage.worker.name == worker.name for stage in program.placement.stages):
                self._fail(program, f"worker {worker.name!r} {how}")

    def _from_stage(self, peer: bytes, message: m.StageMessage) -> None:
        if not (program := self._programs.get(message.epoch)):
            return
        stages = program.placement.stages
        worker = (
            self._workers.named(stages[message.stage].worker.name)
            if message.stage < len(stages)
            else None
        )
        if worker is None or worker.peer != peer:
            raise LaharError("that stage is not on this worker")
        if isinstance(message, m.StageFailed):
            self._fail(program, f"worker {worker.name!r} failed: {message.reason}")
        else:
            program.from_stage(message)

    # Programs

    def _start_load(self, peer: bytes, load: m.Load) -> None:
        loads = self._clients.setdefault(peer, {})
        if (
            len(loads) + sum(program.owner == peer for program in self._programs)
            >= MAX_GRAPHS_PER_CLIENT
        ):
            raise LaharError(
                f"a client can hold at most {MAX_GRAPHS_PER_CLIENT} graphs; close some"
            )
        if load.request in loads:
            raise LaharError(f"request {load.request} is already in use")
        loads[load.request] = trio.CancelScope()
        self._nursery.start_soon(self._load, peer, loads, load)

    async def _load(self, peer: bytes, loads: _Loads, load: m.Load) -> None:
        try:
            with loads[load.request]:
                graph = Graph._from_document(load.graph)
                await trio.to_thread.run_sync(graph.validate, abandon_on_cancel=True)
                while True:
                    await self._enough_workers()
                    async with self._planning:
                        if await self._place(peer, load, graph):
                            break
        except Exception as error:
            self._refuse(peer, load.request, error)
        finally:
            del loads[load.request]

    async def _place(self, peer: bytes, load: m.Load, graph: Graph) -> bool:
        """Starts the program, unless a worker has left in the meantime."""
        if len(workers := list(self._workers)) < self._config.min_workers:
            return False
        if load.served and self._programs.served:
            raise LaharError("this scheduler already serves a model")
        kv_pages = pages_for(load.kv_tokens) if load.served and load.kv_tokens else None
        demand = Demand(load.context, load.sequences, load.step_tokens, kv_pages)
        offers = [worker.registration for worker in workers]
        placement = await trio.to_thread.run_sync(
            place_to_fit if load.served else place,
            graph,
            demand,
            offers,
            self._programs.used_bytes(),
            abandon_on_cancel=True,
        )
        await trio.lowlevel.checkpoint_if_cancelled()
        if any(self._workers.named(worker.name) is not worker for worker in workers):
            return False
        peer_of = {worker.name: worker.peer for worker in workers}
        peers = [peer_of[stage.worker.name] for stage in placement.stages]
        outlets = Outlets(
            to_stage=lambda message: self._send(peers[message.stage], message),
            to_client=self._send,
            to_log=self.timings.emit,
        )
        id = next(self._program_ids)
        self._programs.add(Program(id, peer, load, graph, placement, self.library, outlets))
        self._log.info("loading", graph=graph.name, program=id, stages=len(peers))
        return True

    async def _enough_workers(self) -> None:
        await self.wait_for_expected()
        wanted, seconds = self._config.min_workers, self._config.join_timeout_s
        with trio.move_on_after(seconds):
            while len(self._workers) < wanted:
                await self._joined.park()
        if len(self._workers) < wanted:
            raise LaharError(
                f"after {seconds:g} s the scheduler has {counted(len(self._workers), 'worker')} "
                f"and needs {wanted}; start one with `lahar worker --connect {self.address}`"
            )

    def _fail(self, program: Program, reason: str) -> None:
        self._log.info("a program failed", program=program.id, reason=reason)
        self._programs.unload(program, reason)

    # Output

    def _send(self, peer: bytes, message: m.Message) -> None:
        try:
            self._socket.send(message, to=peer)
        except PeerStalled:
            self._gone.add(peer)
            is_worker = self._workers.at(peer) or isinstance(message, m.Rejoin)
            self._farewells.setdefault(peer, m.Rejoin() if is_worker else _STALLED)
        except PeerGone:
            self._gone.add(peer)

    def _refuse(self, peer: bytes, request: int | None, error: Exception) -> None:
        """One request's trouble, even a bug, must not end the service."""
        reason = str(error)
        if not isinstance(error, LaharError):
            self._log.error("a request failed unexpectedly", exc_info=error)
            reason = f"internal error in the scheduler: {type(error).__name__}: {error}"
        self._send(
            peer,
            m.Failed(request=request, reason=reason, blames_graph=isinstance(error, GraphError)),
        )

    def _forget_gone(self) -> None:
        while self._gone:
            peer = self._gone.pop()
            if worker := self._workers.at(peer):
                self._lose_worker(worker, "disconnected")
            for loading in self._clients.pop(peer, {}).values():
                loading.cancel()
            self._programs.forget(peer)
