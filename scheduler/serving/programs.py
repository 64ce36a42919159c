"""The loaded programs, and who may use each."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import trio

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError
from lahar.protocol.measures import LinkSpeed
from lahar.protocol.status import ClusterStatus, LinkStatus, ModelStatus, WorkerStatus
from lahar.protocol.timing import TimingEvent
from lahar.scheduler.planning.fleet import Ends, Fleet
from lahar.scheduler.serving.program import LoadedProgram


class Programs:
    def __init__(self, on_unload: Callable[[], None]) -> None:
        self.has_had_one = trio.Event()
        self._on_unload = on_unload
        self._by_id: dict[int, LoadedProgram] = {}

    def __iter__(self) -> Iterator[LoadedProgram]:
        return iter(list(self._by_id.values()))

    def __contains__(self, program: LoadedProgram) -> bool:
        return program.id in self._by_id

    @property
    def served(self) -> LoadedProgram | None:
        """Of several, the one that was used last, preferring those that are loaded."""
        served = (program for program in self if program.is_served)
        return max(served, key=lambda p: (p.epoch is not None, p.last_used_s), default=None)

    def named(self, name: str) -> LoadedProgram | None:
        return next((p for p in self if p.is_served and p.graph.name == name), None)

    def shared(self, name: str) -> LoadedProgram | None:
        return next((p for p in self if p.is_shared and p.graph.name == name), None)

    def add(self, program: LoadedProgram) -> None:
        self._by_id[program.id] = program
        self.has_had_one.set()

    def in_epoch(self, number: int) -> LoadedProgram | None:
        return next((p for p in self._by_id.values() if p.epoch and p.epoch.number == number), None)

    def held_by(self, client: bytes, id: int) -> LoadedProgram:
        if not ((program := self._by_id.get(id)) and program.is_held_by(client)):
            raise LaharError(f"program {id} is not loaded")
        return program

    def cancel(self, client: bytes, cancel: m.Cancel) -> None:
        for program in self:
            if (program.owner, program.load_request) == (client, cancel.request):
                self.unload(program, "the program is closed")
            else:
                program.from_client(client, cancel)

    def forget(self, client: bytes) -> None:
        for program in self:
            if program.owner == client:
                self.unload(program, "the client that loaded it disconnected")
            else:
                program.forget(client)

    def unload(self, program: LoadedProgram, reason: str) -> None:
        self._by_id.pop(program.id).close(reason)
        self._on_unload()

    def used_bytes(self, but: Collection[LoadedProgram | None] = ()) -> Counter[str]:
        """By worker."""
        used: Counter[str] = Counter()
        for program in self:
            for stage in program.epoch.placement.stages if program.epoch else ():
                used[stage.worker.name] += 0 if program in but else stage.memory_bytes
        return used

    def charged(self, fleet: Fleet, but: Collection[LoadedProgram | None]) -> Fleet:
        """With the memory that all other programs hold."""
        host: Counter[str] = Counter()
        for program in (program for program in self if program not in but):
            for stage in program.epoch.placement.stages if program.epoch else ():
                host[stage.worker.name] += stage.offloading.host_bytes if stage.offloading else 0
        return replace(fleet, used_bytes=self.used_bytes(but), used_host_bytes=host)

    def history(self) -> Iterator[TimingEvent]:
        return (event for program in self if program.epoch for event in program.epoch.history)

    def status(
        self, fleet: Fleet, models: tuple[ModelStatus, ...], dropped_events: int
    ) -> ClusterStatus:
        used, served = self.used_bytes(), self.served
        shown = [p.epoch.placement for p in ([served] if served else self) if p.epoch]
        layers = {stage.worker.name: stage.layers for each in shown for stage in each.stages}

        def why_unused(name: str) -> str | None:
            if name in layers or not shown:
                return None
            return shown[-1].unused.get(name, "it joined after the plan was made")

        statuses = (
            WorkerStatus(
                name=offer.name,
                pid=offer.pid,
                device=offer.device.name,
                memory_bytes=offer.memory_bytes,
                used_bytes=used[offer.name],
                layers=layers.get(offer.name),
                unused=why_unused(offer.name),
            )
            for offer in fleet.workers
        )
        return ClusterStatus(
            workers=tuple(statuses),
            graphs=tuple(program.graph.name for program in self if not program.is_parked),
            serving=served.serving_status() if served else None,
            models=models,
            links=tuple(link_status(*entry) for entry in fleet.links.items()),
            dropped_events=dropped_events,
        )


def link_status(ends: Ends, link: LinkSpeed | str) -> LinkStatus:
    source, target = ends
    if isinstance(link, str):
        return LinkStatus(source=source, target=target, problem=link)
    return LinkStatus(
        source=source,
        target=target,
        address=link.address,
        latency_ns=link.latency_ns,
        bytes_per_s=link.gbps * 1e9,
    )
