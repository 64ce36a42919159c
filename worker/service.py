"""A worker: joins a scheduler, runs the stages that it is given, and rejoins if it restarts."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio
import zmq

from lahar.protocol import messages as m
from lahar.protocol.codec import MalformedMessage, VersionMismatch, encode
from lahar.protocol.dialling import dial
from lahar.protocol.errors import DeviceError, LaharError, ModelError, foremost, sole_error
from lahar.protocol.keys import Key
from lahar.protocol.logs import Logger
from lahar.protocol.measures import Speeds
from lahar.protocol.sockets import DEFAULT_PATIENCE_S, PeerGone, Socket
from lahar.worker.config import WorkerConfig
from lahar.worker.download import Download, Policy
from lahar.worker.host.machine import cluster_uuid, host_report
from lahar.worker.link_probe import probe
from lahar.worker.peers import LinkError, Peers, Send
from lahar.worker.stage import Stage

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu


@dataclass(frozen=True)
class Identity:
    """A worker, but for its device."""

    config: WorkerConfig
    key: Key | None
    log: Logger
    private_address: str | None = None
    """Only a scheduler's own worker has one."""
    scheduler_shortcut: str | None = None


async def serve(identity: Identity, gpu: "Gpu | None", speeds: Speeds | None) -> None:
    """Returns once it is drained."""
    config, log, private = identity.config, identity.log, identity.private_address
    report = gpu.report() if gpu else host_report()
    report = report.model_copy(update={"uuid": cluster_uuid(report.uuid)})
    policy = Policy(bool(private), config.allow_custom_kernels and bool(gpu), config.max_cache)
    listen = list(filter(None, (private, config.listen))) if private else [config.inbox]
    with Peers(listen, log, identity.key, config.advertise) as peers, sole_error():
        while True:
            log.info("waiting for the scheduler", address=config.connect, device=report.name)
            with await dial(config.connect, identity.key) as connection:
                registration = m.Register(
                    name=config.name,
                    pid=os.getpid(),
                    incarnation=peers.incarnation,
                    addresses=tuple(peers.addresses()),
                    device=report,
                    speeds=speeds,
                    max_memory=config.max_memory,
                    max_host_memory=config.max_host_memory,
                    runs_custom=policy.runs_custom,
                    reads_files=policy.reads_files,
                )
                membership = _Membership(identity, gpu, policy, connection.socket, peers)
                async with trio.open_nursery() as nursery:
                    membership.start(registration, nursery)
                    await connection.monitor.disconnected()
                    nursery.cancel_scope.cancel()
            if membership.is_dismissed:
                log.info("drained", name=config.name)
                return
            log.warning("lost the scheduler")


