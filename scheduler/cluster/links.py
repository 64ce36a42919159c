"""What is known of the links, and which to measure next. It touches no socket and no clock."""

from collections.abc import Iterable

from lahar.protocol.measures import LinkSpeed
from lahar.scheduler.planning.fleet import Ends


class Links:
    """A worker is in one measurement at a time, as two would slow each other."""

    def __init__(self) -> None:
        self.known: dict[Ends, LinkSpeed | str] = {}
        self._doubted: set[Ends] = set()
        self._waiting: dict[Ends, None] = {}
        self._running: set[Ends] = set()

    @property
    def is_settled(self) -> bool:
        """Whether each link has a result. One that is only being tried again has."""
        return all(ends in self.known for ends in (*self._running, *self._waiting))

    @property
    def has_doubts(self) -> bool:
        """Whether a link that broke has yet to be measured again."""
        return bool(self._doubted)

    def add(self, name: str, others: Iterable[str], *, to_scheduler: bool) -> None:
        for other in others:
            self._waiting |= dict.fromkeys([(other, name), (name, other)])
        if to_scheduler:
            self._waiting[name, None] = None

    def remove(self, name: str) -> None:
        self.known = {ends: link for ends, link in self.known.items() if name not in ends}
        self._waiting = {ends: None for ends in self._waiting if name not in ends}
        self._doubted = {ends for ends in self._doubted if name not in ends}
        self._running = {ends for ends in self._running if name not in ends}

    def doubt(self, ends: Ends) -> None:
        if not self.known.pop(ends, None):
            return
        self._doubted.add(ends)
        if ends not in self._running:
            self._waiting = {ends: None, **self._waiting}

    def retry_missing(self) -> None:
        for ends, link in self.known.items():
            if isinstance(link, str) and ends not in self._running:
                self._waiting[ends] = None

    def measured(self, ends: Ends, result: LinkSpeed | str) -> bool:
        """Whether that is news."""
        if ends not in self._running:
            return False
        self._running.remove(ends)
        self._doubted.discard(ends)
        before, self.known[ends] = self.known.get(ends), result
        return before != result

    def start(self) -> list[Ends]:
        """The measurements to begin now."""
        busy, started = {name for ends in self._running for name in ends}, []
        for ends in sorted(self._waiting, key=self.known.__contains__):
            if busy.isdisjoint(ends):
                busy.update(ends)
                started.append(ends)
                del self._waiting[ends]
        self._running.update(started)
        return started
