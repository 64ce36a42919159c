"""The KV pages of a loaded graph. Those that nobody uses are its prefix cache."""

import hashlib
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page's content, which depends on its tokens and on all before them."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    def __init__(self, count: int) -> None:
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Cached pages with no user, least recently used first."""
        self._users: Counter[int] = Counter()
        self._draining: dict[int, list[int]] = defaultdict(list)
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def draining(self) -> int:
        """Pages that will be free once the steps in flight have finished."""
        leaving = Counter(page for pages in self._draining.values() for page in pages)
        return sum(self._users[page] == count for page, count in leaving.items())

    def take(self, count: int) -> list[int]:
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self._users.update(pages)
        return pages

    def take_prefix(self, keys: Iterable[bytes], count: int) -> tuple[list[int], int] | None:
        """`count` pages, if there are enough, and how many at their start are cached `keys`."""
        cached = [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]
        if count - sum(page in self._users for page in cached) > self.free:
            return None
        for page in cached:
            self._idle.pop(page, None)
        self._users.update(cached)
        return cached + self.take(count - len(cached)), len(cached)

    def remember(self, page: int, key: bytes) -> None:
        """Offers a page that is full, or that a step in flight fills, to later steps."""
        if key not in self._by_key and page not in self._keys:
            self._by_key[key], self._keys[page] = page, key

    def forget_all(self) -> None:
        self._blank += self._idle
        for record in (self._idle, self._by_key, self._keys):
            record.clear()

    def release(self, pages: Sequence[int], after_step: int | None) -> None:
        """`after_step` is a step in flight that may still touch these pages."""
        if after_step is not None:
            self._draining[after_step] += pages
            return
        # A prefix is of no use without its start, so its end must be evicted first.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def step_finished(self, step: int) -> None:
        self.release(self._draining.pop(step, ()), None)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
