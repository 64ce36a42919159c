"""What a step is: a flat list of tokens from any number of sequences, and their state."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple, Self, TypeAlias

import numpy as np
from pydantic import Field, InstanceOf

from lahar.protocol.graph import Buffer, Extents
from lahar.protocol.graph.drafter import MAX_DRAFTED
from lahar.protocol.values import Array, Count, Frozen, Positive

PAGE_TOKENS = 64
MAX_STEPS_IN_FLIGHT = 16
MAX_BIASES = 4096
MAX_SHORT_RUN = 16
"""A longer run saves recurrent state only after its last token, and where a page ends."""
NO_TOKEN = -1
"""What is sampled from logits that are not finite."""
NOT_FINITE = (
    "the model's logits are not finite; its file may be damaged, or its values may overflow on "
    "this device"
)

TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]

_NONE = Field(default_factory=lambda: np.empty(0, np.int32))


class Sampling(Frozen):
    """How a token is drawn. Filters apply after the temperature, in the order of the fields."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    """0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """0 keeps the whole vocabulary."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    """With the token's position, it fixes the draw."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Taken from the logit of each token that was generated before."""
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Taken from it once for each time."""
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=MAX_BIASES
    )
    """Added to logits. Like the penalties, it applies before the temperature."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Divides a positive logit of a token in the prompt or the answer, and multiplies any other."""
    repetition_window: Positive | None = None
    """It counts only so many of the last tokens."""

    @property
    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Steering(Frozen):
    """What changes a run's logits before each draw. The arrays are i32, but for `changes`.

    A token that an earlier step has yet to sample is given by its name: see `feed_index`.
    `repeated` and `generated` are as the run's last row sees them. Each row before sees one fewer.
    """

    ids: InstanceOf[Array] = _NONE
    """Distinct tokens, each with a bias in `changes`."""
    changes: InstanceOf[Array] = _NONE
    repeated: InstanceOf[Array] = _NONE
    """Tokens that get the repetition penalty."""
    generated: InstanceOf[Array] = _NONE
    """Rows of a token and a count, for the other two penalties. A token may have several."""
    forced: tuple[int, ...] = ()
    """For each row, the only token that it may draw."""
    allowed: InstanceOf[Array] | None = None
    """One bit for each token of the vocabulary."""
    awaits_mask: bool = False
    """Whether `allowed` follows the step, in a `Masks` message."""


class Limits(Frozen):
    """What a loaded graph has room for."""

    context: Positive
    """Tokens in one sequence."""
    kv_pages: Count
    """Of each KV cache without a window. 0 means that the graph has no state of any kind."""
    window_pages: dict[int, Positive] = Field(default_factory=dict)
    """Of each KV cache with a window, by that window."""
    recurrent_slots: Count = 0
    """Rows of each recurrent state. A sequence takes one, and so does a snapshot."""
    step_tokens: Positive
    step_rows: Positive
    """Sampled rows in one step."""
    max_running: Positive | None = None
    long_step_tokens: Positive | None = None
    """A step of prompts may be this long, while no sequence is decoding."""

    @property
    def most_tokens(self) -> int:
        """In any step."""
        return self.long_step_tokens or self.step_tokens

    @property
    def sequences(self) -> int:
        """The most that run at once. Each needs a row."""
        return min(self.step_rows, self.max_running or self.step_rows)

    def extents_of(self, buffer: Buffer) -> Extents:
        """The sizes at which the buffer is allocated."""
        pages = self.window_pages[buffer.window] if buffer.window else self.kv_pages
        return {
            "tokens": self.most_tokens,
            "sampled": self.step_rows,
            "slots": pages * PAGE_TOKENS,
            "sequences": self.recurrent_slots,
        }


class Save(NamedTuple):
    """The recurrent state after a sequence's first `length` tokens goes to `slot`."""

    length: Positive
    slot: Count


