"""BPE pre-tokenizers, by the names that GGUF gives them."""

from collections.abc import Mapping
from typing import NamedTuple


class Scheme(NamedTuple):
    patterns: tuple[str, ...]
    """They split a text into words, each in turn."""
    adds_bos: bool = False
    prefers_whole_words: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _llama_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_LLAMA3_WORDS = _llama_words(r"\p{N}{1,3}")

SCHEMES: Mapping[str, Scheme] = {
    "gpt-2": Scheme((_GPT2_WORDS,)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Scheme((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"],
        Scheme((_LLAMA3_WORDS,), adds_bos=True, prefers_whole_words=True),
    ),
    **dict.fromkeys(["smaug-bpe", "dbrx", "glm4"], Scheme((_LLAMA3_WORDS,))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], Scheme((_llama_words(r"\p{N}"),))),
    "tekken": Scheme((_cased_words(r"\p{N}"),), adds_bos=True, prefers_whole_words=True),
    "qwen35": Scheme((_llama_words(r"\p{N}", r"\p{L}\p{M}"),)),
    "gpt-4o": Scheme((_cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?"),)),
    "deepseek-v3": Scheme((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)),
}
