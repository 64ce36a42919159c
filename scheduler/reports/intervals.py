"""The union of overlapping intervals, in bounded memory."""

from collections import deque

# A step overlaps only the steps that were in flight with it, so old intervals can be forgotten.
_REMEMBERED = 1024


class IntervalUnion:
    def __init__(self) -> None:
        self._disjoint: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)

    def add(self, start: int, end: int) -> int:
        """Adds an interval, and returns by how much the union grew."""
        if end <= start:
            return 0
        later = []
        while self._disjoint and self._disjoint[-1][0] > end:
            later.append(self._disjoint.pop())
        absorbed = 0
        while self._disjoint and self._disjoint[-1][1] >= start:
            first, last = self._disjoint.pop()
            absorbed += last - first
            start, end = min(start, first), max(end, last)
        self._disjoint.append((start, end))
        self._disjoint.extend(reversed(later))
        return end - start - absorbed
