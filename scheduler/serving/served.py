"""Loads the model that a scheduler serves to all its clients."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import trio

from lahar.models import Model
from lahar.protocol.client.asynchronous import AsyncClient, AsyncProgram, connect_async
from lahar.protocol.graph import Graph
from lahar.protocol.graph.signatures import MAX_TOP_LOGPROBS
from lahar.protocol.timing import TimingEvent

if TYPE_CHECKING:
    from lahar.scheduler.service import Scheduler


@dataclass(frozen=True)
class Served:
    client: AsyncClient
    program: AsyncProgram


@asynccontextmanager
async def open_served(
    scheduler: "Scheduler",
    model: Model,
    context: int | None = None,
    sequences: int = 64,
    kv_tokens: int | None = None,
    on_timing: Callable[[TimingEvent], object] | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> AsyncIterator[Served]:
    """Without a `context`, a sequence may be as long as the model and the KV pool allow."""
    graph = await trio.to_thread.run_sync(_with_logprobs, model, abandon_on_cancel=True)
    scheduler.library.add(graph, model)
    async with connect_async(scheduler.address) as client:
        program = await client._load(
            graph,
            model.weights,
            on_timing,
            on_progress,
            context=context or model.context_length,
            sequences=sequences,
            step_tokens=None,
            served=True,
            is_context_fixed=context is not None,
            kv_tokens=kv_tokens,
        )
        with program:
            yield Served(client, program)


def _with_logprobs(model: Model) -> Graph:
    graph, count = model.graph.copy(), min(MAX_TOP_LOGPROBS, model.vocabulary_size)
    graph.output(graph.apply("top_logprobs", "logits", "next_token", name="logprobs", count=count))
    return graph
