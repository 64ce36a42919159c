"""Sizes the pool of each state group. All follow from one number, the pages of the KV pool."""

from collections.abc import Iterable
from typing import NamedTuple

from lahar.protocol.graph import Buffer, BufferKind, Graph, OpType
from lahar.protocol.steps import PAGE_TOKENS, Limits, pages_for

# Windows and recurrent state cost the same for a sequence of any length. They get room for one
# sequence for each so many tokens of the KV pool, which leaves most memory for long contexts.
_TOKENS_A_SEQUENCE = 16_384
# A turn of a chat resumes from a snapshot, and leaves one for its prompt and two for its answer.
_FEWEST_SNAPSHOTS = 4
# With these, a lone sequence can try three guesses in a step, each of which needs a slot.
_FOR_GUESSES = 2


class StateGroups(NamedTuple):
    """A graph's state, as the largest buffer of each group."""

    caches: dict[int | None, Buffer]
    """By window."""
    recurrent: Buffer | None
    can_generate: bool

    def __bool__(self) -> bool:
        return bool(self.caches or self.recurrent)

    def window_pages(
        self, kv_pages: int, sequences: int, step_tokens: int, max_buffer_bytes: int
    ) -> dict[int, int]:
        def pages(window: int, cache: Buffer) -> int:
            bindable = max_buffer_bytes // _page_bytes(cache)
            wanted = min(bindable, _window_pages(window, sequences, step_tokens))
            return min(kv_pages, max(wanted, _window_pages(window, 1, step_tokens)))

        return {window: pages(window, cache) for window, cache in self.caches.items() if window}

    def recurrent_slots(self, sequences: int, max_buffer_bytes: int) -> int:
        if not (self.recurrent and self.can_generate):
            return int(bool(self.recurrent))
        snapshots = _FEWEST_SNAPSHOTS + _FOR_GUESSES + sequences // 2
        return max(1, min(sequences + snapshots, max_buffer_bytes // self.recurrent.row_bytes))

    def most_kv_pages(self, step_tokens: int, max_buffer_bytes: int) -> int | None:
        """A layer's cache must fit one binding. None if that sets no limit."""
        bindable = {w: max_buffer_bytes // _page_bytes(cache) for w, cache in self.caches.items()}
        return min(
            (n for w, n in bindable.items() if not w or n < _window_pages(w, 1, step_tokens)),
            default=None,
        )


def state_groups(graph: Graph) -> StateGroups:
    states = sorted(
        states_among(graph, {name for node in graph.nodes for name in node.inputs}),
        key=lambda state: state.row_bytes,
    )
    return StateGroups(
        {state.window: state for state in states if not state.is_recurrent},
        next((state for state in reversed(states) if state.is_recurrent), None),
        any(node.op is OpType.SAMPLE for node in graph.nodes),
    )


def states_among(graph: Graph, names: Iterable[str]) -> list[Buffer]:
    return [b for b in map(graph.buffers.__getitem__, names) if b.kind is BufferKind.STATE]


def sequences_expected(kv_pages: int, context: int, promised_context: int) -> int:
    """How many share a KV pool: one of the promised length, and others in the rest of it."""
    rest = max(0, kv_pages - pages_for(promised_context))
    return bool(promised_context) + -(-rest // pages_for(min(context, _TOKENS_A_SEQUENCE)))


def largest_state_bytes(graph: Graph, limits: Limits) -> int:
    states = states_among(graph, {name for node in graph.nodes for name in node.inputs})
    return max((state.nbytes(limits.extents_of(state)) for state in states), default=0)


def _page_bytes(cache: Buffer) -> int:
    return cache.row_bytes * PAGE_TOKENS


def _window_pages(window: int, sequences: int, step_tokens: int) -> int:
    """A window may begin and end within a page, and a step's tokens come on top of it."""
    return sequences * (pages_for(window) + 1) + pages_for(step_tokens)
