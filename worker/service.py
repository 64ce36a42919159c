"""A worker: joins a scheduler, runs the stages that it is given, and rejoins if it restarts."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

import trio
import zmq

from lahar.protocol import messages as m
from lahar.protocol.codec import MalformedMessage
from lahar.protocol.errors import DeviceError, LaharError, sole_error
from lahar.protocol.logs import Logger
from lahar.protocol.sockets import PeerGone, Socket
from lahar.worker.config import WorkerConfig
from lahar.worker.host.machine import host_report
from lahar.worker.stage import Stage

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

HEARTBEAT_SECONDS = 0.5


async def serve(config: WorkerConfig, gpu: "Gpu | None", log: Logger) -> None:
    report = gpu.report() if gpu else host_report()
    with Socket.open(zmq.PULL) as inbox, sole_error():
        registration = m.Register(
            name=config.name,
            pid=os.getpid(),
            address=inbox.bind(config.listen),
            device=report,
            max_memory=config.max_memory,
        )
        while True:
            log.info("waiting for the scheduler", address=config.connect, device=report.name)
            with Socket.open(zmq.DEALER) as scheduler:
                await _Membership(config, gpu, scheduler, log).run(registration, inbox)
            log.warning("lost the scheduler")


class _Membership:
    """Lasts for one connection to the scheduler. Every stage ends with it."""

    def __init__(
        self, config: WorkerConfig, gpu: "Gpu | None", scheduler: Socket, log: Logger
    ) -> None:
        self._log = log
        self.name = config.name
        self.sample_every = config.sample_every
        self._address = config.connect
        self._gpu = gpu
        self._scheduler = scheduler
        self._peers: dict[str, Socket] = {}
        self._own_address = ""
        self._stages: dict[tuple[int, int], tuple[Stage, trio.CancelScope]] = {}
        self._stage_ended = trio.lowlevel.ParkingLot()

    async def run(self, registration: m.Register, inbox: Socket) -> None:
        self._own_address = registration.address
        with self._scheduler.monitored() as connection:
            self._scheduler.connect(self._address)
            await connection.connected()
            self._scheduler.send(registration)
            self._log.info("connected", name=self.name)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._beat)
                nursery.start_soon(self._listen, self._scheduler, nursery)
                nursery.start_soon(self._listen, inbox, nursery)
                await connection.disconnected()
                nursery.cancel_scope.cancel()

    def to_scheduler(self, message: m.Message) -> None:
        self._scheduler.send(message)

    def to_worker(self, address: str, message: m.StageMessage) -> None:
        if address == self._own_address:
            self._deliver(message)
            return
        if address not in self._peers:
            self._peers[address] = Socket.open(zmq.PUSH)
            self._peers[address].connect(address)
        self._peers[address].send(message)

    async def _beat(self) -> None:
        with Socket.open(zmq.DEALER) as socket:
            socket.connect(self._address)
            while True:
                await trio.sleep(HEARTBEAT_SECONDS)
                steps_done = sum(stage.steps_done for stage, _ in self._stages.values())
                with suppress(PeerGone):
                    socket.send(m.Heartbeat(name=self.name, pid=os.getpid(), steps_done=steps_done))

    async def _listen(self, socket: Socket, nursery: trio.Nursery) -> None:
        from_scheduler = socket is self._scheduler
        while True:
            try:
                message = await socket.receive()
            except MalformedMessage as error:
                self._log.warning("dropped a message", reason=str(error))
                continue
            match message:
                case m.Activations() | m.Sampled():
                    self._deliver(message)
                case _ if not from_scheduler:
                    self._log.warning(
                        "dropped a message", reason=f"unexpected {type(message).__name__}"
                    )
                case m.Failed():
                    raise LaharError(f"the scheduler refused this worker: {message.reason}")
                case m.Rejoin():
                    nursery.cancel_scope.cancel()
                case m.BeginStage():
                    entry = Stage(message, self._gpu, self), trio.CancelScope()
                    self._stages[message.epoch, message.stage] = entry
                    nursery.start_soon(self._run_stage, message, *entry)
                case m.DropStage() if running := self._stages.get((message.epoch, message.stage)):
                    running[1].cancel()
                case m.StageMessage():
                    self._deliver(message)

    def _deliver(self, message: m.StageMessage) -> None:
        if entry := self._stages.get((message.epoch, message.stage)):
            entry[0].deliver(message)

    async def _run_stage(self, spec: m.BeginStage, stage: Stage, scope: trio.CancelScope) -> None:
        """A stage that fails takes down its program, and the worker only if the device is gone."""
        try:
            with scope, sole_error():
                # The scheduler already counts a dropped stage's memory as free.
                while any(other.cancel_called for _, other in self._stages.values()):
                    await self._stage_ended.park()
                await stage.run()
        except DeviceError:
            raise
        except Exception as error:
            if not isinstance(error, LaharError | MemoryError):
                self._log.exception("a stage failed")
            reason = (
                str(error) if isinstance(error, LaharError) else f"{type(error).__name__}: {error}"
            )
            self.to_scheduler(m.StageFailed(epoch=spec.epoch, stage=spec.stage, reason=reason))
        finally:
            del self._stages[spec.epoch, spec.stage]
            self._stage_ended.unpark_all()
            self._close_unused_peers()

    def _close_unused_peers(self) -> None:
        """A socket would call a dead worker's address for ever, and another may take that over."""
        used = {address for stage, _ in self._stages.values() for address in stage.addresses}
        for address in self._peers.keys() - used:
            self._peers.pop(address).close()
