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
from lahar.worker.download import Download
from lahar.worker.host.machine import host_report
from lahar.worker.peers import Peers
from lahar.worker.stage import Stage

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

HEARTBEAT_SECONDS = 0.5


async def serve(
    config: WorkerConfig, gpu: "Gpu | None", log: Logger, reads_files: bool = False
) -> None:
    report = gpu.report() if gpu else host_report()
    with Peers(config.listen, log) as peers, sole_error():
        registration = m.Register(
            name=config.name,
            pid=os.getpid(),
            address=peers.address,
            device=report,
            max_memory=config.max_memory,
            runs_custom=config.allow_custom_kernels and gpu is not None,
            reads_files=reads_files,
        )
        while True:
            log.info("waiting for the scheduler", address=config.connect, device=report.name)
            with Socket.open(zmq.DEALER) as scheduler:
                await _Membership(config, gpu, scheduler, peers, log).run(registration)
            log.warning("lost the scheduler")


class _Membership:
    """Lasts for one connection to the scheduler. Every stage ends with it."""

    def __init__(
        self, config: WorkerConfig, gpu: "Gpu | None", scheduler: Socket, peers: Peers, log: Logger
    ) -> None:
        self._log = log
        self.name = config.name
        self.sample_every = config.sample_every
        self.reads_files = False
        self._address = config.connect
        self._gpu = gpu
        self._runs_custom = config.allow_custom_kernels
        self._scheduler = scheduler
        self._peers = peers
        self._stages: dict[tuple[int, int], tuple[Stage, trio.CancelScope]] = {}
        self._stage_ended = trio.lowlevel.ParkingLot()

    async def run(self, registration: m.Register) -> None:
        self.reads_files = registration.reads_files
        with self._scheduler.monitored() as connection:
            self._scheduler.connect(self._address)
            await connection.connected()
            self._scheduler.send(registration)
            self._log.info("connected", name=self.name)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._beat)
                nursery.start_soon(self._listen, nursery)
                nursery.start_soon(self._peers.listen, self._deliver)
                await connection.disconnected()
                nursery.cancel_scope.cancel()

    def download(self, spec: m.BeginStage) -> Download:
        return Download(spec, self.to_scheduler, self.reads_files, self._runs_custom)

    def to_scheduler(self, message: m.Message) -> None:
        self._scheduler.send(message)

    def to_worker(self, address: str, message: m.StageMessage) -> None:
        if address == self._peers.address:
            self._deliver(message)
        else:
            self._peers.send(address, message)

    def poll_workers(self) -> None:
        self._peers.poll(self._deliver)

    async def _beat(self) -> None:
        with Socket.open(zmq.DEALER) as socket:
            socket.connect(self._address)
            while True:
                await trio.sleep(HEARTBEAT_SECONDS)
                steps_done = sum(stage.steps_done for stage, _ in self._stages.values())
                with suppress(PeerGone):
                    socket.send(m.Heartbeat(name=self.name, pid=os.getpid(), steps_done=steps_done))

    async def _listen(self, nursery: trio.Nursery) -> None:
        while True:
            try:
                message = await self._scheduler.receive()
            except MalformedMessage as error:
                self._log.warning("dropped a message", reason=str(error))
                continue
            match message:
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
            self._peers.keep_only(
                {to for stage, _ in self._stages.values() for to in stage.addresses}
            )
