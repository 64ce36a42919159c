"""A request as it leaves its sandbox: checked, tokenized, and small, whatever its body was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lahar.models.formats.calls import CallParser
from lahar.models.formats.reasoning import Splitter
from lahar.models.formats.unclosed import CallFinder
from lahar.protocol.messages import FinishReason
from lahar.protocol.steps import Sampling
from lahar.protocol.values import Array


class Mask(NamedTuple):
    """Where an answer stands in its grammar."""

    allowed: Array
    """A bit for each token that may come next."""
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Prompt:
    tokens: Array
    echo: str = ""
    lead: int | None = None
    """A token for the decoder to read first, so that a continuation keeps its leading space."""
    is_scored: bool = False
    """Whether it is echoed token by token, with their logprobs."""


@dataclass(frozen=True)
class Prepared:
    prompts: Sequence[Prompt]
    n: int
    """Choices for each prompt."""
    sampling: Sampling
    max_tokens: int | None
    min_tokens: int
    stop_tokens: frozenset[int]
    stop: Sequence[str]
    named_stops: Mapping[int, str]
    """The stop strings that are special tokens, by their ids."""
    hidden_in_stops: Sequence[str]
    """The special tokens that stop strings hold, though an answer does not show them."""
    logprobs: int | None
    prediction: Array | None
    stream: bool
    include_usage: bool
    mask: Mask | None = None
    """On the first token, if the sandbox holds a grammar for each choice."""
    grammar: str = ""
    """Its source, for another sandbox to take over."""
    shown: Sequence[str] = ()
    """Special tokens that the parsers need to see."""
    new_splitter: Callable[[], Splitter] | None = None
    new_parser: Callable[[], CallParser] | None = None
    new_finder: Callable[[], CallFinder] | None = None
    kept: Mapping[str, str] = field(default_factory=dict)
    """What its API needs for the reply, as pieces of JSON."""

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def size(self) -> int:
        """What it holds while it waits, in tokens of four bytes."""
        predicted = 0 if self.prediction is None else len(self.prediction)
        tokens = self.n * sum(len(prompt.tokens) + predicted for prompt in self.prompts)
        return tokens + sum(map(len, [self.grammar, *self.kept.values()])) // 4
