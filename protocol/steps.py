"""What a step is: a flat list of tokens from any number of sequences, over a paged KV cache."""

from typing import Annotated, TypeAlias

from pydantic import Field, InstanceOf

from lahar.protocol.values import Array, Count, Frozen, Positive

PAGE_TOKENS = 64
MAX_STEPS_IN_FLIGHT = 16
MAX_BIASES = 4096

TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]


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


class Steering(Frozen):
    """Changes to a row of logits before its draw. The scheduler derives them, step by step."""

    ids: InstanceOf[Array]
    """Distinct, as i32."""
    changes: InstanceOf[Array]
    allowed: InstanceOf[Array] | None
    """One bit for each token of the vocabulary, in i32 words."""


class Limits(Frozen):
    """What a loaded graph has room for."""

    context: Positive
    """Tokens in one sequence."""
    kv_pages: Count
    step_tokens: Positive
    step_rows: Positive
    """Sampled rows in one step, and so also sequences in one step."""


class Run(Frozen):
    """Consecutive tokens of one sequence, within a step."""

    position: Count
    count: Positive
    pages: tuple[int, ...] = ()
    """The sequence's KV pages, up to the run's last token."""
    sampled: Count = 0
    """How many of the run's last tokens get an output row."""
    sampling: Sampling | None = None
    """Workers ignore its penalties and biases, which come as `steering`."""
    steering: Steering | None = None


def steps_in_flight(lanes: int) -> int:
    """One step is queued behind those that run, and one covers the trip through the scheduler."""
    return min(lanes + 2, MAX_STEPS_IN_FLIGHT - 1)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def feed_index(step: int, row: int, limits: Limits) -> int:
    """Where a sampled token waits. A later step names it, as `~index`, in place of a token id."""
    return step % MAX_STEPS_IN_FLIGHT * limits.step_rows + row


def feed_source(index: int, reader: int, limits: Limits) -> tuple[int, int]:
    """The step and row that step `reader` means by `index`."""
    slot, row = divmod(index, limits.step_rows)
    return reader - 1 - (reader - 1 - slot) % MAX_STEPS_IN_FLIGHT, row
