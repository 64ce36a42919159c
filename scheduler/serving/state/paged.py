"""KV caches that keep every token's row."""

from collections.abc import Sequence
from itertools import takewhile

from lahar.protocol.steps import PAGE_TOKENS, pages_for
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.state.manager import RunTables
from lahar.scheduler.serving.state.pool import Pool


class PagedState:
    def __init__(self, pages: int) -> None:
        self.pool = Pool(pages)
        self._pages: dict[TokenSequence, list[int]] = {}
        self._remembered: dict[TokenSequence, int] = {}

    def match_prefix(self, keys: Sequence[bytes]) -> set[int]:
        return set(range(1 + len(list(takewhile(self.pool.__contains__, keys)))))

    def resume(self, sequence: TokenSequence) -> None:
        self._remembered[sequence] = cached = sequence.issued // PAGE_TOKENS
        self._pages[sequence] = self.pool.share(sequence.keys(cached))

    def reserve(self, sequence: TokenSequence, end: int, is_drafted: bool = False) -> bool:
        """A prompt takes all its pages at once, so that its prefill cannot stall."""
        pages = self._pages[sequence]
        if (missing := pages_for(max(end, sequence.length)) - len(pages)) > self.pool.free:
            return False
        if missing > 0:
            pages += self.pool.take(missing)
        return True

    def describe(self, sequence: TokenSequence, end: int, tables: RunTables) -> None:
        tables.pages = tuple(self._pages[sequence][: pages_for(end)])

    def commit(self, sequence: TokenSequence) -> None:
        for page in range(self._remembered[sequence], sequence.settled // PAGE_TOKENS):
            self.pool.remember(self._pages[sequence][page], sequence.key(page))
            self._remembered[sequence] = page + 1

    def rollback(self, sequence: TokenSequence) -> None:
        """Later runs write over the rows."""

    def release(self, sequence: TokenSequence) -> None:
        del self._remembered[sequence]
        # A prefix is of no use without its start, so its end must be evicted first.
        self.pool.release(reversed(self._pages.pop(sequence)))
