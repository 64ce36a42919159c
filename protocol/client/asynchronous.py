"""The client for trio programs."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike
from pydantic import ValidationError

from lahar.protocol import messages as m
from lahar.protocol.addresses import DEFAULT_ADDRESS, endpoint
from lahar.protocol.client.arrays import (
    bitmask,
    input_arrays,
    prompt_array,
    rows_per_step,
    sized_for,
    token_ids,
    weight_bytes,
)
from lahar.protocol.client.feed import CREDIT, AsyncTimingFeed
from lahar.protocol.client.link import Exchange, Link, LoadedGraph, open_link
from lahar.protocol.errors import GraphError, LaharError, explain
from lahar.protocol.graph import Graph
from lahar.protocol.keys import Key, find_key
from lahar.protocol.scattered import WeightBytes, WeightReader
from lahar.protocol.status import ClusterStatus
from lahar.protocol.steps import Sampling
from lahar.protocol.timing import RequestTimes, TimingEvent
from lahar.protocol.values import Array

DEFAULT_CONTEXT = 4096

_Reply = TypeVar("_Reply", bound=m.Reply)


@asynccontextmanager
async def connect_async(
    address: str = DEFAULT_ADDRESS, *, timeout_s: float = 10.0, key: str | None = None
) -> AsyncIterator["AsyncClient"]:
    """Waits up to `timeout_s` for a scheduler. Leaving the block unloads the client's graphs.

    `key` is the text from `lahar keygen`. By default it comes from LAHAR_KEY or LAHAR_KEY_FILE.
    """
    async with connect_service(address, timeout_s, key) as client:
        yield client


@asynccontextmanager
async def connect_service(
    address: str, timeout_s: float = 10.0, key: str | None = None
) -> AsyncIterator["ServiceClient"]:
    found = None if key is None else Key.parse(key)
    if endpoint(address):
        found = found or find_key()
    async with open_link(address, found, timeout_s) as link:
        yield ServiceClient(link)


class AsyncClient:
    """Any number of tasks may use it at once."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def submit(
        self,
        graph: Graph,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        weights: Mapping[str, WeightBytes] | None = None,
        on_timing: Callable[[TimingEvent], object] | None = None,
    ) -> dict[str, Array]:
        """Loads the graph, runs one step, and unloads it. Returns the outputs by name."""
        arrays = input_arrays(graph.buffers, inputs)
        tokens = rows_per_step(graph, arrays)
        program = await self.load(
            sized_for(graph, arrays),
            weights=weights,
            context=tokens,
            step_tokens=tokens,
            on_timing=on_timing,
        )
        with program:
            return await program.step(arrays)

    async def load(
        self,
        graph: Graph,
        *,
        weights: Mapping[str, WeightBytes] | None = None,
        context: int = DEFAULT_CONTEXT,
        sequences: int = 1,
        step_tokens: int | None = None,
        on_timing: Callable[[TimingEvent], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
        shared: bool = False,
    ) -> "AsyncProgram":
        """Places the graph on the workers, with KV room for `sequences` times `context` tokens.

        `weights` holds the bytes of its stored weights, by sha256. `on_progress` gets the bytes
        sent and the total. Other clients may `attach` to a `shared` graph, by its name.
        """
        room = {"context": context, "sequences": sequences, "step_tokens": step_tokens}
        return await self._load(graph, weights or {}, on_timing, on_progress, shared=shared, **room)

    async def attach(
        self,
        model: str | None = None,
        *,
        on_timing: Callable[[TimingEvent], object] | None = None,
        graph: str | None = None,
    ) -> "AsyncProgram":
        """A model that the scheduler serves. It only generates, and stays loaded when closed.

        Of several, it is the one with that name, or the first. `on_timing` gets the events of all
        its steps, whoever asked for them. With `graph`, it is the shared graph of that name.
        """
        held, wants_timing = LoadedGraph(WeightReader(), on_timing), on_timing is not None
        return await self._hold(
            m.Attach, held, None, model=model, graph=graph, wants_timing=wants_timing
        )

    async def status(self) -> ClusterStatus:
        return (await _reply(_ask(self._link, m.GetStatus, None), m.Status)).cluster

    async def drain(self, worker: str) -> None:
        """Moves a worker's stages to the others, and ends it. Requests pause, and carry on."""
        await _reply(_ask(self._link, m.Drain, None, worker=worker), m.Done)

    def follow(self) -> AsyncTimingFeed:
        """The timing events of every graph on the scheduler, from now on."""
        return AsyncTimingFeed(self._link, _ask(self._link, m.Follow, None, credit=CREDIT))

    async def _load(
        self,
        graph: Graph,
        weights: Mapping[str, WeightBytes],
        on_timing: Callable[[TimingEvent], object] | None,
        on_progress: Callable[[int, int], object] | None,
        **fields: Any,
    ) -> "AsyncProgram":
        if not (isinstance(graph, Graph) and isinstance(weights, Mapping)):
            raise GraphError("a model is loaded as model.graph, with weights=model.weights")
        held = LoadedGraph(WeightReader(weight_bytes(graph, weights)), on_timing)
        fields |= {"graph": graph.to_document(), "wants_timing": on_timing is not None}
        return await self._hold(m.Load, held, on_progress, **fields)

    async def _hold(
        self,
        kind: type[m.Load | m.Attach],
        held: LoadedGraph,
        on_progress: Callable[[int, int], object] | None,
        /,
        **fields: Any,
    ) -> "AsyncProgram":
        with _ask(self._link, kind, held, **fields) as exchange:
            self._link.graphs[exchange.request] = held
            try:
                while isinstance(answer := await exchange.answer(), m.Loading):
                    if on_progress:
                        on_progress(answer.done_bytes, answer.total_bytes)
                assert isinstance(answer, m.Loaded)
            except BaseException:
                self._link.lose(exchange.request, "the load failed")
                raise
        return AsyncProgram(self._link, answer, held)


class ServiceClient(AsyncClient):
    """Also makes the requests that only Lahar's own commands need."""

    async def survey(self) -> m.Survey:
        return await _reply(_ask(self._link, m.GetSurvey, None), m.Survey)

    async def serve(
        self,
        graph: Graph,
        weights: Mapping[str, WeightBytes],
        on_timing: Callable[[TimingEvent], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
        **room: Any,
    ) -> "AsyncProgram":
        """Loads the model that any client may attach to. `room` holds fields of `m.Load`."""
        room |= {"served": True, "step_tokens": None}
        return await self._load(graph, weights, on_timing, on_progress, **room)


class AsyncProgram:
    """A loaded graph. Closing it, or leaving its `with` block, frees its memory on the workers."""

    def __init__(self, link: Link, loaded: m.Loaded, held: LoadedGraph) -> None:
        self.stages = loaded.placed.stages
        """Where its parts run."""
        self.context = loaded.limits.context
        """The most tokens in one sequence."""
        self.sequences = loaded.limits.sequences
        """The most sequences that run at once."""
        self.id = loaded.placed.program
        """What its timing events give as their `program`."""
        self._link = link
        self._inputs = {buffer.name: buffer for buffer in loaded.inputs}
        self._load_request = loaded.request
        self._held = held
        held.on_moved = self._moved

    def _moved(self, moved: m.Moved) -> None:
        self.stages, self.context = moved.placed.stages, moved.limits.context
        self.sequences = moved.limits.sequences

    @property
    def interrupted(self) -> str | None:
        """Why its requests are waiting for it to move to other workers, if they are."""
        return self._held.interrupted

    @property
    def lost(self) -> str | None:
        """Why it can no longer be used, if it cannot."""
        return self._link.why_lost(self._held)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for request in (self._load_request, *(each.request for each in self._held.exchanges)):
            self._link.notify(m.Cancel(request=request))
        self._link.lose(self._load_request, "the program is closed")

    async def step(
        self,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        outputs: Iterable[str] | None = None,
        sampled: int = 1,
        lengths: Iterable[int] | None = None,
    ) -> dict[str, Array]:
        """Runs the graph once. If it has state, the step's tokens follow those of earlier steps.

        `outputs` names those to fetch (by default, all). `select_rows` keeps the last `sampled`.
        With `lengths`, the tokens are those of several new sequences, which end with the step.
        """
        arrays = input_arrays(self._inputs, inputs)
        exchange = self._ask(
            m.RunStep, inputs=arrays, outputs=outputs, sampled=sampled, lengths=lengths
        )
        return {
            name: a.copy() for name, a in (await _reply(exchange, m.StepResult)).outputs.items()
        }

    async def reset(self) -> None:
        """Makes the next step start a new sequence."""
        await _reply(self._ask(m.Reset), m.Done)

    def generate(
        self,
        prompt: Iterable[int],
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop_tokens: Iterable[int] = (),
        logprobs: int | None = None,
        mask: ArrayLike | None = None,
        min_tokens: int = 0,
        echo: bool = False,
        speculate: bool = True,
        prediction: Iterable[int] | None = None,
    ) -> "AsyncGeneration":
        """Starts to continue the prompt, greedily by default. Requests that overlap share steps.

        `logprobs` asks for each token's log-probability, and for that many of the likeliest.
        A `mask` limits the first token, and makes each later one wait for `allow`.
        No stop token is drawn among the first `min_tokens`. With `echo`, the prompt's tokens from
        its second are yielded first, for their `logprobs`.
        `prediction` is a guess at the answer. Like `speculate`, it changes only the speed.
        """
        exchange = self._ask(
            m.Generate,
            prompt=prompt_array(prompt),
            max_tokens=2**31 - 1 if max_tokens is None else max_tokens,
            sampling=sampling or Sampling(),
            stop_tokens=token_ids(stop_tokens),
            logprobs=logprobs,
            allowed=None if mask is None else bitmask(mask),
            min_tokens=min_tokens,
            echo=echo,
            speculates=speculate,
            prediction=None if prediction is None else prompt_array(prediction),
        )
        return AsyncGeneration(self._link, exchange, self.id)

    def _ask(self, kind: type[m.Request], **fields: Any) -> Exchange:
        return _ask(self._link, kind, self._held, program=self.id, **fields)


class AsyncGeneration:
    """Yields token ids, including the stop token. Closing it early cancels the rest."""

    def __init__(self, link: Link, exchange: Exchange, program: int) -> None:
        self.finish_reason: m.FinishReason | None = None
        """Set with the last token: "stop", or "length" at `max_tokens` or the context's end."""
        self.logprobs: m.Logprobs | None = None
        """Of the token that was read last."""
        self.cached_tokens = 0
        """Set with the first token: how much of the prompt the prefix cache held."""
        self.predicted_tokens = 0
        """How many of the tokens so far the `prediction` had in their places."""
        self._exchange = exchange
        self._link = link
        self._program = program
        self._is_closed = False
        self._times, self._timed_ns, self._read_ns = RequestTimes(), 0, 0

    @property
    def times(self) -> RequestTimes:
        """Where its time went, up to the token that was read last."""
        return self._times._replace(
            decode_ns=self._times.decode_ns + self._read_ns - self._timed_ns
        )

    @property
    def received(self) -> int:
        """How many tokens have arrived, whether or not they have been read."""
        return self._exchange.received

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._exchange.close(cancel=self.finish_reason is None)
        # Wakes a task that is waiting for the next token.
        self._exchange.deliver(m.Done(request=self._exchange.request))

    def allow(self, mask: ArrayLike) -> None:
        """Masks the next token: bit `id % 32` of word `id // 32` is set for each allowed id."""
        ids: dict[str, Any] = {"request": self._exchange.request, "program": self._program}
        if not self._is_closed:
            self._link.notify(m.Allow(**ids, allowed=bitmask(mask)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        if self._is_closed:
            raise StopAsyncIteration
        answer = await self._exchange.answer()
        if not isinstance(answer, m.Committed):
            self._exchange.deliver(answer)  # For any other task that is waiting.
            raise StopAsyncIteration
        _, token, self.finish_reason, self.cached_tokens, self.logprobs = answer[:5]
        self.predicted_tokens = answer.predicted_tokens
        if answer.times:
            self._times, self._timed_ns = answer.times, time.perf_counter_ns()
        self._read_ns = self._timed_ns if answer.times else time.perf_counter_ns()
        if self.finish_reason:
            self.close()
        return token


def _ask(link: Link, kind: type[m.Request], held: LoadedGraph | None, **fields: Any) -> Exchange:
    try:
        return link.ask(lambda request: kind(request=request, **fields), held)
    except ValidationError as error:
        raise LaharError(explain(error)) from None


async def _reply(exchange: Exchange, kind: type[_Reply]) -> _Reply:
    with exchange:
        answer = await exchange.answer()
    assert isinstance(answer, kind)
    return answer
