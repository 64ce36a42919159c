"""The served models as the front end sees them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

import trio

from lahar.protocol.client.asynchronous import AsyncClient, AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.server.errors import ApiError, unavailable
from lahar.server.launch import ModelCard


class Engine:
    def __init__(self, model: ModelCard, client: AsyncClient, *, takes_turns: bool) -> None:
        self.model = model
        self._client = client
        self._takes_turns = takes_turns
        self._program: AsyncProgram | None = None
        self._attaching = trio.Lock()
        self._failure: ApiError | None = None

    @property
    def context(self) -> int:
        return self._program.context if self._program else self.model.context

    async def program(self) -> AsyncProgram:
        """One of several is loaded for this call. It may be moving, which requests wait out."""
        earlier_failure = self._failure
        async with self._attaching:
            if self._program and not self._program.lost:
                return self._program
            # Those who waited for a load that failed do not each try another.
            if self._failure is earlier_failure:
                try:
                    self._program = await self._client.attach(self.model.name)
                    return self._program
                except LaharError as error:
                    self._failure = unavailable(f"the model is not ready: {error}")
            raise unavailable(str(self._failure))

    async def running_program(self) -> AsyncProgram | None:
        """It loads nothing."""
        if self._takes_turns:
            states = {each.name: each.state for each in (await self._client.status()).models}
            if states[self.model.name] != "loaded":
                return None
        try:
            program = await self.program()
        except ApiError:
            return None
        return None if program.interrupted else program


class Engines:
    def __init__(
        self, models: Sequence[ModelCard], unopened: Mapping[str, str], client: AsyncClient
    ) -> None:
        self.client = client
        self.take_turns = len(models) > 1
        self._all = [Engine(model, client, takes_turns=self.take_turns) for model in models]
        self._unopened = unopened
        self.latest = self._all[0]
        """The one that was last asked to generate."""

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._all)

    def named(self, name: str | None) -> Engine:
        """The first if there is no name, and the only one whatever the name."""
        if name is None or not (self.take_turns or self._unopened):
            return self._all[0]
        for spelling in (str, str.lower):
            for engine in self:
                if spelling(name) in map(spelling, (engine.model.name, engine.model.source)):
                    return engine
        for source, reason in self._unopened.items():
            if name in (source, PurePath(source).name.removesuffix(".gguf")):
                raise unavailable(f"the model could not be opened: {reason}")
        known = ", ".join(engine.model.name for engine in self)
        message = f"no model is named {name[:100]!r}; this server has {known}"
        raise ApiError(message, status=404, param="model", code="model_not_found")

    async def check_health(self) -> None:
        """Of several models none need be loaded, but there must be a worker to load one on."""
        if self.take_turns:
            if not (await self.client.status()).workers:
                raise unavailable("no worker has joined")
        # Requests wait out a move, but a balancer should send them elsewhere.
        elif reason := (await self.latest.program()).interrupted:
            raise unavailable(f"the model is moving to other workers: {reason}")
