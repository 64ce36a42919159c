"""Decides which tokens go into each step. It touches no socket and no clock.

Steps run ahead of their results: a step may name a token that an earlier one has yet to sample.
Only committed tokens count, so whatever is in flight can be thrown away and computed again.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lahar.protocol.messages import FinishReason
from lahar.protocol.status import ServingStatus
from lahar.protocol.steps import PAGE_TOKENS, Limits, Run, feed_index, pages_for
from lahar.scheduler.serving.pages import PagePool
from lahar.scheduler.serving.streams import Stream


class Batch(NamedTuple):
    runs: list[Run]
    tokens: list[int]
    prefilled: list[Stream]
    sampled: list[Stream]
    """One for each output row."""


class Commit(NamedTuple):
    stream: Stream
    row: int
    token: int
    finish: FinishReason | None


class Batcher:
    """`lanes` is how many steps can make progress at once. Decodes are spread over that many."""

    def __init__(self, limits: Limits, lanes: int, preemptions: int = 0) -> None:
        self.pool = PagePool(limits.kv_pages)
        self._limits = limits
        self._lanes = lanes
        self._waiting: deque[Stream] = deque()
        self._running: list[Stream] = []
        self._in_flight: dict[int, list[Stream]] = {}
        self._preemptions = preemptions

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def status(self) -> ServingStatus:
        return ServingStatus(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_tokens=self._limits.kv_pages * PAGE_TOKENS,
            kv_tokens_used=(self._limits.kv_pages - self.pool.free) * PAGE_TOKENS,
            preemptions=self._preemptions,
        )

    def add(self, stream: Stream) -> None:
        self._waiting.append(stream)

    def cancel(self, stream: Stream) -> None:
        if stream in self._running:
            self._evict(stream)
        else:
            self._waiting.remove(stream)

    def next_batch(self, step: int) -> Batch | None:
        """What step number `step` should carry, if there is anything to do now."""
        batch = Batch([], [], [], [])
        for stream in self._in_turn(step, batch):
            self._add_run(batch, stream, step)
            if len(batch.tokens) == self._limits.step_tokens:
                break
        if not batch.runs:
            return None
        for stream in batch.prefilled:
            self._remember(stream)
        self._in_flight[step] = batch.sampled
        return batch

    def finish(self, step: int, tokens: Sequence[int]) -> list[Commit]:
        """Takes the tokens that the oldest step in flight sampled."""
        commits = []
        for row, (stream, token) in enumerate(zip(self._in_flight.pop(step), tokens, strict=True)):
            if stream.awaited and stream.awaited[0] == (step, row):
                commits.append(Commit(stream, row, token, finish := stream.commit(token)))
                self._remember(stream)
                if finish:
                    self._evict(stream)
        self.pool.step_finished(step)
        return commits

    def _in_turn(self, step: int, batch: Batch) -> Iterator[Stream]:
        """Decodes, then prefills, then new streams. Those are admitted only if there is room."""
        has_pages = self._grow_running()
        ready = [s for s in self._running if s.backlog and len(s.pages) >= self._pages_needed(s)]
        prefilling = [stream for stream in ready if not stream.is_decoding]
        share = -(-sum(stream.is_decoding for stream in self._running) // self._lanes)
        decoding = sorted((s for s in ready if s.is_decoding), key=lambda s: s.last_step)[:share]
        # A step that names a token of the step just before would hold up the first stage.
        due = [s for s in decoding if not s.awaited or step - s.last_step >= self._lanes]
        yield from due
        yield from prefilling
        while has_pages and (stream := self._admit()):
            if stream.backlog:
                yield stream
        if not batch.runs:
            yield from decoding

    def _add_run(self, batch: Batch, stream: Stream, step: int) -> None:
        start, backlog = stream.issued, stream.backlog
        count = min(backlog, self._limits.step_tokens - len(batch.tokens))
        samples = count == backlog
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
                sampling=stream.draw if samples else None,
                steering=stream.steering() if samples else None,
            )
        )
        stream.issued += count
        stream.last_step = step
        if not stream.is_decoding:
            batch.prefilled.append(stream)
        if samples:
            stream.is_decoding = True
            stream.awaited.append((step, len(batch.sampled)))
            batch.sampled.append(stream)

    def _pages_needed(self, stream: Stream) -> int:
        return pages_for(stream.length) if self._limits.kv_pages else 0

    def _grow_running(self) -> bool:
        """Finds pages for the running streams, oldest first. Returns whether there were enough."""
        for stream in self._running:
            if not (missing := self._pages_needed(stream) - len(stream.pages)):
                continue
            # The youngest waits with its pages, since giving them up would only repeat its work.
            while missing > self.pool.free + self.pool.draining and self._running[-1] is not stream:
                self._preemptions += 1
                self._waiting.appendleft(self._running[-1])
                self._evict(self._running[-1])
            if missing > self.pool.free:
                return False
            stream.pages += self.pool.take(missing)
        return True

    def _admit(self) -> Stream | None:
        if not self._waiting or len(self._running) >= self._limits.step_rows:
            return None
        stream = self._waiting[0]
        # The last token must be computed again, for its logits.
        keys = map(stream.key, range((len(stream.tokens) - 1) // PAGE_TOKENS))
        if not (taken := self.pool.take_prefix(keys, self._pages_needed(stream))):
            return None
        stream.pages, stream.remembered = taken
        stream.issued = stream.remembered * PAGE_TOKENS
        if stream.cached_tokens is None:
            stream.cached_tokens = stream.issued
        self._running.append(self._waiting.popleft())
        return stream

    def _remember(self, stream: Stream) -> None:
        """A token that is not committed may lie past a stop, so its page is not cached."""
        full = min(min(stream.issued, len(stream.tokens)) // PAGE_TOKENS, len(stream.pages))
        for index in range(stream.remembered, full):
            self.pool.remember(stream.pages[index], stream.key(index))
        stream.remembered = full

    def _evict(self, stream: Stream) -> None:
        self._running.remove(stream)
        is_in_flight = stream.last_step in self._in_flight
        self.pool.release(stream.pages, stream.last_step if is_in_flight else None)
        stream.forget_steps()