class Drafting(Frozen):
    """What a graph's drafter does after a run."""

    following: tuple[int, ...]
    """The token after each of the run's, as far as they are known, guessed or named."""
    guesses: Count
    """How many to make. With none, it only stores its keys and values."""


class Run(Frozen):
    """Consecutive tokens of one sequence, within a step."""

    position: Count
    count: Positive
    pages: tuple[int, ...] = ()
    """The sequence's KV pages, up to the run's last token."""
    window_pages: dict[int, tuple[int, ...]] = Field(default_factory=dict)
    """For each window, the last pages up to that token: those that the run can see."""
    source: Count | None = None
    """The slot that holds its recurrent state before the run. None stands for zeros."""
    saves: tuple[Save, ...] = ()
    """Only the last may be to `source`. No other run of the step uses these slots."""
    sampled: Count = 0
    """How many of the run's last tokens get an output row."""
    sampling: Sampling | None = None
    """Workers ignore its biases, which come as `steering`."""
    steering: Steering | None = None
    drafting: Drafting | None = None
    sizes: dict[str, Positive] | None = None
    """Of the graph's named dimensions."""
    is_draft: bool = False
    """Whether a drafter is running it, so that each row draws the token after the next."""

    def in_window(self, window: int | None) -> Self:
        """The run with the `pages` of the caches that have this window.

        A page that has left the window is replaced by the first that has not.
        """
        if window is None:
            return self
        held = self.window_pages[window]
        gone = pages_for(self.position + self.count) - len(held)
        return self.model_copy(update={"pages": held[:1] * gone + held})


def steps_in_flight(lanes: int) -> int:
    """One step is queued behind those that run, and one covers the trip through the scheduler."""
    return min(lanes + 2, MAX_STEPS_IN_FLIGHT - 1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_page_seen(position: int, window: int) -> int:
    """The earliest page in the window of the token at `position`."""
    return max(0, position + 1 - window) // PAGE_TOKENS


def feed_index(step: int, row: int, limits: Limits) -> int:
    """Where a sampled token waits. A later step names it, as `~index`, in place of a token id."""
    return step % MAX_STEPS_IN_FLIGHT * limits.step_rows + row


def guess_index(step: int, row: int, depth: int, limits: Limits) -> int:
    """The same for a drafter's guess: the one that is `depth` tokens after that row's draw."""
    return depth * MAX_STEPS_IN_FLIGHT * limits.step_rows + feed_index(step, row, limits)


def feed_size(limits: Limits) -> int:
    return guess_index(0, 0, 1 + MAX_DRAFTED, limits)


def feed_source(index: int, reader: int, limits: Limits) -> tuple[int, int]:
    """The step and row that step `reader` means by `index`."""
    slot, row = divmod(index, limits.step_rows)
    return reader - 1 - (reader - 1 - slot) % MAX_STEPS_IN_FLIGHT, row


def lone_run(position: int, count: int, limits: Limits, sampled: int = 0) -> Run:
    """A run of a sequence that has all the state to itself. A window's pages are used in turn."""
    end = pages_for(position + count) if limits.kv_pages else 0
    has_slot = limits.recurrent_slots > 0
    return Run(
        position=position,
        count=count,
        pages=tuple(range(end)),
        window_pages={
            window: tuple(page % pages for page in range(first_page_seen(position, window), end))
            for window, pages in limits.window_pages.items()
        },
        source=0 if has_slot and position else None,
        saves=(Save(position + count, 0),) if has_slot else (),
        sampled=sampled,
    )


def packed_runs(lengths: Sequence[int], limits: Limits, sampled: int) -> list[Run]:
    """Whole sequences that have all the pages to themselves, and keep no recurrent state."""
    ends = accumulate(map(pages_for, lengths), initial=0)
    pages = (tuple(range(*pair)) if limits.kv_pages else () for pair in pairwise(ends))
    return [
        Run(
            position=0,
            count=count,
            pages=own,
            window_pages=dict.fromkeys(limits.window_pages, own),
            sampled=sampled,
        )
        for count, own in zip(lengths, pages, strict=True)
    ]
