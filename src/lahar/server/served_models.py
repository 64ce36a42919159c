"""Opens the models that a scheduler serves, and loads them: one at once, or several on demand."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import trio

from lahar.models import Model
from lahar.models.embedding.batches import step_tokens
from lahar.models.embedding.embedder import Embedder
from lahar.models.model import fingerprint_of, served_graph
from lahar.models.sources import locate_embedder
from lahar.protocol.client.arrays import weight_bytes
from lahar.protocol.client.asynchronous import AsyncProgram, ServiceClient, connect_service
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import Logger
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.service import Scheduler
from lahar.scheduler.serving.catalog import Listing
from lahar.server.launch import ModelCard

_POLL_S, _RETRY_S = 0.1, 1


class Opened(NamedTuple):
    """Both are keyed by what the user typed."""

    models: dict[str, Model | Embedder]
    problems: dict[str, str]


def open_models(config: SchedulerConfig, log: Logger) -> Opened:
    """Of several, one that cannot be opened is left out. If all are, that is an error."""

    def open_model(source: str) -> Model | Embedder:
        if found := locate_embedder(source):
            return Embedder(*found, config.context)
        return Model(source, kv_cache=config.kv_cache, drafts=config.speculation)

    opened = Opened({}, {})
    if len(config.models) == 1:
        return Opened({config.models[0]: open_model(config.models[0])}, {})
    for source in config.models:
        try:
            ModelCard.of(model := open_model(source), config)
            opened.models[source] = model
        except (LaharError, OSError) as error:
            opened.problems[source] = str(error)
    if not opened.models:
        raise LaharError("; ".join(opened.problems.values()))
    for source, reason in opened.problems.items():
        log.warning("a model cannot be opened, and is left out", model=source, reason=reason)
    namesakes = Counter(model.name for model in opened.models.values())
    for source, model in opened.models.items():
        model.name = source if namesakes[model.name] > 1 else model.name
    return opened


def serve_models(
    nursery: trio.Nursery,
    scheduler: Scheduler,
    models: Sequence[Model | Embedder],
    config: SchedulerConfig,
    log: Logger,
    must_load: bool,
) -> None:
    """Embedders load first and stay, since a language model's KV pool takes what memory is left."""
    catalog, generators = scheduler.catalog, [m for m in models if isinstance(m, Model)]
    for embedder in (model for model in models if isinstance(model, Embedder)):
        listing = catalog.shared[embedder.name] = Listing(embedder.name, "f16", drafts=False)
        nursery.start_soon(
            _Served(scheduler, embedder, listing, config, log).keep_loaded, must_load
        )
    first_tries = [listing.settled for listing in catalog.shared.values()]
    for model in generators:
        catalog.listings.append(listing := Listing(model.name, model.kv_cache, model.drafts))
        served = _Served(scheduler, model, listing, config, log, first_tries)
        if len(generators) > 1:
            nursery.start_soon(served.load_on_demand)
        else:
            nursery.start_soon(served.keep_loaded, must_load)


@dataclass
class _Served:
    scheduler: Scheduler
    model: Model | Embedder
    listing: Listing
    config: SchedulerConfig
    log: Logger
    waits_for: Sequence[trio.Event] = ()

    async def keep_loaded(self, must_load: bool) -> None:
        while True:
            try:
                problem = await self._until_lost()
                must_load = False
            except LaharError as error:
                if must_load:
                    raise
                problem = str(error)
            if problem != self.listing.problem:
                self.log.warning("the model is not loaded; trying again", reason=problem)
            self.listing.settle(problem)
            await trio.sleep(_RETRY_S)

    async def load_on_demand(self) -> None:
        while True:
            await self.listing.wanted.wait()
            try:
                problem = self.listing.problem = await self._until_lost()
            except Exception as error:  # Whatever it is, the other models serve on.
                self.listing.settle(problem := str(error) or repr(error))
            self.log.warning("a model is not loaded", model=self.model.name, reason=problem)

    async def _until_lost(self) -> str:
        """Loads it, and returns why it was lost."""
        scheduler, model = self.scheduler, self.model
        for event in self.waits_for:
            await event.wait()
        async with connect_service(scheduler.address) as client:
            if isinstance(model, Embedder):
                program = await _load_shared(scheduler, client, model)
                context = model.recipe.max_tokens
            else:
                self.listing.fingerprint = (
                    self.listing.fingerprint
                    or await trio.to_thread.run_sync(fingerprint_of, model, abandon_on_cancel=True)
                )
                program = await load_served(scheduler, client, model, self.config)
                context = program.context
            self.listing.settle(None)
            self.log.info("serving", model=model.name, context=context)
            while not program.lost:  # noqa: ASYNC110 (it has no such event)
                await trio.sleep(_POLL_S)
            return program.lost


async def load_served(
    scheduler: Scheduler, client: ServiceClient, model: Model, config: SchedulerConfig
) -> AsyncProgram:
    """Without a `context`, a sequence may be as long as the model and the KV pool allow."""
    graph = await trio.to_thread.run_sync(
        served_graph, model, model.kv_cache, model.drafts, abandon_on_cancel=True
    )
    scheduler.library.weights |= weight_bytes(graph, model.weights)
    return await client.serve(
        graph,
        model.weights,
        context=config.context or model.context_length,
        is_context_fixed=config.context is not None,
        sequences=config.sequences,
        kv_tokens=config.kv_tokens,
        takes_turns=scheduler.catalog.has_several,
        warms_up=True,
    )


async def _load_shared(
    scheduler: Scheduler, client: ServiceClient, model: Embedder
) -> AsyncProgram:
    built = await trio.to_thread.run_sync(lambda: model.built, abandon_on_cancel=True)
    scheduler.library.weights |= weight_bytes(built.graph, built.weights)
    tokens = step_tokens(model.recipe) if model.recipe.is_decoder else 1
    return await client.load(
        built.graph, weights=built.weights, context=tokens, step_tokens=tokens, shared=True
    )
