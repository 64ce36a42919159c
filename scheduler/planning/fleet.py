"""The workers and links that a plan may use."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from lahar.protocol.errors import LaharError
from lahar.protocol.measures import LinkSpeed
from lahar.protocol.messages import SAME_WORKER, Register

Ends: TypeAlias = tuple[str, str | None]
"""A link's source and target, by name. None is the scheduler."""


class NoLink(LaharError):
    def __init__(self, source: str, target: str, problem: str) -> None:
        super().__init__(f"worker {source!r} cannot reach worker {target!r}: {problem}")
        self.ends = source, target


@dataclass(frozen=True)
class Fleet:
    workers: Sequence[Register]
    links: Mapping[Ends, LinkSpeed | str]
    """Text says why there is no link."""
    used_bytes: Mapping[str, int] = field(default_factory=dict)
    used_host_bytes: Mapping[str, int] = field(default_factory=dict)

    def without(self, names: Collection[str]) -> Self:
        return replace(self, workers=[w for w in self.workers if w.name not in names])

    def link(self, source: str, target: str | None) -> LinkSpeed | None:
        found = self.links.get((source, target))
        return found if isinstance(found, LinkSpeed) else None

    def address(self, source: str, target: str) -> str:
        if source == target:
            return SAME_WORKER
        found = self.links.get((source, target), "the link has yet to be measured")
        if isinstance(found, str):
            raise NoLink(source, target, found)
        return found.address

    def missing_links(self, name: str) -> list[NoLink]:
        """To it and from it."""
        missing = []
        for other in self.workers:
            for ends in ((other.name, name), (name, other.name)):
                try:
                    self.address(*ends)
                except NoLink as error:
                    missing.append(error)
        return missing

    def rooms(self) -> list[int]:
        """The bytes that each worker may still take. Those on a device share what is left of it."""
        sharers = Counter(worker.device.uuid for worker in self.workers)
        left: Counter[str] = Counter()
        for worker in self.workers:
            left[worker.device.uuid] = max(left[worker.device.uuid], worker.device.free_bytes)
        for worker in self.workers:
            left[worker.device.uuid] -= self.used_bytes.get(worker.name, 0)

        def room(worker: Register) -> int:
            share = left[worker.device.uuid] // sharers[worker.device.uuid]
            if worker.max_memory is None:
                return share
            return min(share, worker.max_memory - self.used_bytes.get(worker.name, 0))

        return [max(0, room(worker)) for worker in self.workers]

    def host_rooms(self) -> list[int]:
        """The host's memory that each may still take. Those on a machine share it."""
        able = [w for w in self.workers if w.device.bus_gbps and w.max_host_memory != 0]

        def room(worker: Register) -> int:
            sharers = [w for w in able if w.device.machine == worker.device.machine]
            used = sum(self.used_host_bytes.get(w.name, 0) for w in sharers)
            share = (max(w.device.free_host_bytes for w in sharers) - used) // len(sharers)
            own = (worker.max_host_memory or 2**63) - self.used_host_bytes.get(worker.name, 0)
            return max(0, min(share, own))

        names = {worker.name for worker in able}
        return [room(worker) if worker.name in names else 0 for worker in self.workers]
