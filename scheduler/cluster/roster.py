"""Workers come and go, and their links are measured."""

from collections.abc import Callable, Collection

import trio

from lahar.protocol import messages as m
from lahar.protocol.logs import Logger
from lahar.scheduler.cluster.journal import Journal
from lahar.scheduler.cluster.links import Links
from lahar.scheduler.cluster.membership import Member, Membership
from lahar.scheduler.outbox import Outbox
from lahar.scheduler.planning.fleet import Fleet

_RETRY_LINKS_S = 10
_SETTLING_S = 20
_MISSED_BEATS = 5
# Ticks are coarse, and a worker must be gone by the end of its timeout.
_NOTICING_S = 0.4


class Roster:
    def __init__(
        self, timeout_s: float, outbox: Outbox, log: Logger, on_loss: Callable[[str, str], None]
    ) -> None:
        self.members = Membership(max(1, timeout_s - _NOTICING_S))
        self.links = Links()
        self.journal = Journal()
        self.expected: set[str] = set()
        """The names of local workers that are still starting. Graphs wait for them."""
        self.on_hang: list[Callable[[m.Register], None]] = []
        """Each is told of a worker that hangs. Whoever started it should end it."""
        self.changed = trio.Event()
        """Set, and replaced, when a plan might come out differently."""
        self._timeout_s = timeout_s
        self._outbox = outbox
        self._log = log
        self._on_loss = on_loss
        self._since_retry_s = 0.0

    def announce(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self.changed.wait()

    async def settled(self) -> None:
        """Waits a while for the links. A plan does without those that are still unknown."""
        with trio.move_on_after(_SETTLING_S):
            await self.until(lambda: self.links.is_settled)

    async def reassured(self) -> None:
        """The same, for only those that broke."""
        with trio.move_on_after(_SETTLING_S):
            await self.until(lambda: not self.links.has_doubts)

    def fleet(self, without: Collection[str] = ()) -> Fleet:
        workers = [member.registration for member in self.members if member.name not in without]
        return Fleet(workers, dict(self.links.known))

    async def join(self, peer: bytes, registration: m.Register) -> None:
        """A worker can be back before its absence was noticed, and must then replace itself."""
        if namesake := self.members.named(registration.name):
            is_same = namesake.registration.incarnation == registration.incarnation
            beats = namesake.beats
            with trio.move_on_after(0 if is_same else _MISSED_BEATS * m.HEARTBEAT_SECONDS):
                await self.until(lambda: namesake not in self.members)
            # One beat may have been on its way.
            if namesake in self.members and (is_same or namesake.beats <= beats + 1):
                self.expel(namesake, "was replaced by a new connection")
        others = [member.name for member in self.members]
        self.members.join(peer, registration)
        self._outbox.send(peer, m.Welcome(patience_s=self._timeout_s))
        self._log.info("worker joined", name=registration.name, device=registration.device.name)
        self.journal.add("joined", f"{registration.name} joined, with {registration.device.name}")
        self.expected.discard(registration.name)
        self.links.add(registration.name, others, to_scheduler=not registration.reads_files)
        self._measure()
        self.announce()

    def expel(self, worker: Member, how: str) -> None:
        """For one that may still be there."""
        self._outbox.send(worker.peer, m.Rejoin())
        self.lose(worker, how)

    def give_up_on(self, worker: Member, how: str) -> None:
        self.expel(worker, how)
        for listener in self.on_hang:
            listener(worker.registration)

    def lose(self, worker: Member, how: str) -> None:
        self._log.warning(f"a worker {how}", name=worker.name)
        self.journal.add("lost", f"{worker.name} {how}")
        self.remove(worker)
        self._on_loss(worker.name, f"worker {worker.name!r} {how}")

    def remove(self, worker: Member) -> None:
        self.members.leave(worker)
        self.links.remove(worker.name)
        self._measure()
        self.announce()

    def doubt(self, source: str, target: str) -> None:
        self.links.doubt((source, target))
        self._measure()

    def measured(self, peer: bytes, report: m.LinkMeasured) -> None:
        source = self.members.at(peer)
        names: dict[str | None, str | None] = {None: None}
        names |= {member.registration.incarnation: member.name for member in self.members}
        if not (source and report.target in names):
            return
        target = names[report.target]
        if self.links.measured((source.name, target), report.result):
            if isinstance(report.result, str):
                self._log.warning("no link", source=source.name, target=target, tried=report.result)
            self.announce()
        self._measure()

    def tick(self, seconds: float) -> None:
        for worker in self.members.tick(seconds):
            self.give_up_on(worker, f"was silent for {self._timeout_s:g} s")
        self._since_retry_s += seconds
        if self._since_retry_s >= _RETRY_LINKS_S:
            self._since_retry_s = 0
            self.links.retry_missing()
            self._measure()

    def _measure(self) -> None:
        for source, target in self.links.start():
            order = m.MeasureLink(target=None, addresses=())
            if target is not None:
                offer = self.members[target].registration
                order = m.MeasureLink(target=offer.incarnation, addresses=offer.addresses)
            self._outbox.send(self.members[source].peer, order)
