"""The models that a scheduler offers, whether or not they are loaded."""

from dataclasses import dataclass, field

import trio

from lahar.protocol.errors import LaharError
from lahar.protocol.status import ModelStatus
from lahar.scheduler.serving.program import LoadedProgram
from lahar.scheduler.serving.programs import Programs

_STILL_LOADING = "the served model is still loading"
_NOT_SERVING = "this scheduler serves no model; start it with `lahar serve`"


@dataclass
class Listing:
    """Whoever lists a model loads it, as a graph of this name, and settles each try."""

    name: str
    kv_cache: str
    drafts: bool
    fingerprint: str | None = None
    problem: str | None = None
    waiting: int = 0
    """Clients that wait for its first load."""
    wanted: trio.Event = field(default_factory=trio.Event)
    settled: trio.Event = field(default_factory=trio.Event)

    def settle(self, problem: str | None) -> None:
        self.problem = problem
        self.settled.set()
        self.wanted, self.settled = trio.Event(), trio.Event()


class Catalog:
    def __init__(self, programs: Programs) -> None:
        self.listings: list[Listing] = []
        self.shared: dict[str, Listing] = {}
        """Those that embed or rerank. They are loaded as shared graphs, and take no turns."""
        self._programs = programs

    @property
    def has_several(self) -> bool:
        """Then each model loads when it is first asked for, and they take turns on the workers."""
        return len(self.listings) > 1

    async def program(self, name: str | None) -> LoadedProgram:
        if not self.has_several:
            return self._only_program()
        listing = self._listing(name)
        while not ((program := self._programs.named(listing.name)) and program.has_loaded):
            listing.wanted.set()
            listing.waiting += 1
            try:
                await listing.settled.wait()
            finally:
                listing.waiting -= 1
            if listing.problem:
                raise LaharError(listing.problem)
        return program

    def shared_program(self, name: str) -> LoadedProgram:
        if (program := self._programs.shared(name)) and program.has_loaded:
            return program
        if not (program or name in self.shared):
            raise LaharError(f"no graph named {name!r} is shared; load it with shared=True")
        problem = self.shared[name].problem if name in self.shared else None
        raise LaharError(problem or f"{name} is still loading")

    def is_awaited(self, name: str) -> bool:
        return any(listing.waiting for listing in self.listings if listing.name == name)

    def statuses(self) -> tuple[ModelStatus, ...]:
        return tuple(map(self._status, self.listings))

    def _only_program(self) -> LoadedProgram:
        if (program := self._programs.served) and program.has_loaded:
            return program
        problem = next((listing.problem for listing in self.listings), None)
        raise LaharError(problem or (_STILL_LOADING if program or self.listings else _NOT_SERVING))

    def _listing(self, name: str | None) -> Listing:
        for listing in self.listings:
            if name in (None, listing.name):
                return listing
        known = ", ".join(listing.name for listing in self.listings)
        raise LaharError(f"no model is named {name!r}; this scheduler serves {known}")

    def _status(self, listing: Listing) -> ModelStatus:
        program = self._programs.named(listing.name)
        is_on_its_way = not program.is_parked if program else listing.wanted.is_set()
        is_loaded = program and program.is_running
        return ModelStatus(
            name=listing.name,
            state="loaded" if is_loaded else "loading" if is_on_its_way else "unloaded",
            problem=listing.problem,
            fingerprint=listing.fingerprint,
            kv_cache=listing.kv_cache,
            drafts=listing.drafts,
            serving=program.serving_status() if program else None,
        )
