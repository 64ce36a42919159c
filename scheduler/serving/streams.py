"""One request for tokens, and how far its steps have come."""

from collections import Counter, deque
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lahar.protocol.messages import FinishReason
from lahar.protocol.steps import PAGE_TOKENS, Sampling, Steering
from lahar.protocol.values import Array
from lahar.scheduler.serving.pages import page_key


@dataclass(eq=False)
class Stream:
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
    pages: list[int] = field(default_factory=list)
    remembered: int = 0
    """Pages that have been offered to the prefix cache."""
    issued: int = 0
    """Positions that steps have covered."""
    awaited: deque[tuple[int, int]] = field(default_factory=deque)
    """The step and row of each token that is being sampled."""
    last_step: int = -1
    is_decoding: bool = False

    def __post_init__(self) -> None:
        self.is_constrained = self.allowed is not None
        self._is_penalised = bool(self.sampling.presence_penalty or self.sampling.frequency_penalty)
        self._counts: Counter[int] = Counter()
        self._keys: list[bytes] = []

    @property
    def length(self) -> int:
        """Positions that steps could cover by now. The last token of all needs no step."""
        return min(len(self.tokens) + len(self.awaited), self.max_length - 1)

    @property
    def backlog(self) -> int:
        """Positions for the next step. A draw that depends on the last token cannot run ahead."""
        if self.awaited and (self._is_penalised or self.is_constrained):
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
        self.awaited.popleft()
        self.tokens.append(token)
        self.allowed = None
        if self._is_penalised:
            self._counts[token] += 1
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None

    def forget_steps(self) -> None:
        self.pages, self.issued, self.is_decoding, self.last_step = [], 0, False, -1
        self.awaited.clear()

    def key(self, page: int) -> bytes:
        """Names the content of a page whose tokens are all committed."""
        while (index := len(self._keys)) <= page:
            tokens = self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
            self._keys.append(page_key(self._keys[-1] if index else b"", tokens))
        return self._keys[page]
