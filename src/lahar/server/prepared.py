"""A request as it leaves its sandbox: checked, tokenized, and small, whatever its body was."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lahar.models.formats.calls import CallParser
from lahar.models.formats.reasoning import Splitter
from lahar.protocol.steps import Sampling
from lahar.protocol.values import Array


class Mask(NamedTuple):
    """Where an answer stands in its grammar."""

    allowed: Array
    """A bit for each token that may come next."""
    is_complete: bool


@dataclass(frozen=True)
class Prompt:
    tokens: Array
    echo: str = ""
    lead: int | None = None
    """A token for the decoder to read first, so that a continuation keeps its leading space."""


@dataclass(frozen=True)
class Prepared:
    prompts: Sequence[Prompt]
    n: int
    """Choices for each prompt."""
    sampling: Sampling
    max_tokens: int | None
    stop_tokens: frozenset[int]
    stop: Sequence[str]
    logprobs: int | None
    stream: bool
    include_usage: bool
    mask: Mask | None = None
    """On the first token, if the sandbox holds a grammar for each choice."""
    shown: Sequence[str] = ()
    """Special tokens that the parsers need to see."""
    new_splitter: Callable[[], Splitter] | None = None
    new_parser: Callable[[], CallParser] | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def prompt_tokens(self) -> int:
        return self.n * sum(len(prompt.tokens) for prompt in self.prompts)
