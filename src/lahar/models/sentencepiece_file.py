"""A tokenizer.model, which is all the tokenizer that older Llama 2 and Mistral folders have."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from lahar.models import spelling
from lahar.models.files import read_bytes
from lahar.models.pieces import Kind, Pieces, damaged, mark_texts
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError

if TYPE_CHECKING:
    import tokenizers

_MAX_BYTES = 2**24
_Row: TypeAlias = tuple[str, float, int]


def read_sentencepiece(path: Path, config: Settings) -> "tokenizers.Tokenizer":
    """As transformers converts it, with the tokens that tokenizer_config.json adds."""
    from tokenizers import decoders, pre_tokenizers

    rows, adds_space = _read(path)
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
    from google.protobuf.message import DecodeError

    # Its classes are made at run time, where no type checker sees them.
    schema = import_module("sentencepiece.sentencepiece_model_pb2")
    model = schema.ModelProto()
    with suppress(DecodeError):
        model = schema.ModelProto.FromString(read_bytes(path, _MAX_BYTES))
    rows = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    # protobuf gives bytes for a text that is not UTF-8.
    is_whole = rows and model.HasField("normalizer_spec")
    if not (is_whole and all(text and isinstance(text, str) for text, _, _ in rows)):
        raise ModelError(f"{path} is not a SentencePiece model, or is damaged")
    normalizer = model.normalizer_spec
    rewrites = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    if model.trainer_spec.model_type != schema.TrainerSpec.BPE or rewrites:
        raise ModelError(
            f"{path}: only SentencePiece BPE without normalisation is supported; "
            "transformers' save_pretrained writes a tokenizer.json"
        )
    return rows, normalizer.add_dummy_prefix
