"""A list of tokens with their kinds, as GGUF and SentencePiece store it, made into a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

from lahar.models import spelling
from lahar.models.schemes import Scheme
from lahar.protocol.errors import ModelError

if TYPE_CHECKING:
    import tokenizers

# Finding a piece's merges takes time quadratic in its length.
_MAX_PIECE_LENGTH = 1024
_MAX_LINE_ENDS = 128


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def damaged(origin: Path, problem: str) -> ModelError:
    return ModelError(f"{origin} has a damaged vocabulary: {problem}")


@dataclass(frozen=True)
class Pieces:
    origin: Path
    tokens: Sequence[str]
    kinds: Sequence[float]

    def byte_level(self, merges: Sequence[str], scheme: Scheme) -> "tokenizers.Tokenizer":
        from tokenizers import Regex, Tokenizer, models, pre_tokenizers

        vocabulary, pairs = self._merging(merges)
        backend = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=scheme.prefers_whole_words))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        return self._with_whole_tokens(backend)

    def by_lines(self, merges: Sequence[str]) -> "tokenizers.Tokenizer":
        """Gemma 4's: BPE on characters, with SentencePiece's spaces and its tokens for bytes."""
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        vocabulary, pairs = self._merging(merges)
        # llama.cpp takes a run of line ends whole if it is a token, whatever the merges.
        runs = [t for t in vocabulary if not t.strip("\n") and 0 < len(t) <= _MAX_LINE_ENDS]
        joins = [(left, right) for left in runs for right in runs if left + right in vocabulary]
        pairs += sorted(set(joins).difference(pairs))
        backend = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", spelling.SPACE_MARK)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        return self._with_whole_tokens(backend)

    def sentencepiece(
        self, scores: Sequence[float], unknown: int, adds_space: bool
    ) -> "tokenizers.Tokenizer":
        """SentencePiece joins the neighbours that form the best-scoring token. That is BPE, with
        a merge for every way to cut a token into two others."""
        from tokenizers import Tokenizer, models, normalizers

        tokens = self.tokens
        if max(map(len, tokens)) > _MAX_PIECE_LENGTH:
            raise damaged(self.origin, f"a token is longer than {_MAX_PIECE_LENGTH} characters")
        vocabulary = {token: id for id, token in enumerate(tokens)}
        # Runs of spaces share one score. With the longest first, they grow from the left as they
        # do in SentencePiece.
        ranked = sorted(tokens, key=len, reverse=True)
        ranked.sort(key=dict(zip(tokens, scores, strict=True)).__getitem__, reverse=True)
        pairs = [
            (token[:cut], token[cut:])
            for token in ranked
            for cut in range(1, len(token))
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        ]
        backend = Tokenizer(
            models.BPE(vocabulary, pairs, unk_token=tokens[unknown], byte_fallback=True)
        )
        prefix = [normalizers.Prepend(" ")] if adds_space else []
        marks = normalizers.Replace(" ", spelling.SPACE_MARK)
        backend.normalizer = normalizers.Sequence([*prefix, marks])
        return self._with_whole_tokens(backend)

    def _merging(self, merges: Sequence[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
        pairs = [merge.partition(" ")[::2] for merge in merges]
        vocabulary = {token: id for id, token in enumerate(self.tokens)}
        # The library panics on some such merges.
        for left, right in pairs:
            if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
                raise damaged(self.origin, f"it cannot merge {left[:80]!r} and {right[:80]!r}")
        return vocabulary, pairs

    def _with_whole_tokens(self, backend: "tokenizers.Tokenizer") -> "tokenizers.Tokenizer":
        """Registers the tokens that are found in a text before the rest of it is split."""
        from tokenizers import AddedToken

        whole = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
        backend.add_tokens(
            [
                AddedToken(token, normalized=False, special=kind != Kind.USER_DEFINED)
                for token, kind in zip(self.tokens, self.kinds, strict=True)
                if kind in whole
            ]
        )
        return backend


def mark_texts(backend: "tokenizers.Tokenizer", marks: Mapping[str, int]) -> None:
    """Sets the "bos" and "eos" that `add_special` puts before and after a text, if any."""
    from tokenizers import processors

    backend.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part in (*marks, "$A")],
        special_tokens=list(marks.items()),
    )