class _Membership:
    """Lasts for one connection to the scheduler. Every stage ends with it."""

    def __init__(
        self, identity: Identity, gpu: "Gpu | None", policy: Policy, scheduler: Socket, peers: Peers
    ) -> None:
        self.is_dismissed = False
        self.config = identity.config
        self.policy = policy
        self._scheduler = scheduler
        self.peers = peers
        self._shortcut = identity.scheduler_shortcut
        self._log = identity.log
        self._gpu = gpu
        self._patience_s = DEFAULT_PATIENCE_S
        self._stages: dict[tuple[int, int], tuple[Stage, trio.CancelScope]] = {}
        self._stage_ended = trio.lowlevel.ParkingLot()

    def start(self, registration: m.Register, nursery: trio.Nursery) -> None:
        self._scheduler.send(registration)
        nursery.start_soon(self._beat)
        nursery.start_soon(self._listen, nursery)
        nursery.start_soon(self.peers.listen, self.deliver)

    def deliver(self, message: m.StageMessage) -> None:
        if entry := self._stages.get((message.epoch, message.stage)):
            entry[0].deliver(message)

    def to_scheduler(self, message: m.Message) -> None:
        frames = encode(message)
        shortcut = isinstance(message, (m.Drawn, m.StageDone)) and self._shortcut
        if not (shortcut and self.peers.by_shortcut(shortcut, frames)):
            self._scheduler.send_frames(frames)

    async def _beat(self) -> None:
        beat = m.Heartbeat(name=self.config.name, incarnation=self.peers.incarnation)
        with Socket.open(zmq.DEALER, self.peers.key) as socket:
            socket.connect(self.config.connect)
            while True:
                await trio.sleep(m.HEARTBEAT_SECONDS)
                with suppress(PeerGone):
                    socket.send(beat)

    async def _listen(self, nursery: trio.Nursery) -> None:
        while True:
            try:
                message = await self._scheduler.receive()
            except VersionMismatch as error:
                raise LaharError(f"cannot join {self.config.connect}: {error}") from None
            except MalformedMessage as error:
                self._log.warning("dropped a message", reason=str(error))
                continue
            match message:
                case m.Welcome():
                    self._patience_s = message.patience_s
                    self._log.info("connected", name=self.config.name)
                case m.Failed():
                    raise LaharError(f"the scheduler refused this worker: {message.reason}")
                case m.Rejoin() | m.Dismiss():
                    self.is_dismissed = isinstance(message, m.Dismiss)
                    nursery.cancel_scope.cancel()
                case m.MeasureLink():
                    nursery.start_soon(self._measure, message)
                case m.BeginStage():
                    links = _WorkerView(self)
                    entry = Stage(message, self._gpu, links), trio.CancelScope()
                    self._stages[message.epoch, message.stage] = entry
                    nursery.start_soon(self._run_stage, message, links, *entry)
                case m.DropStage() if running := self._stages.get((message.epoch, message.stage)):
                    running[1].cancel()
                case m.StageMessage():
                    self.deliver(message)

    async def _measure(self, order: m.MeasureLink) -> None:
        addresses = order.addresses if order.target else [self.config.connect]
        result = await probe(addresses, order.target, self.peers.key)
        self._scheduler.send(m.LinkMeasured(target=order.target, result=result))

    async def _run_stage(
        self, spec: m.BeginStage, links: "_WorkerView", stage: Stage, scope: trio.CancelScope
    ) -> None:
        """A stage that fails takes down its program, and the worker only if the device is gone."""
        try:
            with scope:
                # The scheduler already counts a dropped stage's memory as free.
                while any(other.cancel_called for _, other in self._stages.values()):
                    await self._stage_ended.park()
                others = stage.addresses - {m.SAME_WORKER}
                async with self.peers.linked(others, self._patience_s) as links.send:
                    await stage.run()
        # Errors can come in one group with the cancellation of this whole membership.
        except* DeviceError:
            raise
        except* Exception as errors:
            self._scheduler.send(self._failure(spec, foremost(errors)))
        finally:
            del self._stages[spec.epoch, spec.stage]
            self._stage_ended.unpark_all()

    def _failure(self, spec: m.BeginStage, error: BaseException) -> m.StageMessage:
        if isinstance(error, LinkError):
            return m.LinkBroken(epoch=spec.epoch, stage=spec.stage, address=error.address)
        if not isinstance(error, LaharError | MemoryError):
            self._log.error("a stage failed", exc_info=error)
        reason = str(error) if isinstance(error, LaharError) else f"{type(error).__name__}: {error}"
        blames_file = isinstance(error, ModelError)
        return m.StageFailed(
            epoch=spec.epoch, stage=spec.stage, reason=reason, blames_file=blames_file
        )


class _WorkerView:
    """One stage's view of its worker."""

    send: Send

    def __init__(self, membership: _Membership) -> None:
        self.name = membership.config.name
        self.sample_every = membership.config.sample_every
        self._membership = membership

    def download(self, spec: m.BeginStage) -> Download:
        return Download(spec, self.to_scheduler, self._membership.policy)

    def to_scheduler(self, message: m.Message) -> None:
        self._membership.to_scheduler(message)

    def to_worker(self, address: str, message: m.StageMessage) -> None:
        if address == m.SAME_WORKER:
            self._membership.deliver(message)
        else:
            self.send(address, message)

    def poll_workers(self) -> None:
        self._membership.peers.poll(self._membership.deliver)
