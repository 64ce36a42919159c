"""Holds an answer to a grammar, with llguidance."""

import re
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lahar.models import Tokenizer
from lahar.models.formats.lark import Lark
from lahar.protocol.messages import FinishReason
from lahar.protocol.values import Array
from lahar.server.errors import ApiError

# An object with n optional properties takes about 4n.
_MAX_ITEMS_IN_ROW = 20_000


class Grammar:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.allowed: Array = np.frombuffer(matcher.compute_bitmask(), np.int32)
        """A bit for each token that may come next."""

    @property
    def finish_reason(self) -> FinishReason | None:
        """An answer that the grammar cannot follow any further is cut short. It does not fail."""
        if self._matcher.is_error():
            return "length"
        return "stop" if self._matcher.is_stopped() else None

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = np.frombuffer(self._matcher.compute_bitmask(), np.int32)


class Grammars:
    """Compiles grammars for one vocabulary, which takes up to a second to index."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._special = {t: id for t, id in tokenizer.special_ids.items() if id < vocabulary_size}
        self._spellings = [tokenizer.spell(id) for id in range(vocabulary_size)]
        stops = sorted(id for id in tokenizer.stop_tokens if id < vocabulary_size)
        self._index: LLTokenizer | None = None
        if stops:
            vocabulary = _Vocabulary(
                tokens=self._spellings,
                special_token_ids=sorted({*self._special.values(), *stops}),
                eos_token_id=stops[0],
                bos_token_id=None,
                encode=self._encode,
            )
            self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=stops)

    def lark(self, tags: Iterable[str]) -> Lark:
        return Lark({tag: self._special[tag] for tag in tags if tag in self._special})

    def compile(self, source: str, param: str) -> Grammar:
        if self._index is None:
            raise ApiError(f"{param} needs a model that has an end token", param=param)
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=_MAX_ITEMS_IN_ROW)
        grammar = Grammar(matcher := LLMatcher(self._index, source, log_level=0, limits=limits))
        if matcher.is_error():
            reason = " ".join(re.split(r"\n +\d+ \|", matcher.get_error())[0].split())[:300]
            raise ApiError(f"{param} cannot be enforced: {reason}", param=param)
        return grammar

    def _encode(self, text: str) -> list[int]:
        """The tokens of a text in mid-answer: no space is added, and nothing in it is special."""
        ids = self._tokenizer.encode(f"\x02{text}", add_special=False)
        while ids and b"\x02" not in self._tokenizer.spell(ids.pop(0)):
            pass
        is_exact = b"".join(map(self._tokenizer.visible, ids)) == text.encode()
        return ids if is_exact or self._index is None else self._index.greedy_tokenize(text)


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        # llguidance passes bytes unless they are refused.
        return list(self.encode(text + ""))
