"""The tokenizer that a GGUF file's metadata describes, rebuilt on the `tokenizers` library."""

from lahar.models import spelling
from lahar.models.chat import ChatTemplate
from lahar.models.gguf_file import NumberArray, StringArray
from lahar.models.pieces import Kind, Pieces, damaged, mark_texts
from lahar.models.schemes import SCHEMES
from lahar.models.settings import Settings
from lahar.models.tokenizer import END_TOKENS, Tokenizer

_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "eot": "eot",
    "eom": "eom",
    "unk": "unknown",
    "pad": "padding",
}
"""Special tokens as chat templates name them, and as GGUF does."""
_TURNS_AFTER_BOS = ("<start_of_turn>", "<|turn>", "<|start_header_id|>", "[INST]")
"""The turns of Gemma, Llama and Mistral, whose own templates all begin with the BOS token."""


def check_supported(metadata: Settings) -> str:
    """Returns the kind of tokenizer."""
    metadata.expect("tokenizer.ggml.model", "gpt2", "llama", "gemma4")
    if (kind := metadata.get("tokenizer.ggml.model", str)) == "gpt2":
        metadata.get("tokenizer.ggml.pre", str)
        metadata.expect("tokenizer.ggml.pre", *SCHEMES)
    return kind


def gguf_tokenizer(metadata: Settings) -> Tokenizer:
    kind = check_supported(metadata)
    is_bpe = kind == "gpt2"
    tokens = metadata.get("tokenizer.ggml.tokens", StringArray).decode()
    ids = _special_ids(metadata, tokens, {"unk": 0, "bos": 1, "eos": 2} if kind == "llama" else {})
    pieces = Pieces(metadata.origin, tokens, _kinds(metadata, tokens))
    if is_bpe:
        scheme = SCHEMES[metadata.get("tokenizer.ggml.pre", str)]
        adds_bos, adds_space = scheme.adds_bos, False
        merges = metadata.get("tokenizer.ggml.merges", StringArray).decode()
        backend = pieces.byte_level(merges, scheme)
    elif kind == "gemma4":
        # Early files say that they add no BOS token, and the model is lost without one.
        metadata, adds_bos, adds_space = (
            metadata.without(["tokenizer.ggml.add_bos_token"]),
            True,
            False,
        )
        backend = pieces.by_lines(metadata.get("tokenizer.ggml.merges", StringArray).decode())
    else:
        adds_bos, adds_space = True, metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
        scores = _per_token(metadata, "tokenizer.ggml.scores", tokens, 0)
        backend = pieces.sentencepiece(scores, ids["unk"], adds_space)
    marks = {
        role: ids[role]
        for role, default in {"bos": adds_bos, "eos": False}.items()
        if metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default) and role in ids
    }
    mark_texts(backend, marks)
    template, for_tools = (
        _with_bos(metadata.get(key, str, ""), tokens[ids["bos"]] if "bos" in marks else None)
        for key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    )
    special = {f"{role}_token": tokens[id] for role, id in ids.items()}
    return Tokenizer(
        backend,
        spelling=spelling.byte_level if is_bpe else spelling.sentencepiece,
        adds_space=adds_space,
        declared_stops=_declared_stops(metadata, ids),
        template=ChatTemplate(template, special, for_tools) if template else None,
    )


def _with_bos(template: str, bos: str | None) -> str:
    """Unsloth's export takes the BOS out of a template, and leaves llama.cpp to add it."""
    lacks_it = bos is not None and bos not in template and "bos_token" not in template
    if lacks_it and any(turn in template for turn in _TURNS_AFTER_BOS):
        # The comment keeps a first block's indentation out of the prompt, as a line's start does.
        return "{{ bos_token }}{# #}\n" + template
    return template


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
        raise damaged(metadata.origin, f"{key} must have one entry for each token")
    return values


def _kinds(metadata: Settings, tokens: list[str]) -> list[float]:
    """Some converters leave end tokens as plain ones. But these two may be mere markup."""
    kinds = _per_token(metadata, "tokenizer.ggml.token_type", tokens, Kind.NORMAL)
    ends = END_TOKENS - {"</s>", "<eos>"}
    return [Kind.CONTROL if t in ends else kind for t, kind in zip(tokens, kinds, strict=True)]


def _declared_stops(metadata: Settings, ids: dict[str, int]) -> list[int]:
    stops = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    if isinstance(listed := metadata.values.get("tokenizer.ggml.eos_token_ids"), NumberArray):
        stops += [id for id in listed.decode() if isinstance(id, int) and id >= 0]
    return stops
