"""Quantiles of a stream of durations, in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Self

_BUCKETS_PER_E = 100
# The standard error of a normal sample's median, in interquartile ranges over the root of its size.
_MEDIAN_ERROR = 0.93


class Distribution:
    """Quantiles are right to 0.5%."""

    def __init__(self) -> None:
        self.count = 0
        self._buckets: Counter[int] = Counter()
        self._least, self._most = math.inf, 0.0

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.count += part.count
            whole._buckets.update(part._buckets)
            whole._least, whole._most = min(whole._least, part._least), max(whole._most, part._most)
        return whole

    def add(self, value: float) -> None:
        self.count += 1
        self._buckets[round(_BUCKETS_PER_E * math.log(max(value, 1)))] += 1
        self._least, self._most = min(self._least, value), max(self._most, value)

    def quantile(self, share: float) -> float:
        """The least value that `share` of the values do not exceed, or 0 without any."""
        remaining = share * self.count
        for bucket in sorted(self._buckets):
            remaining -= self._buckets[bucket]
            if remaining <= 0:
                return min(max(math.exp(bucket / _BUCKETS_PER_E), self._least), self._most)
        return 0.0

    def median_error(self) -> float:
        spread = self.quantile(0.75) - self.quantile(0.25)
        return _MEDIAN_ERROR * spread / math.sqrt(max(1, self.count))


class Tally:
    """Sums for a mean and its standard error. Values that were never added count as 0."""

    def __init__(self) -> None:
        self.total = 0
        self._squares = 0

    def add(self, value: int) -> None:
        self.total += value
        self._squares += value * value

    def error(self, count: int) -> float:
        return math.sqrt(max(0, self._squares - self.total**2 / count) / max(1, count - 1) / count)
