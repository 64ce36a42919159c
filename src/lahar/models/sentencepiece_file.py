"""A tokenizer.model, which is all the tokenizer that older Llama 2 and Mistral folders have."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lahar.models import spelling
from lahar.models.files import map_file
from lahar.models.pieces import Kind, Pieces, damaged, mark_texts
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError

if TYPE_CHECKING:
    import tokenizers

_MAX_BYTES = 2**24
# The numbers of the fields in sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _BPE = 3, 2
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4

_Row: TypeAlias = tuple[str, float, int]


def read_sentencepiece(path: Path, config: Settings) -> "tokenizers.Tokenizer":
    """As transformers converts it, with the tokens that tokenizer_config.json adds."""
    from tokenizers import decoders, pre_tokenizers

    try:
        rows, adds_space = _read(path)
    except (ValueError, LookupError, TypeError, struct.error):
        raise ModelError(f"{path} is not a SentencePiece model, or is damaged") from None
    for id, row in sorted(_added(path, config)):
        if id > len(rows):
            raise damaged(path, f"{row[0][:80]!r} is added as {id}, but there is no {len(rows)}")
        rows[id : id + 1] = [row]
    tokens, scores, kinds = zip(*rows, strict=True)
    unknown = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else 0
    backend = Pieces(path, tokens, kinds).sentencepiece(scores, unknown, adds_space=False)

    spaced = "always" if config.get("legacy", bool, False) else "first"
    spaced = spaced if config.get("add_prefix_space", bool, adds_space) else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(spelling.SPACE_MARK, spaced, split=False)
    backend.decoder = decoders.Metaspace(spelling.SPACE_MARK, spaced)
    marks = {}
    for role, text in {"bos": "<s>", "eos": "</s>"}.items():
        text = text if text in tokens else f"<{role}>"
        if config.get(f"add_{role}_token", bool, role == "bos") and text in tokens:
            marks[role] = tokens.index(text)
    mark_texts(backend, marks)
    return backend


def _added(path: Path, config: Settings) -> Iterator[tuple[int, _Row]]:
    listed = Settings.from_json(path.with_name("added_tokens.json"), optional=True).values
    added = {str(id): {"content": text} for text, id in listed.items()}
    for id, token in (added | config.get("added_tokens_decoder", dict, {})).items():
        match token:
            case {"content": str(text)} if id.isdecimal() and len(id) < 10:
                yield (
                    int(id),
                    (text, 0, Kind.CONTROL if token.get("special") else Kind.USER_DEFINED),
                )
            case _:
                raise damaged(path, f"the added token {id[:80]!r} is malformed")


def _read(path: Path) -> tuple[list[_Row], bool]:
    """Each token with its score and kind, and whether a space is put before a text."""
    if len(data := map_file(path).data) > _MAX_BYTES:
        raise ValueError
    fields = list(_fields(bytes(data)))
    trainer, normalizer = (dict(_fields(dict(fields)[part])) for part in (_TRAINER, _NORMALIZER))
    rewrites = normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZES_SPACES, True)
    if trainer.get(_ALGORITHM) != _BPE or rewrites:
        raise ModelError(
            f"{path}: only SentencePiece BPE without normalisation is supported; "
            "transformers' save_pretrained writes a tokenizer.json"
        )
    rows = [_row(dict(_fields(value))) for number, value in fields if number == _PIECE]
    if not rows:
        raise ValueError
    return rows, bool(normalizer.get(_ADDS_SPACE, True))


def _row(piece: dict[int, Any]) -> _Row:
    (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
    return str(piece[_TEXT], "utf-8"), score, piece.get(_KIND, Kind.NORMAL)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a protobuf message: an integer, or else its bytes."""
    at = 0

    def integer() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (message[at] & 0x7F) << shift, at + 1
            if message[at - 1] < 0x80:
                return value
        raise ValueError

    while at < len(message):
        number, encoding = divmod(integer(), 8)
        if encoding == 0:
            yield number, integer()
            continue
        size = integer() if encoding == 2 else {1: 8, 5: 4}[encoding]
        if (at := at + size) > len(message):
            raise ValueError
        yield number, message[at - size : at]
