"""What the batcher knows of any kind of state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lahar.protocol.steps import Save
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.state.pool import Pool


@dataclass
class RunTables:
    """The fields of a `Run` that say where its state is."""

    pages: tuple[int, ...] = ()
    window_pages: dict[int, tuple[int, ...]] = field(default_factory=dict)
    source: int | None = None
    saves: tuple[Save, ...] = ()


class StateManager(Protocol):
    """Prefixes are counted in pages, and other lengths in tokens.

    A sequence's next run starts at its `issued`. A *drafted* run may be rolled back in part.
    """

    pool: Pool

    def match_prefix(self, keys: Sequence[bytes]) -> set[int]:
        """The prefixes of these pages after which a sequence could resume. 0 is always one."""

    def resume(self, sequence: TokenSequence) -> None:
        """Starts to keep the sequence, whose `issued` is a prefix that has just matched."""

    def reserve(self, sequence: TokenSequence, end: int, is_drafted: bool = False) -> bool:
        """Finds room for a run up to `end`, and tells whether there was enough."""

    def describe(self, sequence: TokenSequence, end: int, tables: RunTables) -> None:
        """Fills in its own tables, for a run that has room and is about to be issued."""

    def commit(self, sequence: TokenSequence) -> None:
        """Caches the state of the sequence's `settled` tokens, and frees what no run will need."""

    def rollback(self, sequence: TokenSequence) -> None:
        """Drops the state past the sequence's `issued`, which has been moved back."""

    def release(self, sequence: TokenSequence) -> None: ...
