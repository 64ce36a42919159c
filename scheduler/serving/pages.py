"""The KV pages of a loaded graph."""

from collections import defaultdict
from collections.abc import Iterable


class PagePool:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._draining: dict[int, list[int]] = defaultdict(list)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def draining(self) -> int:
        return sum(map(len, self._draining.values()))

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def release(self, pages: Iterable[int], after_step: int | None) -> None:
        """`after_step` is a step in flight that may still write these pages."""
        (self._free if after_step is None else self._draining[after_step]).extend(pages)

    def step_finished(self, step: int) -> None:
        self._free += self._draining.pop(step, ())
