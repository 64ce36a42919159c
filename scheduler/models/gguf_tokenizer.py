"""The tokenizer that a GGUF file's metadata describes, rebuilt on the `tokenizers` library."""

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from lahar.protocol.errors import ModelError
from lahar.scheduler.models import spelling
from lahar.scheduler.models.chat import ChatTemplate
from lahar.scheduler.models.gguf_file import NumberArray, StringArray
from lahar.scheduler.models.settings import Settings
from lahar.scheduler.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

# Finding a piece's merges takes time quadratic in its length.
_MAX_PIECE_LENGTH = 1024


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class _Scheme(NamedTuple):
    """A BPE pre-tokenizer: the patterns that split a text into words, applied in turn."""

    patterns: tuple[str, ...]
    adds_bos: bool = False
    prefers_whole_words: bool = False


def _llama_words(digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SCHEMES = {
    "gpt-2": _Scheme((_GPT2_WORDS,)),
    "smollm": _Scheme((r"\p{N}", _GPT2_WORDS)),
    "llama-bpe": _Scheme((_llama_words(r"\p{N}{1,3}"),), adds_bos=True, prefers_whole_words=True),
    "qwen2": _Scheme((_llama_words(r"\p{N}"),)),
}
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "eot": "eot",
    "eom": "eom",
    "unk": "unknown",
    "pad": "padding",
}
"""Special tokens as chat templates name them, and as GGUF does."""


def gguf_tokenizer(metadata: Settings) -> Tokenizer:
    metadata.expect("tokenizer.ggml.model", "gpt2", "llama")
    is_bpe = metadata.get("tokenizer.ggml.model", str) == "gpt2"
    tokens = metadata.get("tokenizer.ggml.tokens", StringArray).decode()
    ids = _special_ids(metadata, tokens, {} if is_bpe else {"unk": 0, "bos": 1, "eos": 2})
    if is_bpe:
        metadata.expect("tokenizer.ggml.pre", *_SCHEMES)
        metadata.expect("tokenizer.ggml.add_space_prefix", False)
        scheme = _SCHEMES[metadata.get("tokenizer.ggml.pre", str)]
        adds_bos, adds_space = scheme.adds_bos, False
        backend = _byte_level(metadata, tokens, scheme)
    else:
        adds_bos, adds_space = True, metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
        backend = _sentencepiece(metadata, tokens, ids["unk"], adds_space)
    _add_whole_tokens(backend, metadata, tokens)
    _add_text_marks(backend, metadata, ids, adds_bos)
    template = metadata.get("tokenizer.chat_template", str, "")
    for_tools = metadata.get("tokenizer.chat_template.tool_use", str, "")
    special = {f"{role}_token": tokens[id] for role, id in ids.items()}
    return Tokenizer(
        backend,
        spelling=spelling.byte_level if is_bpe else spelling.sentencepiece,
        adds_space=adds_space,
        declared_stops=[ids[role] for role in ("eos", "eot", "eom") if role in ids],
        template=ChatTemplate(template, special, for_tools) if template else None,
    )


def _special_ids(metadata: Settings, tokens: list[str], defaults: dict[str, int]) -> dict[str, int]:
    ids = {}
    for role, name in _ROLES.items():
        key = f"tokenizer.ggml.{name}_token_id"
        id = metadata.get(key, int, defaults.get(role, -1))
        if 0 <= id < len(tokens):
            ids[role] = id
        elif role in defaults:
            raise metadata.invalid(key, "the id of a token")
    return ids


def _per_token(metadata: Settings, key: str, tokens: list[str], default: float) -> list[float]:
    values = metadata.get(key, NumberArray).decode() if key in metadata else [default] * len(tokens)
    if len(values) != len(tokens):
        raise _damaged(metadata, f"{key} must have one entry for each token")
    return values


def _damaged(metadata: Settings, problem: str) -> ModelError:
    return ModelError(f"{metadata.origin} has a damaged vocabulary: {problem}")


def _byte_level(metadata: Settings, tokens: list[str], scheme: _Scheme) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    merges = metadata.get("tokenizer.ggml.merges", StringArray).decode()
    pairs = [merge.partition(" ")[::2] for merge in merges]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    # The library panics on some such merges.
    for left, right in pairs:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise _damaged(metadata, f"it cannot merge {left[:80]!r} and {right[:80]!r}")
    backend = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=scheme.prefers_whole_words))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return backend


def _sentencepiece(
    metadata: Settings, tokens: list[str], unknown: int, adds_space: bool
) -> "tokenizers.Tokenizer":
    """SentencePiece joins the neighbours that form the best-scoring token. That is BPE, with a
    merge for every way to cut a token into two others."""
    from tokenizers import Tokenizer, models, normalizers

    if max(map(len, tokens)) > _MAX_PIECE_LENGTH:
        raise _damaged(metadata, f"a token is longer than {_MAX_PIECE_LENGTH} characters")
    scores = _per_token(metadata, "tokenizer.ggml.scores", tokens, 0)
    vocabulary = {token: id for id, token in enumerate(tokens)}
    # Runs of spaces share one score. With the longest first, they grow from the left as they do
    # in SentencePiece.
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
    return backend


def _add_whole_tokens(
    backend: "tokenizers.Tokenizer", metadata: Settings, tokens: list[str]
) -> None:
    """Registers the tokens that are found in a text before the rest of it is split."""
    from tokenizers import AddedToken

    kinds = _per_token(metadata, "tokenizer.ggml.token_type", tokens, _Kind.NORMAL)
    whole = {_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED}
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _Kind.USER_DEFINED)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in whole
        ]
    )


def _add_text_marks(
    backend: "tokenizers.Tokenizer", metadata: Settings, ids: dict[str, int], adds_bos: bool
) -> None:
    """Sets what `add_special` puts before and after a text."""
    from tokenizers import processors

    def mark(role: str, default: bool) -> list[str]:
        is_added = metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default)
        return [role] if is_added and role in ids else []

    backend.post_processor = processors.TemplateProcessing(
        single=[*mark("bos", adds_bos), "$A", *mark("eos", False)], special_tokens=list(ids.items())
    )
