"""State that is one slot for each sequence, which every token changes.

A run reads one slot and saves to others, so nothing is ever copied. A *snapshot* is a slot that was
saved where a page ends, and that stays in the prefix cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lahar.protocol.steps import PAGE_TOKENS, Save
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.state.manager import RunTables
from lahar.scheduler.serving.state.pool import Pool

SNAPSHOTS_SPARED = 3
"""Drafts leave so many in the cache. A chat's next turn resumes from one of the latest."""


@dataclass
class _Slots:
    live: int | None = None
    """Holds the state after the last run, unless `kept` does."""
    kept: dict[int, int] = field(default_factory=dict)
    """Snapshots, and the states that a draft may roll back to, by their lengths."""
    last_in_answer: bytes | None = None
    """The key of the answer's latest snapshot."""


class RecurrentState:
    def __init__(self, slots: int) -> None:
        self.pool = Pool(slots)
        self._slots: dict[TokenSequence, _Slots] = {}

    def match_prefix(self, keys: Sequence[bytes]) -> set[int]:
        # With a single slot, there is none to go on in beside a snapshot's.
        usable = keys if self.pool.size > 1 else ()
        return {0, *(prefix for prefix, key in enumerate(usable, 1) if key in self.pool)}

    def resume(self, sequence: TokenSequence) -> None:
        slots = self._slots[sequence] = _Slots()
        if sequence.issued:
            (slots.kept[sequence.issued],) = self.pool.share([_key(sequence, sequence.issued)])

    def reserve(self, sequence: TokenSequence, end: int, is_drafted: bool = False) -> bool:
        """The state before each guess is kept, in case that guess is wrong."""
        slots, start = self._slots[sequence], sequence.issued
        guessed = range(max(start, len(sequence.tokens)), end) if is_drafted else ()
        doubtful = [length for length in guessed if length not in slots.kept]
        spared = min(self.pool.cached, SNAPSHOTS_SPARED) if doubtful else 0
        if (slots.live is None) + len(doubtful) + spared > self.pool.free:
            return False
        if slots.live is None:
            (slots.live,) = self.pool.take(1)
        for length, slot in zip(doubtful, self.pool.take(len(doubtful)), strict=True):
            if length == start:
                slot, slots.live = slots.live, slot
            slots.kept[length] = slot
        return True

    def describe(self, sequence: TokenSequence, end: int, tables: RunTables) -> None:
        """A snapshot is taken only if a slot is free."""
        slots, start = self._slots[sequence], sequence.issued
        assert slots.live is not None
        for length in _worth_a_snapshot(sequence, end):
            if length not in slots.kept and self.pool.free:
                (slots.kept[length],) = self.pool.take(1)
        saves = {end: slots.live} | {n: slot for n, slot in slots.kept.items() if start < n <= end}
        tables.source = slots.kept.get(start, slots.live) if start else None
        tables.saves = tuple(Save(*save) for save in sorted(saves.items()))

    def commit(self, sequence: TokenSequence) -> None:
        slots, settled = self._slots[sequence], sequence.settled
        for length in sorted(length for length in slots.kept if length <= settled):
            if length % PAGE_TOKENS == 0:
                self._remember(sequence, slots, length)
            if length < settled:
                self.pool.release([slots.kept.pop(length)])

    def rollback(self, sequence: TokenSequence) -> None:
        kept = self._slots[sequence].kept
        self.pool.release([kept.pop(length) for length in list(kept) if length > sequence.issued])

    def release(self, sequence: TokenSequence) -> None:
        slots = self._slots.pop(sequence)
        self.pool.release([*slots.kept.values(), *([] if slots.live is None else [slots.live])])

    def _remember(self, sequence: TokenSequence, slots: _Slots, length: int) -> None:
        self.pool.remember(slots.kept[length], key := _key(sequence, length))
        if length // PAGE_TOKENS not in sequence.checkpoints and key != slots.last_in_answer:
            if slots.last_in_answer:
                self.pool.demote(slots.last_in_answer)
            slots.last_in_answer = key


def _worth_a_snapshot(sequence: TokenSequence, end: int) -> Iterator[int]:
    """Latest first. An answer may end at any time, so the start of each of its pages gets one."""
    answer_page = sequence.prompt_length // PAGE_TOKENS
    for prefix in range(end // PAGE_TOKENS, sequence.issued // PAGE_TOKENS, -1):
        if prefix in sequence.checkpoints or sequence.is_decoding or prefix == answer_page:
            yield prefix * PAGE_TOKENS


def _key(sequence: TokenSequence, length: int) -> bytes:
    return sequence.key(length // PAGE_TOKENS - 1)
