"""The served models as the front end sees them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

import trio

from lahar.models.embedding.recipe import Task
from lahar.protocol.client.asynchronous import AsyncClient, AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.server.errors import ApiError, unavailable
from lahar.server.launch import ModelCard

_ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


class Engine:
    def __init__(self, model: ModelCard, client: AsyncClient, *, takes_turns: bool) -> None:
        self.model = model
        self._client = client
        self.takes_turns = takes_turns
        self._program: AsyncProgram | None = None
        self._attaching = trio.Lock()
        self._failure: ApiError | None = None

    @property
    def context(self) -> int:
        program = None if self.model.recipe else self._program
        return program.context if program else self.model.context

    async def program(self) -> AsyncProgram:
        """One of several is loaded for this call. It may be moving, which requests wait out."""
        earlier_failure = self._failure
        async with self._attaching:
            if self._program and not self._program.lost:
                return self._program
            # Those who waited for a load that failed do not each try another.
            if self._failure is earlier_failure:
                try:
                    name, attach = self.model.name, self._client.attach
                    self._program = await (
                        attach(graph=name) if self.model.recipe else attach(name)
                    )
                    return self._program
                except LaharError as error:
                    self._failure = unavailable(f"the model is not ready: {error}")
            raise unavailable(str(self._failure))

    async def running_program(self) -> AsyncProgram | None:
        """It loads nothing."""
        if self.takes_turns:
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
        self.take_turns = sum(model.task == "generate" for model in models) > 1
        self._all = [
            Engine(model, client, takes_turns=self.take_turns and not model.recipe)
            for model in models
        ]
        self._unopened = unopened
        self.latest = (self._able_to("generate") or self._all)[0]
        """The one that was last asked to generate."""

    def __iter__(self) -> Iterator[Engine]:
        return iter(self._all)

    def named(self, name: str | None, task: Task | None = None) -> Engine:
        """Of those fit for the task: the first if there is no name, the only one whatever it is."""
        able = self._able_to(task) if task else self._able_to("generate") or self._all
        if name is not None and (engine := self._with_name(name)):
            if task and engine not in able:
                raise _wrong_task(engine.model, task, able)
            return engine
        if task and not able:
            raise _wrong_task(self._all[0].model, task, able)
        if name is None or (len(able) == 1 and not self._unopened):
            return able[0]
        known = ", ".join(engine.model.name for engine in self)
        message = f"no model is named {name[:100]!r}; this server has {known}"
        raise ApiError(message, status=404, param="model", code="model_not_found")

    async def check_health(self) -> None:
        """Models that take turns need not be loaded, but there must be a worker to load one on."""
        if self.take_turns and not (await self.client.status()).workers:
            raise unavailable("no worker has joined")
        for engine in self:
            # Requests wait out a move, but a balancer should send them elsewhere.
            if not engine.takes_turns and (reason := (await engine.program()).interrupted):
                raise unavailable(f"the model is moving to other workers: {reason}")

    def _able_to(self, task: Task) -> list[Engine]:
        return [engine for engine in self if engine.model.task == task]

    def _with_name(self, name: str) -> Engine | None:
        for spelling in (str, str.lower):
            for engine in self:
                if spelling(name) in map(spelling, (engine.model.name, engine.model.source)):
                    return engine
        for source, reason in self._unopened.items():
            if name in (source, PurePath(source).name.removesuffix(".gguf")):
                raise unavailable(f"the model could not be opened: {reason}")
        return None


def _wrong_task(model: ModelCard, task: Task, able: Sequence[Engine]) -> ApiError:
    advice = f"ask for {able[0].model.name}" if able else "add a model that can to `lahar serve`"
    message = f"{model.name} cannot {task}, and answers at {_ROUTES[model.task]}; {advice}"
    return ApiError(message, param="model")
