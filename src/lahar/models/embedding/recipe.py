"""What a sentence-transformers folder declares about the steps before and after its model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from lahar.models.files import parse_object, read_text
from lahar.models.folder_checkpoint import CONFIG
from lahar.models.folder_config import ENCODERS, text_settings
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError

Task: TypeAlias = Literal["generate", "embed", "rerank"]

_MODULES = "modules.json"
_MODEL_CONFIG = "sentence_bert_config.json"
_LIBRARY_CONFIG = "config_sentence_transformers.json"
_FILES = re.compile(rf"{_MODULES}|{_MODEL_CONFIG}|{_LIBRARY_CONFIG}|\w*Pooling/{CONFIG}")
# By the flags that older folders set.
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# An encoder's attention holds a score for every pair of tokens.
_LONGEST_FOR_ENCODERS = 2048
_USUAL_FOR_DECODERS, _LONGEST_FOR_DECODERS = 2048, 8192


@dataclass(frozen=True)
class Recipe:
    task: Task
    is_decoder: bool
    max_tokens: int
    pooling: str
    normalises: bool
    has_sigmoid: bool
    prompt: str
    """It goes before each text."""
    lowers_case: bool
    padding_id: int | None
    """RoBERTa's, after which it counts positions."""
    segments: int


def recipe_files(offered: list[str]) -> list[str]:
    return [name for name in offered if _FILES.fullmatch(name)]


def is_embedder(folder: Path) -> bool:
    kind = Settings.from_json(folder / CONFIG, optional=True).values.get("model_type")
    return kind in ENCODERS or "Pooling" in _modules(folder)


def read_recipe(folder: Path, context: int | None) -> Recipe:
    config, modules = Settings.from_json(folder / CONFIG), _modules(folder)
    own, library, tokenizer = (
        Settings.from_json(folder / name, optional=True)
        for name in (_MODEL_CONFIG, _LIBRARY_CONFIG, "tokenizer_config.json")
    )
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(f"{folder / _MODULES}: the module {min(others)[:40]!r} is not supported")
    is_decoder = config.values.get("model_type") not in ENCODERS
    is_roberta = not is_decoder and config.values["model_type"] != "bert"
    classes = map(str, config.get("architectures", list, []))
    reranks = "Pooling" not in modules and any("SequenceClassification" in c for c in classes)
    prompt = library.section("prompts").get(library.get("default_prompt_name", str, ""), str, "")
    pooling = "cls" if reranks else _pooling(folder, modules, bool(prompt))
    padding_id = config.get("pad_token_id", int, 1) if is_roberta else None
    if is_decoder:
        _check_decoder(config := text_settings(config), pooling)
    positions = config.count("max_position_embeddings") - (
        0 if padding_id is None else padding_id + 1
    )
    declared = own.number("max_seq_length", tokenizer.number("model_max_length", positions))
    most = _LONGEST_FOR_DECODERS if is_decoder else _LONGEST_FOR_ENCODERS
    return Recipe(
        task="rerank" if reranks else "embed",
        is_decoder=is_decoder,
        max_tokens=int(min(declared, positions, context or _USUAL_FOR_DECODERS, most)),
        pooling=pooling,
        normalises="Normalize" in modules,
        has_sigmoid=reranks and _has_sigmoid(config, library),
        prompt=prompt,
        lowers_case=own.get("do_lower_case", bool, False),
        padding_id=padding_id,
        segments=1 if is_decoder else config.count("type_vocab_size", 2),
    )


def _modules(folder: Path) -> dict[str, str]:
    """The folder of each, by the name of its class."""
    if not (path := folder / _MODULES).exists():
        return {}
    found = {}
    listed = parse_object(f'{{"modules": {read_text(path)}}}', str(path))["modules"]
    for module in listed if isinstance(listed, list) else [listed]:
        match module:
            case {"type": str(kind), "path": str(place)} if re.fullmatch(r"\w*", place):
                found[kind.rpartition(".")[2]] = place
            case _:
                raise ModelError(f"{path} must list modules, each with a type and a subfolder")
    return found


def _pooling(folder: Path, modules: dict[str, str], has_prompt: bool) -> str:
    if "Pooling" not in modules:
        return "mean"
    settings = Settings.from_json(folder / modules["Pooling"] / CONFIG)
    if has_prompt:
        settings.expect("include_prompt", True)
    flagged = [mode for flag, mode in _POOLINGS.items() if settings.values.get(flag)]
    match settings.values.get("pooling_mode") or flagged or "mean":
        case str(mode) | [str(mode)] if mode in _POOLINGS.values():
            return mode
    raise ModelError(f"{settings.origin} must choose one of {', '.join(_POOLINGS.values())}")


def _check_decoder(config: Settings, pooling: str) -> None:
    config.expect("use_bidirectional_attention", False)
    config.expect("is_causal", True)
    if pooling != "lasttoken":
        raise ModelError(
            f"{config.origin}: a decoder is pooled on its last token, not by {pooling}"
        )


def _has_sigmoid(config: Settings, library: Settings) -> bool:
    """Each version of sentence-transformers has kept the activation in another place."""
    name = config.get("sbert_ce_default_activation_function", str, "Sigmoid")
    for settings in (config.section("sentence_transformers"), library):
        name = settings.get("activation_fn", str, name)
    if (name := name.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise ModelError(f"{config.origin.parent}: the activation {name[:40]!r} is not supported")
    return name == "Sigmoid"
