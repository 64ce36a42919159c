"""One request for tokens, and how far its steps have come."""

import hashlib
from array import array
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lahar.protocol.messages import FinishReason
from lahar.protocol.steps import PAGE_TOKENS, Sampling, Steering
from lahar.protocol.values import Array


class Awaited(NamedTuple):
    """Where a token is being sampled. The tokens after each of `draft` are in the next rows."""

    step: int
    row: int
    draft: Sequence[int] = ()


@dataclass(eq=False)
class TokenSequence:
    request: int
    tokens: MutableSequence[int]
    """The prompt, then the committed tokens."""
    max_length: int
    stop_tokens: frozenset[int]
    sampling: Sampling
    client: bytes = b""
    logprobs: int | None = None
    allowed: Array | None = None
    """The mask on its next token, if it has come."""
    cached_tokens: int | None = None
    """Of the prompt, once it has been admitted."""
    drafter: Callable[[Sequence[int]], Sequence[int]] | None = None
    """Guesses the tokens that come next, so that one step can commit several."""
    checkpoints: set[int] = field(default_factory=set)
    """Prefixes, in pages, after which later requests are likely to resume."""
    issued: int = 0
    """Positions that steps have covered."""
    awaited: deque[Awaited] = field(default_factory=deque)
    last_step: int = -1
    is_decoding: bool = False

    def __post_init__(self) -> None:
        self.is_constrained = self.allowed is not None
        self._is_penalised = bool(self.sampling.presence_penalty or self.sampling.frequency_penalty)
        self._counts: Counter[int] = Counter()
        self._keys: list[bytes] = []
        self.prompt_length = len(self.tokens)

    @property
    def settled(self) -> int:
        """Positions whose state is final. A token that is not committed may lie past a stop."""
        return min(self.issued, len(self.tokens))

    @property
    def needs_each_token(self) -> bool:
        """Whether a draw depends on the host's having seen the token before it."""
        return self._is_penalised or self.is_constrained

    @property
    def length(self) -> int:
        """Positions that steps could cover by now. The last token of all needs no step."""
        return min(len(self.tokens) + len(self.awaited), self.max_length - 1)

    @property
    def backlog(self) -> int:
        """Positions for the next step."""
        if self.awaited and (self.needs_each_token or self.drafter):
            return 0
        return 0 if self.is_constrained and self.allowed is None else self.length - self.issued

    @cached_property
    def draw(self) -> Sampling | None:
        """As much of its sampling as a worker needs."""
        return (
            self.sampling.model_copy(update={"logit_bias": {}})
            if self.sampling.temperature
            else None
        )

    def steering(self) -> Steering | None:
        how = self.sampling
        if not (self._counts or how.logit_bias or self.is_constrained):
            return None
        changes = dict(how.logit_bias)
        for id, count in self._counts.items():
            changes[id] = changes.get(id, 0) - how.presence_penalty - count * how.frequency_penalty
        ids, values = np.fromiter(changes, np.int32), np.fromiter(changes.values(), np.float32)
        return Steering(ids=ids, changes=values, allowed=self.allowed)

    def commit(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.allowed = None
        if self._is_penalised:
            self._counts[token] += 1
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None

    def forget_steps(self) -> None:
        self.issued, self.is_decoding, self.last_step = 0, False, -1
        self.awaited.clear()

    def key(self, page: int) -> bytes:
        """Names the content of a full page, which depends on its tokens and on all before them."""
        while (index := len(self._keys)) <= page:
            tokens = array("i", self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
            content = (self._keys[-1] if index else b"") + tokens.tobytes()
            self._keys.append(hashlib.blake2b(content, digest_size=16).digest())
        return self._keys[page]

    def keys(self, pages: int) -> list[bytes]:
        if pages:
            self.key(pages - 1)
        return self._keys[:pages]

    @property
    def resumable_pages(self) -> int:
        """The longest prefix that could come from the cache. The last token gives the logits."""
        return (len(self.tokens) - 1) // PAGE_TOKENS

    def pages_shared_with(self, other: "TokenSequence") -> int:
        pages = range(min(len(self.tokens) // PAGE_TOKENS, other.resumable_pages))
        if not pages or self.key(0) != other.key(0):
            return 0
        return bisect_left(pages, True, key=lambda page: self.key(page) != other.key(page))
