"""Decides which tokens go into each step. It touches no socket and no clock.

Steps run ahead of their results: a step may name a token that an earlier one has yet to sample.
Only committed tokens count, so whatever is in flight can be thrown away and computed again.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lahar.protocol.messages import FinishReason
from lahar.protocol.steps import Limits, Run, Sampling, feed_index, pages_for
from lahar.scheduler.serving.pages import PagePool


@dataclass(eq=False)
class Stream:
    """One request for tokens."""

    request: int
    tokens: list[int]
    """The prompt, then the committed tokens."""
    max_length: int
    stop_tokens: frozenset[int]
    sampling: Sampling
    pages: list[int] = field(default_factory=list)
    issued: int = 0
    """Positions that steps have covered."""
    awaited: deque[tuple[int, int]] = field(default_factory=deque)
    """The step and row of each token that is being sampled."""
    last_step: int = -1
    is_decoding: bool = False

    @property
    def backlog(self) -> int:
        """Positions that the next step could cover. The last token of all needs no step."""
        return min(len(self.tokens) + len(self.awaited), self.max_length - 1) - self.issued


class Batch(NamedTuple):
    runs: list[Run]
    tokens: list[int]
    has_prefill: bool


class Committed(NamedTuple):
    request: int
    token: int
    finish: FinishReason | None


class Batcher:
    """`lanes` is how many steps can make progress at once. Decodes are spread over that many."""

    def __init__(self, limits: Limits, lanes: int) -> None:
        self.pool = PagePool(limits.kv_pages)
        self._limits = limits
        self._lanes = lanes
        self._waiting: deque[Stream] = deque()
        self._running: list[Stream] = []
        self._in_flight: dict[int, list[Stream]] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, stream: Stream) -> None:
        self._waiting.append(stream)

    def cancel(self, request: int) -> None:
        self._waiting = deque(stream for stream in self._waiting if stream.request != request)
        for stream in [stream for stream in self._running if stream.request == request]:
            self._evict(stream)

    def next_batch(self, step: int) -> Batch | None:
        """What step number `step` should carry, if there is anything to do now."""
        if self._grow_running():
            self._admit_waiting()
        ready = [s for s in self._running if s.backlog and len(s.pages) >= self._pages_needed(s)]
        decoding = sorted((s for s in ready if s.is_decoding), key=lambda s: s.last_step)
        share = -(-len(decoding) // self._lanes)
        prefilling = [stream for stream in ready if not stream.is_decoding]
        batch = Batch([], [], bool(prefilling))
        sampled: list[Stream] = []
        for stream in (*decoding[:share], *prefilling):
            if room := self._limits.step_tokens - len(batch.tokens):
                self._add_run(batch, stream, min(room, stream.backlog), step, sampled)
        if not batch.runs:
            return None
        self._in_flight[step] = sampled
        return batch

    def finish(self, step: int, tokens: Sequence[int]) -> list[Committed]:
        """Takes the tokens that the oldest step in flight sampled."""
        committed = []
        for row, (stream, token) in enumerate(zip(self._in_flight.pop(step), tokens, strict=True)):
            if not stream.awaited or stream.awaited[0] != (step, row):
                continue
            stream.awaited.popleft()
            stream.tokens.append(token)
            finish: FinishReason | None = None
            if token in stream.stop_tokens or len(stream.tokens) == stream.max_length:
                finish = "stop" if token in stream.stop_tokens else "length"
                self._evict(stream)
            committed.append(Committed(stream.request, token, finish))
        self.pool.step_finished(step)
        return committed

    def _add_run(
        self, batch: Batch, stream: Stream, count: int, step: int, sampled: list[Stream]
    ) -> None:
        start, samples = stream.issued, count == stream.backlog
        if start < len(stream.tokens):
            batch.tokens.extend(stream.tokens[start : start + count])
        else:
            batch.tokens.append(~feed_index(*stream.awaited[-1], self._limits))
        batch.runs.append(
            Run(
                position=start,
                count=count,
                pages=tuple(stream.pages[: pages_for(start + count)]),
                sampled=int(samples),
                sampling=stream.sampling if samples and stream.sampling.temperature else None,
            )
        )
        stream.issued += count
        stream.last_step = step
        if samples:
            stream.is_decoding = True
            stream.awaited.append((step, len(sampled)))
            sampled.append(stream)

    def _pages_needed(self, stream: Stream) -> int:
        return pages_for(stream.issued + stream.backlog) if self._limits.kv_pages else 0

    def _grow_running(self) -> bool:
        """Finds pages for the running streams, oldest first. Returns whether there were enough."""
        for stream in self._running:
            missing = self._pages_needed(stream) - len(stream.pages)
            # The youngest waits with its pages, since giving them up would only repeat its work.
            while missing > self.pool.free + self.pool.draining and self._running[-1] is not stream:
                self._waiting.appendleft(self._running[-1])
                self._evict(self._running[-1])
            if missing > self.pool.free:
                return False
            stream.pages += self.pool.take(missing)
        return True

    def _admit_waiting(self) -> None:
        while self._waiting and len(self._running) < self._limits.step_rows:
            if (needed := self._pages_needed(self._waiting[0])) > self.pool.free:
                return
            self._running.append(self._waiting.popleft())
            self._running[-1].pages = self.pool.take(needed)

    def _evict(self, stream: Stream) -> None:
        self._running.remove(stream)
        self.pool.release(
            stream.pages, stream.last_step if stream.last_step in self._in_flight else None
        )
        stream.pages, stream.issued, stream.is_decoding = [], 0, False
        stream.awaited.clear()
