"""The scheduler: one socket, on which workers register and clients load and run graphs."""

import platform
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial

import trio
import zmq

from lahar.protocol import messages as m
from lahar.protocol import system
from lahar.protocol.addresses import endpoint
from lahar.protocol.codec import MalformedMessage, decode
from lahar.protocol.errors import GraphError, LaharError, ModelError, sole_error
from lahar.protocol.keys import Key, find_key
from lahar.protocol.logs import Logger, Throttled
from lahar.protocol.paths import private_folder
from lahar.protocol.scattered import WeightReader
from lahar.protocol.shortcut import Shortcut, scheduler_in
from lahar.protocol.sockets import DEFAULT_PATIENCE_S, Socket
from lahar.scheduler.cluster.roster import Roster
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.outbox import Outbox
from lahar.scheduler.reports.outlet import TimingOutlet
from lahar.scheduler.serving.catalog import Catalog
from lahar.scheduler.serving.followers import Followers
from lahar.scheduler.serving.masks import PATIENCE_S
from lahar.scheduler.serving.placer import Placer
from lahar.scheduler.serving.program import LoadedProgram, Outlets
from lahar.scheduler.serving.programs import Programs

MAX_GRAPHS_PER_CLIENT = 64

_TICK_SECONDS = 0.2
_DISCRETE_STEP_TIMEOUT_S = 120
_STALLED = m.Failed(
    request=None, reason="the scheduler dropped this client, which had stopped reading"
)


