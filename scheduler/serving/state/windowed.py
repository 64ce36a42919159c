"""KV caches that keep only the pages in a sequence's window."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from lahar.protocol.steps import PAGE_TOKENS, first_page_seen, pages_for
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.state.manager import RunTables
from lahar.scheduler.serving.state.pool import Pool


@dataclass
class _Window:
    pages: deque[int]
    first: int
    """Where the first of them is in the sequence."""
    remembered: int
    has_begun: bool = False


class WindowedState:
    def __init__(self, window: int, pages: int) -> None:
        self.pool = Pool(pages)
        self._window = window
        self._held: dict[TokenSequence, _Window] = {}

    def match_prefix(self, keys: Sequence[bytes]) -> set[int]:
        found, cached_from = {0}, 0
        for prefix, key in enumerate(keys, 1):
            if key not in self.pool:
                cached_from = prefix
            if cached_from <= self._first_needed(prefix):
                found.add(prefix)
        return found

    def resume(self, sequence: TokenSequence) -> None:
        prefix = sequence.issued // PAGE_TOKENS
        first = self._first_needed(prefix)
        pages = self.pool.share(sequence.keys(prefix)[first:])
        self._held[sequence] = _Window(deque(pages), first, prefix)

    def reserve(self, sequence: TokenSequence, end: int, is_drafted: bool = False) -> bool:
        held = self._held[sequence]
        missing = pages_for(end) - held.first - len(held.pages)
        # A preempted sequence may lose its whole prompt, so a newcomer leaves each room to grow.
        spare = len(self._held) if not held.has_begun and len(self._held) > 1 else 0
        if missing + spare > self.pool.free:
            return False
        held.has_begun = True
        if missing > 0:
            held.pages += self.pool.take(missing)
        return True

    def describe(self, sequence: TokenSequence, end: int, tables: RunTables) -> None:
        held = self._held[sequence]
        tables.window_pages[self._window] = tuple(islice(held.pages, pages_for(end) - held.first))

    def commit(self, sequence: TokenSequence) -> None:
        held, settled = self._held[sequence], sequence.settled
        for page in range(held.remembered, settled // PAGE_TOKENS):
            self.pool.remember(held.pages[page - held.first], sequence.key(page))
            held.remembered = page + 1
        for page in range(held.first, first_page_seen(settled, self._window)):
            self.pool.release([held.pages.popleft()])
            held.first += 1
            # Otherwise one long prompt would push every other sequence's window out of the cache.
            if not any(self._first_needed(each) <= page < each for each in sequence.checkpoints):
                self.pool.demote(sequence.key(page))

    def rollback(self, sequence: TokenSequence) -> None:
        """Pages leave only behind the settled tokens, and later runs write over the rows."""

    def release(self, sequence: TokenSequence) -> None:
        self.pool.release(reversed(self._held.pop(sequence).pages))

    def _first_needed(self, prefix: int) -> int:
        return first_page_seen(prefix * PAGE_TOKENS, self._window)
