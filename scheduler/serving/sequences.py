"""One request for tokens, and how far its steps have come."""

import hashlib
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from lahar.protocol.messages import FinishReason
from lahar.protocol.steps import NO_TOKEN, PAGE_TOKENS, Sampling, Steering
from lahar.protocol.values import Array
from lahar.scheduler.serving.steering import Steerer

_NEVER_DRAWN = 2**31


class Awaited(NamedTuple):
    """Where a token is being sampled."""

    step: int
    row: int


class Draft(NamedTuple):
    """Guesses at the tokens that follow the committed ones."""

    tokens: Sequence[int] = ()
    """Those that the graph's drafter is still making are named, until `learn`."""
    window: int = 1
    """How many of the sequence's tokens one step takes. The rest go in the steps behind it."""
    wanted: int | None = None
    """How many guesses the graph's drafter is to make after that step. None leaves it idle."""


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
    min_length: int = 0
    """No stop token is drawn until it is this long."""
    unscored: int = 0
    """How many of the prompt's last tokens still have to be given back with their logprobs."""
    cached_tokens: int | None = None
    """Of the prompt, once it has been admitted."""
    drafter: Callable[[Sequence[int]], Draft] | None = None
    """It is given the tokens after each step that commits any."""
    uses_model: bool = False
    """Whether the graph's drafter reads its prompt, so that it can guess later."""
    draft: Draft = field(default_factory=Draft)
    checkpoints: set[int] = field(default_factory=set)
    """Prefixes, in pages, after which later requests are likely to resume."""
    issued: int = 0
    """Positions that steps have covered."""
    awaited: deque[Awaited] = field(default_factory=deque)
    """For each token after the committed ones."""
    ahead: deque[int] = field(default_factory=deque)
    """What steps were given for those tokens: a guess, or the negative name of a draw."""
    last_step: int = -1
    preemptions: int = 0
    is_decoding: bool = False

    def __post_init__(self) -> None:
        self.is_constrained = self.allowed is not None
        self.waits_for_masks = self.is_constrained
        """Whether a step takes it only once its mask has come."""
        self.prompt_length = len(self.tokens)
        self._steerer = Steerer(self.sampling, self.tokens, self.stop_tokens)
        self._keys: list[bytes] = []

    @property
    def settled(self) -> int:
        """Positions whose state is final. A token that is not committed may lie past a stop."""
        return min(self.issued, len(self.tokens))

    @property
    def length(self) -> int:
        """Positions that steps could cover by now. The last token of all needs no step."""
        return min(len(self.tokens) + len(self.awaited), self.max_length - 1)

    @property
    def backlog(self) -> int:
        """Positions for the next step, without any guesses after the first."""
        if self.waits_for_masks and (self.awaited or self.allowed is None):
            return 0
        return 0 if self.awaits_verdict else self.length - self.issued

    @property
    def awaits_verdict(self) -> bool:
        """Whether it has a draft that cannot go on until a step returns.

        A draft follows on from known tokens and from itself, but not from an unseen draw.
        """
        if self.draft.wanted is not None:
            return bool(self.awaited)
        guesses = self.draft.tokens
        return bool(guesses) and (
            len(self.awaited) > len(guesses) or min(self.ahead, default=0) < 0
        )

    @property
    def next_is_named(self) -> bool:
        """Whether its next step takes a token that an earlier one has yet to sample."""
        return bool(self.awaited and not self.draft.tokens)

    @property
    def scored(self) -> int:
        """The first position whose logits are still needed."""
        return self.prompt_length - 1 - self.unscored if self.unscored else len(self.tokens) - 1

    @cached_property
    def draw(self) -> Sampling | None:
        """As much of its sampling as a worker needs."""
        is_needed = self.sampling.temperature or self.sampling.has_penalty
        return self.sampling.model_copy(update={"logit_bias": {}}) if is_needed else None

    def steering(self) -> Steering | None:
        """For the run whose tokens have just joined `ahead`."""
        may_stop = len(self.tokens) + len(self.awaited) >= self.min_length
        fields: dict[str, Any] = {
            **self._steerer.biases(may_stop=may_stop),
            **self._steerer.penalties(self.tokens, self.ahead),
        }
        if self.is_constrained:
            is_known = self.allowed is not None and not self.awaited
            fields |= {"allowed": self.allowed} if is_known else {"awaits_mask": True}
        return Steering(**fields) if fields else None

    def would_end(self, position: int, token: int) -> bool:
        return token == NO_TOKEN or self._finish_at(position, token) is not None

    def commit(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.allowed = None
        self._steerer.add(token)
        return self._finish_at(len(self.tokens) - 1, token)

    def _finish_at(self, position: int, token: int) -> FinishReason | None:
        if token in self.stop_tokens:
            return "stop"
        return "length" if position + 1 >= self.max_length else None

    def redraft(self) -> None:
        """Each row under a mask would need its own, and a ban on stopping holds for a whole run."""
        if self.drafter:
            draft = self.drafter(self.tokens)
            may_draft = not self.is_constrained and len(self.tokens) >= self.min_length
            most = self.max_length - 1 - len(self.tokens) if may_draft else 0
            self.draft = draft._replace(tokens=draft.tokens[:most]) if most else Draft()

    def learn(self, guesses: Mapping[int, int]) -> None:
        """Replaces the names of a drafter's guesses. `NO_TOKEN` is one that it did not make."""
        known = {name: token if token >= 0 else _NEVER_DRAWN for name, token in guesses.items()}
        self.ahead = deque(known.get(token, token) for token in self.ahead)
        tokens = (known.get(token, token) for token in self.draft.tokens)
        self.draft = self.draft._replace(tokens=[*takewhile(_NEVER_DRAWN.__ne__, tokens)])

    def take_back(self, issued: int) -> None:
        """Forgets every step past that many positions. Their results will be ignored."""
        self.issued, self.draft = issued, Draft()
        self.awaited.clear()
        self.ahead.clear()

    def forget_steps(self) -> None:
        self.take_back(0)
        self.is_decoding, self.last_step, self.waits_for_masks = False, -1, self.is_constrained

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
        """The longest prefix that could come from the cache, which holds no logits."""
        return self.scored // PAGE_TOKENS

    def pages_shared_with(self, other: "TokenSequence") -> int:
        pages = range(min(len(self.tokens) // PAGE_TOKENS, other.resumable_pages))
        if not pages or self.key(0) != other.key(0):
            return 0
        return bisect_left(pages, True, key=lambda page: self.key(page) != other.key(page))