@asynccontextmanager
async def open_scheduler(
    config: SchedulerConfig, log: Logger, folder: str | None = None
) -> AsyncIterator["Scheduler"]:
    """`folder` is the private one in which its own workers listen."""
    with ExitStack() as stack, sole_error():
        key = find_key(config.key_file) if endpoint(config.listen) else None
        patience_s = max(DEFAULT_PATIENCE_S, config.worker_timeout_s)
        socket = stack.enter_context(Socket.open(zmq.ROUTER, key, patience_s))
        private = socket.bind(f"ipc://{stack.enter_context(private_folder())}/own") if key else None
        public = socket.bind(config.listen)
        shortcut = None
        if folder and system.HAS_UNIX_SOCKETS:
            shortcut = stack.enter_context(Shortcut(scheduler_in(folder)))
        timings = stack.enter_context(
            TimingOutlet(
                config.timing_log,
                log,
                max_bytes=config.timing_log_max_bytes,
                backups=config.timing_log_backups,
            )
        )
        monitor = stack.enter_context(socket.monitored())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(monitor.drop_silent_peers)
            scheduler = Scheduler(
                config, socket, shortcut, nursery, log, timings, public, private, key
            )
            log.info("listening", address=public, **({"encrypted": True} if key else {}))
            yield scheduler
            nursery.cancel_scope.cancel()


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        socket: Socket,
        shortcut: Shortcut | None,
        nursery: trio.Nursery,
        log: Logger,
        timings: TimingOutlet,
        public_address: str,
        private_address: str | None,
        key: Key | None,
    ) -> None:
        self.public_address = public_address
        self.address = private_address or public_address
        """For this process and its children. It needs no key."""
        self.key = key
        self.library = WeightReader()
        """Weights that this process holds, and so need not fetch from a client."""
        self.timings = timings
        self._config = config
        self._socket = socket
        self._nursery = nursery
        self._log = log
        self._warn = Throttled(log.warning)
        self._outbox = outbox = Outbox(socket, shortcut)
        self.roster = Roster(config.worker_timeout_s, outbox, log, self._worker_lost)
        self._programs = Programs(self.roster.announce)
        self.catalog = Catalog(self._programs)
        self._followers = Followers(outbox.send)
        timings.listeners.append(self._followers.emit)
        outlets = Outlets(
            outbox.send,
            outbox.by_shortcut,
            outbox.is_congested,
            timings.emit,
            self.library,
            timings.write,
            self.roster.journal,
        )
        self._placer = Placer(
            config,
            self.roster,
            self._programs,
            outlets,
            nursery,
            log,
            _join_command(public_address),
            self.catalog.is_awaited,
        )
        self._clients: dict[bytes, dict[int | None, trio.CancelScope]] = {}
        """Each one's requests that are under way. A worker that is joining counts as one."""
        self._farewells: dict[bytes, m.Message] = {}
        """For peers that were dropped with a full queue, and have yet to hear of it."""
        for task in (self._listen, self._watch, self._watch_masks, self._placer.improve):
            nursery.start_soon(task)
        if shortcut:
            nursery.start_soon(self._listen_on, shortcut)

    async def wait_for_expected(self) -> None:
        await self.roster.until(lambda: not self.roster.expected)

    async def wait_for_a_program(self) -> None:
        await self._programs.has_had_one.wait()

    async def _listen(self) -> None:
        while True:
            identity, *frames = await self._socket.receive_frames()
            peer, request = bytes(identity), None
            try:
                message = decode(frames)
                request = getattr(message, "request", None)
                self._handle(peer, message)
            except MalformedMessage as error:
                self._warn("refused a message", reason=str(error))
                self._refuse(peer, error.request, error)
            except Exception as error:
                self._refuse(peer, request, error)
            self._forget_gone()

    async def _listen_on(self, shortcut: Shortcut) -> None:
        """Only its own workers can reach the folder, so the sender needs no checking."""
        while True:
            try:
                if isinstance(said := decode([await shortcut.receive()]), (m.Drawn, m.StageDone)):
                    self._from_stage(None, said)
            except MalformedMessage as error:
                self._warn("dropped a message", reason=str(error))
            self._forget_gone()

    async def _watch(self) -> None:
        while True:
            await trio.sleep(_TICK_SECONDS)
            for peer in (*self._clients, *(worker.peer for worker in self.roster.members)):
                self._outbox.send(peer, m.Ping())
            for peer, farewell in list(self._farewells.items()):
                self._outbox.send(peer, farewell)
                if peer not in self._outbox.stalled:
                    del self._farewells[peer]
            self._forget_gone()
            self.roster.tick(_TICK_SECONDS)
            for program in self._programs:
                self._check_progress(program)
                with self._failing_only(program):
                    program.issue_steps()
            self._outbox.sweep()
            self.timings.flush()

    async def _watch_masks(self) -> None:
        """A client that is late with a mask sends no message, so time alone must show it."""
        while True:
            await trio.sleep(PATIENCE_S / 2)
            for program in self._programs:
                if program.awaits_masks:
                    with self._failing_only(program):
                        program.issue_steps()

    def _handle(self, peer: bytes, message: m.Message) -> None:
        match message:
            case m.WeightData():
                if (program := self._programs.in_epoch(message.epoch)) and program.owner == peer:
                    program.from_client(peer, message)
            case m.StageMessage():
                self._from_stage(peer, message)
            case m.Generate():
                if not self._config.speculation:
                    message = message.model_copy(update={"speculates": False})
                program = self._programs.held_by(peer, message.program)
                program.from_client(peer, message)
                self._placer.wake(program)
            case m.RunStep() | m.Reset() | m.Allow():
                self._programs.held_by(peer, message.program).from_client(peer, message)
            case m.Heartbeat():
                self.roster.members.beat(message)
            case m.Register():
                self._start(peer, None, partial(self.roster.join, peer, message))
            case m.LinkMeasured():
                self.roster.measured(peer, message)
            case m.Echo():
                self._outbox.send(peer, m.Echoed(incarnation=None))
            case m.Request():
                self._request(peer, message)
            case _:
                raise LaharError(f"a scheduler does not take {type(message).__name__} messages")

    # Clients

    def _request(self, peer: bytes, request: m.Request) -> None:
        match request:
            case m.Load():
                self._start(peer, request.request, partial(self._placer.load, peer, request))
            case m.Attach():
                self._start(peer, request.request, partial(self._attach, peer, request))
            case m.Cancel():
                if under_way := self._clients.get(peer, {}).get(request.request):
                    under_way.cancel()
                self._followers.cancel(peer, request.request)
                self._programs.cancel(peer, request)
            case m.GetStatus():
                fleet, models = self.roster.fleet(), self.catalog.statuses()
                cluster = self._programs.status(fleet, models, self.timings.dropped)
                cluster = cluster.model_copy(update={"events": tuple(self.roster.journal.events)})
                self._outbox.send(peer, m.Status(request=request.request, cluster=cluster))
            case m.GetSurvey():
                self._start(peer, request.request, partial(self._survey, peer, request))
            case m.Drain():
                self._start(peer, request.request, partial(self._drain, peer, request))
            case m.Follow():
                self._clients.setdefault(peer, {})
                self._followers.follow(peer, request, self._programs.history())

    async def _attach(self, peer: bytes, request: m.Attach) -> None:
        if request.graph:
            program = self.catalog.shared_program(request.graph)
        else:
            program = await self.catalog.program(request.model)
        await trio.lowlevel.checkpoint_if_cancelled()
        program.attach(peer, request.request, request.wants_timing)

    async def _survey(self, peer: bytes, request: m.GetSurvey) -> None:
        await self.wait_for_expected()
        await self.roster.settled()
        served = [program for program in self._programs if program.is_served]
        fleet = self._programs.charged(self.roster.fleet(), but=served)
        survey = m.Survey(
            request=request.request,
            workers=tuple(fleet.workers),
            used_bytes=dict(fleet.used_bytes),
            used_host_bytes=dict(fleet.used_host_bytes),
            links=tuple((*ends, link) for ends, link in fleet.links.items()),
            settings=self._config.planning_settings(),
        )
        self._outbox.send(peer, survey)

    async def _drain(self, peer: bytes, request: m.Drain) -> None:
        await self._placer.drain(request.worker)
        self._outbox.send(peer, m.Done(request=request.request))

    def _start(self, peer: bytes, request: int | None, work: Callable[[], Awaitable[None]]) -> None:
        """Runs a request that has to wait, until it ends or its peer is gone."""
        under_way = self._clients.setdefault(peer, {})
        held = sum(program.owner == peer for program in self._programs)
        if len(under_way) + held >= MAX_GRAPHS_PER_CLIENT:
            raise LaharError(
                f"a client can hold at most {MAX_GRAPHS_PER_CLIENT} graphs; close some"
            )
        if request in under_way:
            raise LaharError(f"request {request} is already in use")
        under_way[request] = trio.CancelScope()

        async def run() -> None:
            try:
                with under_way[request]:
                    await work()
            except Exception as error:
                self._refuse(peer, request, error)
            finally:
                del under_way[request]

        self._nursery.start_soon(run)

    # Workers

    def _worker_lost(self, name: str, reason: str) -> None:
        self._placer.worker_lost(name, reason)

    def _from_stage(self, peer: bytes | None, message: m.StageMessage) -> None:
        if not ((program := self._programs.in_epoch(message.epoch)) and (epoch := program.epoch)):
            return
        if peer and epoch.peers[message.stage : message.stage + 1] != [peer]:
            raise LaharError("that stage is not on this worker")
        match message:
            case m.StageFailed(blames_file=True):
                self._placer.fail(program, message.reason)
            case m.StageFailed():
                name = epoch.placement.stages[message.stage].worker.name
                self._placer.stage_failed(program, name, message.reason)
            case m.LinkBroken():
                self._nursery.start_soon(self._link_broke, message)
            case _:
                with self._failing_only(program):
                    program.from_stage(epoch, message)

    @contextmanager
    def _failing_only(self, program: LoadedProgram) -> Iterator[None]:
        """After a bug, its clients may have missed tokens, so it cannot go on. The worker can."""
        try:
            yield
        except ModelError as error:
            self._placer.fail(program, str(error))
        except Exception as error:
            self._log.error("a program failed unexpectedly", exc_info=error)
            self._placer.fail(program, f"internal error in the scheduler: {error!r}")

    async def _link_broke(self, broken: m.LinkBroken) -> None:
        # Most often the other end has died, which is about to show.
        await trio.sleep(2 * _TICK_SECONDS)
        if (program := self._programs.in_epoch(broken.epoch)) and program.epoch:
            placement = program.epoch.placement
            stage = placement.stages[broken.stage]
            for route in filter(None, (*stage.routes, placement.feed)):
                if route.address == broken.address:
                    self.roster.doubt(stage.worker.name, placement.stages[route.stage].worker.name)
            reason = f"the link from worker {stage.worker.name!r} to {broken.address} broke"
            self._log.warning("a link broke", source=stage.worker.name, address=broken.address)
            self._placer.interrupt(program, reason, self._config.recovery_timeout_s)

    def _check_progress(self, program: LoadedProgram) -> None:
        """A GPU can hang while its worker's heart beats. The host can take any time for a step."""
        if not (program.epoch and (waiting := program.epoch.tick(_TICK_SECONDS))):
            return
        stage, seconds = waiting
        is_discrete = program.is_generating and not stage.worker.device.uses_host_memory
        limit = self._config.step_timeout_s or (is_discrete and _DISCRETE_STEP_TIMEOUT_S)
        if limit and seconds > limit:
            worker = self.roster.members[stage.worker.name]
            self.roster.give_up_on(worker, f"finished no step for {limit:g} s")

    # Trouble

    def _refuse(self, peer: bytes, request: int | None, error: Exception) -> None:
        """One request's trouble, even a bug, must not end the service."""
        reason = str(error)
        if not isinstance(error, LaharError):
            self._log.error("a request failed unexpectedly", exc_info=error)
            reason = f"internal error in the scheduler: {type(error).__name__}: {error}"
        self._outbox.send(
            peer,
            m.Failed(request=request, reason=reason, blames_graph=isinstance(error, GraphError)),
        )

    def _forget_gone(self) -> None:
        while self._outbox.gone:
            peer = self._outbox.gone.pop()
            worker = self.roster.members.at(peer)
            if peer in self._outbox.stalled:
                self._outbox.stalled.remove(peer)
                self._farewells.setdefault(peer, m.Rejoin() if worker else _STALLED)
            if worker:
                self.roster.lose(worker, "disconnected")
            for under_way in self._clients.pop(peer, {}).values():
                under_way.cancel()
            self._followers.forget(peer)
            self._programs.forget(peer)


def _join_command(address: str) -> str:
    where = endpoint(address)
    if where and where.is_wildcard:
        address = str(where._replace(host=platform.node()))
    return f"lahar worker --connect {address}"
