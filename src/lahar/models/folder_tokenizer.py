"""The tokenizer of a Hugging Face folder."""

import json
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lahar.models import spelling
from lahar.models.chat import ChatTemplate
from lahar.models.files import read_text
from lahar.models.sentencepiece_file import read_sentencepiece
from lahar.models.settings import Settings
from lahar.models.tokenizer import Tokenizer
from lahar.protocol.errors import ModelError

if TYPE_CHECKING:
    import tokenizers

_TOKENIZER = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_GENERATION = "generation_config.json"
_SENTENCEPIECE = "tokenizer.model"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_files(offered: Container[str]) -> list[str]:
    """Those of a repository's files that make its tokenizer."""
    vocabulary = [_TOKENIZER] if _TOKENIZER in offered else [_SENTENCEPIECE, "added_tokens.json"]
    wanted = (*vocabulary, _CONFIG, _SPECIAL_TOKENS, _GENERATION)
    wanted += (_TEMPLATE, _TOOL_TEMPLATE, _PROCESSOR_TEMPLATE)
    return [name for name in wanted if name in offered]


def folder_tokenizer(folder: Path) -> Tokenizer:
    config = Settings.from_json(folder / _CONFIG, optional=True)
    if (folder / _SENTENCEPIECE).exists() and not (folder / _TOKENIZER).exists():
        backend = read_sentencepiece(folder / _SENTENCEPIECE, config)
    else:
        backend = _read_backend(folder / _TOKENIZER)
        _add_listed_tokens(backend, config)
    special = _special_tokens(Settings.from_json(folder / _SPECIAL_TOKENS, optional=True))
    special |= _special_tokens(config)
    stops = [backend.token_to_id(special.get("eos_token", "")), *_declared_ends(folder)]
    spell, adds_space = _decoding(backend, folder / _TOKENIZER)
    # A multimodal checkpoint may keep its template with its processor.
    config = config.with_defaults(
        Settings.from_json(folder / _PROCESSOR_TEMPLATE, optional=True).values
    )
    template = _template_source(folder / _TEMPLATE, config, "default")
    for_tools = _template_source(folder / _TOOL_TEMPLATE, config, "tool_use")
    return Tokenizer(
        backend,
        spelling=spell,
        adds_space=adds_space,
        declared_stops=[id for id in stops if isinstance(id, int) and id >= 0],
        template=ChatTemplate(template, special, for_tools) if template else None,
    )


def _read_backend(path: Path) -> "tokenizers.Tokenizer":
    import tokenizers

    if not path.exists():
        raise ModelError(
            f"{path.parent} has no {path.name}; transformers' save_pretrained writes it"
        )
    text = read_text(path)
    try:
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"{path} is not a valid tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _add_listed_tokens(backend: "tokenizers.Tokenizer", config: Settings) -> None:
    """transformers adds those that only tokenizer_config.json has, in the order of their ids."""
    import tokenizers

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder", dict, {})
    missing = []
    for id in sorted(listed, key=lambda id: (len(id), id)):
        match listed[id]:
            case {"content": str(text), **given} if text not in known:
                flags = {name: bool(given[name]) for name in _TOKEN_FLAGS if name in given}
                missing.append(
                    tokenizers.AddedToken(text.encode(errors="replace").decode(), **flags)
                )
    backend.add_tokens(missing)


def _decoding(backend: "tokenizers.Tokenizer", path: Path) -> tuple[Callable[[str], bytes], bool]:
    """How tokens are spelt, and whether encoding puts a space before the text."""
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": None}
    steps = decoder.get("decoders", [decoder])
    match [step["type"] for step in steps]:
        case ["ByteLevel"]:
            return spelling.byte_level, False
        case ["WordPiece"]:
            return spelling.wordpiece, True
        case ["Metaspace"]:
            return spelling.sentencepiece, steps[0]["prepend_scheme"] != "never"
        case ["Replace", "ByteFallback", "Fuse"]:
            return spelling.sentencepiece, False
        case ["Replace", "ByteFallback", "Fuse", "Strip"]:
            return spelling.sentencepiece, steps[-1]["start"] > 0
        case types:
            raise ModelError(f"{path}: the decoder {types} is not supported")


def _special_tokens(settings: Settings) -> dict[str, str]:
    found = {}
    for key, value in settings.values.items():
        match value:
            case str(text) | {"content": str(text)} if key.endswith("_token"):
                found[key] = text
    return found


def _declared_ends(folder: Path) -> Iterator[Any]:
    for name in ("config.json", _GENERATION):
        ids = Settings.from_json(folder / name, optional=True).values.get("eos_token_id")
        yield from ids if isinstance(ids, list) else [ids]


def _template_source(path: Path, config: Settings, name: str) -> str | None:
    if path.exists():
        return read_text(path)
    stored = config.values.get("chat_template")
    for template in stored if isinstance(stored, list) else [stored]:
        match template:
            case str(source) if name == "default":
                return source
            case {"name": found, "template": str(source)} if found == name:
                return source
    return None
