"""Text to token ids and back."""

import codecs
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from lahar.models.chat import ChatTemplate
from lahar.models.spelling import sentencepiece
from lahar.protocol.errors import ModelError
from lahar.protocol.system import usable_cores

if TYPE_CHECKING:
    import tokenizers

# Checkpoints often declare only one of their end tokens, so these count wherever they are special.
END_TOKENS = {
    *("</s>", "<eos>", "<EOT>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|eom_id|>", "<|eot_id|>"),
    *("<|return|>", "<|call|>", "<|file_sep|>", "<|fim_pad|>", "<|repo_name|>"),
}
# Beside each key, its token is no end: Harmony's ends one message of a turn, and Gemma's is HTML.
_NO_END_BESIDE = {"<|call|>": "<|end|>", "<|tool_response>": "</s>"}

_COUNTED_AT_ONCE, _MOST_ADDED_BY_A_CUT = 2**18, 64
_MOST_THREADS = 8
_LONGEST_TOKEN = 128
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextStream:
    """Decodes one token at a time, holding back a character until all its bytes have come."""

    def __init__(self, bytes_of: Callable[[int], bytes], strip_space: bool) -> None:
        self._bytes_of = bytes_of
        self._strip_space = strip_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        data = self._bytes_of(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)


class Tokenizer:
    """A model's tokenizer, as `Model.tokenizer` gives it."""

    def __init__(
        self,
        backend: "tokenizers.Tokenizer",
        *,
        spelling: Callable[[str], bytes],
        adds_space: bool,
        declared_stops: Iterable[int],
        template: ChatTemplate | None,
    ) -> None:
        self._backend = backend
        self._spelling = spelling
        self._adds_space = adds_space
        self.template = template
        added = backend.get_added_tokens_decoder()
        # Gemma adds runs of spaces as tokens, and spells them as SentencePiece does.
        self._added_bytes = {
            id: token.content.encode()
            for id, token in added.items()
            if token.special or spelling is not sentencepiece
        }
        self.special_ids = {token.content: id for id, token in added.items() if token.special}
        """The tokens that decoding leaves out, by their text."""
        self._hidden = frozenset(self.special_ids.values())
        ends = END_TOKENS - {
            text for key, text in _NO_END_BESIDE.items() if key in self.special_ids
        }
        named = (id for text, id in self.special_ids.items() if text in ends)
        self.stop_tokens: frozenset[int] = frozenset([*declared_stops, *named])
        """Every id that ends a text or a turn."""

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """`add_special` adds what the model expects around a text, such as a BOS token."""
        # Only the batch calls release the GIL.
        batch = [_SURROGATE.sub("\ufffd", text)]
        return list(self._backend.encode_batch_fast(batch, add_special_tokens=add_special)[0].ids)

    def encode_segments(
        self, inputs: Iterable[Sequence[str]], cut_to: int | None = None
    ) -> Generator[tuple[list[int], list[int]], None, None]:
        """For each text or pair: its ids, with their special tokens, and the segment of each id."""

        def encode(texts: Sequence[str]) -> tuple[list[int], list[int]]:
            # The library also encodes all that it cuts off, and pairs up the pieces.
            most = cut_to * _LONGEST_TOKEN if cut_to else None
            parts = tuple(_SURROGATE.sub("\ufffd", text[:most]) for text in texts)
            (encoding,) = self._backend.encode_batch_fast([parts if parts[1:] else parts[0]])
            return encoding.ids, encoding.type_ids

        if cut_to:
            self._backend.enable_truncation(cut_to)
        try:
            with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
                yield from threads.map(encode, inputs)
        finally:
            self._backend.no_truncation()

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether the text surely has more tokens than that. It reads only as far as it must.

        Encoding a text whole takes over 100 bytes of memory for each character.
        """
        for start in range(0, len(text) if len(text) > _COUNTED_AT_ONCE else 0, _COUNTED_AT_ONCE):
            piece = self.encode(text[start : start + _COUNTED_AT_ONCE], add_special=False)
            if (tokens := tokens - len(piece) + _MOST_ADDED_BY_A_CUT) < 0:
                return True
        return False

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt for the assistant's next turn, given messages with `role` and `content`."""
        # The template writes its own BOS.
        return self.encode(self.render_chat(messages), add_special=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The text of that prompt."""
        if self.template is None:
            raise ModelError(
                "this model has no chat template; use --raw (in Python, encode) to continue a text"
            )
        return self.template.render(messages)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        stream = self.stream()
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, *, showing: Iterable[str] = ()) -> TextStream:
        """A decoder whose joined output equals `decode`, plus the special tokens in `showing`."""
        shown = {self.special_ids.get(text) for text in showing}
        return TextStream(
            lambda id: self.spell(id) if id in shown else self.visible(id), self._adds_space
        )

    def visible(self, token: int) -> bytes:
        """The bytes that a token adds to a text."""
        return b"" if token in self._hidden else self.spell(token)

    def spell(self, token: int) -> bytes:
        """A token's bytes, even if it is special."""
        if token in self._added_bytes:
            return self._added_bytes[token]
        # A model's output may be padded beyond its vocabulary.
        return self._spelling(self._backend.id_to_token(token) or "")
