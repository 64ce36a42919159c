"""The blocking client. It runs the trio client on a thread of its own, where callbacks run too."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple, Self, TypeVar, overload

from anyio.from_thread import BlockingPortal, start_blocking_portal
from numpy.typing import ArrayLike

from lahar.protocol import messages as m
from lahar.protocol.addresses import DEFAULT_ADDRESS
from lahar.protocol.client.asynchronous import (
    DEFAULT_CONTEXT,
    AsyncClient,
    AsyncGeneration,
    AsyncProgram,
    connect_async,
)
from lahar.protocol.client.feed import AsyncTimingFeed
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph
from lahar.protocol.scattered import WeightBytes
from lahar.protocol.status import ClusterStatus
from lahar.protocol.steps import Sampling
from lahar.protocol.timing import RequestTimes, StagePlacement, TimingEvent
from lahar.protocol.values import Array

_Result = TypeVar("_Result")


@contextmanager
def connect(
    address: str = DEFAULT_ADDRESS, *, timeout_s: float = 10.0, key: str | None = None
) -> Iterator["Client"]:
    """See `connect_async`."""
    with (
        start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(
            connect_async(address, timeout_s=timeout_s, key=key)
        ) as client,
        closing(_Portal(portal)) as guarded,
    ):
        yield Client(guarded, client)


class _Portal:
    """Calls into the client's thread, for as long as the client is open."""

    def __init__(self, portal: BlockingPortal) -> None:
        self.is_open = True
        self._portal = portal

    def close(self) -> None:
        self.is_open = False

    @overload
    def call(self, function: Callable[[], Awaitable[_Result]]) -> _Result: ...

    @overload
    def call(self, function: Callable[[], _Result]) -> _Result: ...

    def call(self, function: Callable[[], object]) -> object:
        if not self.is_open:
            raise LaharError("the client is closed")
        future = self._portal.start_task_soon(function)
        try:
            return future.result()
        except BaseException:
            # After Ctrl-C, the task would take a token or load a graph that nobody receives.
            future.cancel()
            raise


class Client:
    """`AsyncClient`, without the awaits. Any number of threads may use it at once."""

    def __init__(self, portal: _Portal, inner: AsyncClient) -> None:
        self._portal = portal
        self._inner = inner

    def submit(
        self,
        graph: Graph,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        weights: Mapping[str, WeightBytes] | None = None,
        on_timing: Callable[[TimingEvent], object] | None = None,
    ) -> dict[str, Array]:
        """Loads the graph, runs one step, and unloads it. Returns the outputs by name."""
        submit = partial(self._inner.submit, graph, inputs, weights=weights, on_timing=on_timing)
        return self._portal.call(submit)

    def load(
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
    ) -> "Program":
        """See `AsyncClient.load`."""
        load = partial(
            self._inner.load,
            graph,
            weights=weights,
            context=context,
            sequences=sequences,
            step_tokens=step_tokens,
            on_timing=on_timing,
            on_progress=on_progress,
            shared=shared,
        )
        return Program(self._portal, self._portal.call(load))

    def attach(
        self,
        model: str | None = None,
        *,
        on_timing: Callable[[TimingEvent], object] | None = None,
        graph: str | None = None,
    ) -> "Program":
        """See `AsyncClient.attach`."""
        attach = partial(self._inner.attach, model, on_timing=on_timing, graph=graph)
        return Program(self._portal, self._portal.call(attach))

    def status(self) -> ClusterStatus:
        return self._portal.call(self._inner.status)

    def drain(self, worker: str) -> None:
        """See `AsyncClient.drain`."""
        self._portal.call(partial(self._inner.drain, worker))

    def follow(self) -> "TimingFeed":
        """See `AsyncClient.follow`."""
        return TimingFeed(self._portal, self._portal.call(self._inner.follow))


class _Closing:
    def __init__(self, portal: _Portal, close: Callable[[], None]) -> None:
        self._portal = portal
        self._close = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Closing the client has closed everything else.
        if self._portal.is_open:
            self._portal.call(self._close)


