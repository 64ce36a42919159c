"""Numbered pages or slots. Those that nobody uses are the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Pool:
    """Stages run steps in order, so what one step releases is free for the next to take."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Cached entries with no user, in the order in which they would be evicted."""
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def cached(self) -> int:
        """Those of the free entries that the prefix cache would lose."""
        return len(self._idle)

    def take(self, count: int) -> list[int]:
        entries = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self._users.update(entries)
        return entries

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """The cached entries of these keys, which the caller must only read."""
        entries = [self._by_key[key] for key in keys]
        for entry in entries:
            self._idle.pop(entry, None)
        self._users.update(entries)
        return entries

    def remember(self, entry: int, key: bytes) -> None:
        """Offers an entry that is complete, or that a step in flight completes, to later steps."""
        if key not in self._by_key and entry not in self._keys:
            self._by_key[key], self._keys[entry] = entry, key

    def release(self, entries: Iterable[int]) -> None:
        """Of those that stay cached, the first is evicted first."""
        for entry in entries:
            self._users[entry] -= 1
            if not self._users[entry]:
                del self._users[entry]
                if entry in self._keys:
                    self._idle[entry] = None
                else:
                    self._blank.append(entry)

    def demote(self, key: bytes) -> None:
        """Makes it the next to be evicted, unless it is in use."""
        if key in self._by_key and self._by_key[key] in self._idle:
            self._idle.move_to_end(self._by_key[key], last=False)

    def forget_all(self) -> None:
        self._blank += self._idle
        for record in (self._idle, self._by_key, self._keys):
            record.clear()

    def _evict(self) -> int:
        entry, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(entry)]
        return entry
