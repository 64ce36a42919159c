"""The loaded programs, and who may use each."""

from collections import Counter
from collections.abc import Iterator

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError
from lahar.scheduler.serving.program import Program


class Programs:
    def __init__(self) -> None:
        self._by_id: dict[int, Program] = {}

    def __iter__(self) -> Iterator[Program]:
        return iter(list(self._by_id.values()))

    @property
    def served(self) -> Program | None:
        return next((program for program in self if program.is_served), None)

    def add(self, program: Program) -> None:
        self._by_id[program.id] = program

    def get(self, id: int) -> Program | None:
        return self._by_id.get(id)

    def held_by(self, client: bytes, id: int) -> Program:
        if not ((program := self.get(id)) and program.is_held_by(client)):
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

    def unload(self, program: Program, reason: str) -> None:
        self._by_id.pop(program.id).close(reason)

    def used_bytes(self) -> Counter[str]:
        """By worker."""
        used: Counter[str] = Counter()
        for program in self:
            used.update(
                {stage.worker.name: stage.memory_bytes for stage in program.placement.stages}
            )
        return used

    def status(self, workers: list[m.Register]) -> m.ClusterStatus:
        used, served = self.used_bytes(), self.served
        shown = [served] if served else self
        layers = {s.worker.name: s.layers for program in shown for s in program.placement.stages}
        statuses = (
            m.WorkerStatus(
                name=offer.name,
                pid=offer.pid,
                device=offer.device.name,
                memory_bytes=min(
                    offer.device.free_bytes, offer.max_memory or offer.device.free_bytes
                ),
                used_bytes=used[offer.name],
                layers=layers.get(offer.name),
            )
            for offer in workers
        )
        return m.ClusterStatus(
            workers=tuple(statuses),
            graphs=tuple(program.name for program in self),
            serving=served.serving_status() if served else None,
        )