class Program(_Closing):
    """A loaded graph. Closing it, or leaving its `with` block, frees its memory on the workers."""

    def __init__(self, portal: _Portal, inner: AsyncProgram) -> None:
        super().__init__(portal, inner.close)
        self._inner = inner

    @property
    def stages(self) -> tuple[StagePlacement, ...]:
        """Where its parts run."""
        return self._inner.stages

    @property
    def context(self) -> int:
        """The most tokens in one sequence."""
        return self._inner.context

    @property
    def sequences(self) -> int:
        """The most sequences that run at once."""
        return self._inner.sequences

    @property
    def id(self) -> int:
        """What its timing events give as their `program`."""
        return self._inner.id

    @property
    def interrupted(self) -> str | None:
        """Why its requests are waiting for it to move to other workers, if they are."""
        return self._inner.interrupted

    @property
    def lost(self) -> str | None:
        """Why it can no longer be used, if it cannot."""
        return self._inner.lost

    def step(
        self,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        outputs: Iterable[str] | None = None,
        sampled: int = 1,
        lengths: Iterable[int] | None = None,
    ) -> dict[str, Array]:
        """See `AsyncProgram.step`."""
        return self._portal.call(
            partial(self._inner.step, inputs, outputs=outputs, sampled=sampled, lengths=lengths)
        )

    def reset(self) -> None:
        """Makes the next step start a new sequence."""
        self._portal.call(self._inner.reset)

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
    ) -> "Generation":
        """See `AsyncProgram.generate`."""
        start = partial(
            self._inner.generate,
            prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            stop_tokens=stop_tokens,
            logprobs=logprobs,
            mask=mask,
            min_tokens=min_tokens,
            echo=echo,
            speculate=speculate,
            prediction=prediction,
        )
        return Generation(self._portal, self._portal.call(start))


class _Reading(NamedTuple):
    """A token, and what its generation said when it had just yielded that."""

    token: int
    finish_reason: m.FinishReason | None
    logprobs: m.Logprobs | None
    cached_tokens: int
    predicted_tokens: int
    times: RequestTimes

    @classmethod
    def of(cls, token: int, generation: AsyncGeneration) -> Self:
        return cls(token, *(getattr(generation, name) for name in cls._fields[1:]))


class Generation(_Closing):
    """Yields token ids, including the stop token. Closing it early cancels the rest."""

    def __init__(self, portal: _Portal, inner: AsyncGeneration) -> None:
        super().__init__(portal, self._discard)
        self._inner = inner
        self._last, self._unread = _Reading.of(-1, inner), deque[_Reading]()
        self._taken = 0

    @property
    def finish_reason(self) -> m.FinishReason | None:
        """Set with the last token: "stop", or "length" at `max_tokens` or the context's end."""
        return self._last.finish_reason

    @property
    def received(self) -> int:
        """How many tokens have arrived, whether or not they have been read."""
        return self._inner.received

    @property
    def logprobs(self) -> m.Logprobs | None:
        """Of the token that was read last."""
        return self._last.logprobs

    @property
    def cached_tokens(self) -> int:
        """Set with the first token: how much of the prompt the prefix cache held."""
        return self._last.cached_tokens

    @property
    def predicted_tokens(self) -> int:
        """How many of the tokens so far the `prediction` had in their places."""
        return self._last.predicted_tokens

    @property
    def times(self) -> RequestTimes:
        return self._last.times

    def allow(self, mask: ArrayLike) -> None:
        """See `AsyncGeneration.allow`."""
        self._portal.call(partial(self._inner.allow, mask))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        while True:
            with suppress(IndexError):
                if self._portal.is_open:
                    self._last = reading = self._unread.popleft()
                    return reading.token
            if not self._portal.call(self._take):
                raise StopIteration

    async def _take(self) -> bool:
        """The next token, and all others that have arrived, since a call across threads is slow.

        Returns whether there was one. An error waits until the tokens before it have been read.
        """
        before = self._taken
        try:
            async for token in self._inner:
                self._unread.append(_Reading.of(token, self._inner))
                self._taken += 1
                if self._taken >= self._inner.received:
                    break
        except LaharError:
            if self._taken == before:
                raise
        return self._taken > before

    def _discard(self) -> None:
        self._inner.close()
        self._unread.clear()


class TimingFeed(_Closing):
    """Yields timing events until it is closed. One that is read too slowly misses steps."""

    def __init__(self, portal: _Portal, inner: AsyncTimingFeed) -> None:
        super().__init__(portal, inner.close)
        self._inner = inner

    @property
    def dropped(self) -> int:
        """How many events it had missed before the one that was read last."""
        return self._inner.dropped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TimingEvent:
        try:
            return self._portal.call(self._inner.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None
