"""A GGUF file as a checkpoint."""

from functools import partial
from pathlib import Path

from lahar.protocol.errors import ModelError
from lahar.protocol.values import Array
from lahar.scheduler.models.checkpoint import Checkpoint, Config, Tensor
from lahar.scheduler.models.families import FAMILIES
from lahar.scheduler.models.gguf_file import read_gguf
from lahar.scheduler.models.gguf_tokenizer import gguf_tokenizer
from lahar.scheduler.models.rope import base_frequencies
from lahar.scheduler.models.settings import Settings

_ROPE_DIVISORS = "rope_freqs.weight"


def open_gguf(path: Path) -> Checkpoint:
    file = read_gguf(path)
    if file.metadata.get("split.count", int, 1) > 1:
        raise ModelError(f"{path} is part of a split GGUF; join it with `llama-gguf-split --merge`")
    return Checkpoint(
        path=path,
        config=_config(file.metadata, file.tensors),
        tensors={name: tensor for name, tensor in file.tensors.items() if name != _ROPE_DIVISORS},
        tied_output="output.weight" not in file.tensors,
        load_tokenizer=partial(gguf_tokenizer, file.metadata),
    )


def _config(metadata: Settings, tensors: dict[str, Tensor]) -> Config:
    metadata.expect("general.architecture", *FAMILIES)
    family = metadata.get("general.architecture", str)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.origin} holds no model: it has no token_embd.weight")
    hidden = metadata.count(f"{family}.embedding_length")
    heads = metadata.count(f"{family}.attention.head_count")
    head_dim = metadata.count(f"{family}.attention.key_length", hidden // heads)
    metadata.expect(f"{family}.attention.value_length", head_dim)
    metadata.expect(f"{family}.attention.causal", True)
    metadata.expect(f"{family}.attention.scale", 0)
    metadata.expect(f"{family}.expert_count", 0)
    return Config(
        family=family,
        layers=metadata.count(f"{family}.block_count"),
        hidden=hidden,
        ffn=metadata.count(f"{family}.feed_forward_length"),
        heads=heads,
        kv_heads=metadata.count(f"{family}.attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary_size=tensors["token_embd.weight"].shape[0],
        context_length=metadata.count(f"{family}.context_length"),
        norm_eps=metadata.number(f"{family}.attention.layer_norm_rms_epsilon"),
        rope_frequencies=_rope(metadata, f"{family}.rope", head_dim, tensors.get(_ROPE_DIVISORS)),
        rope_style="pairs",
    )


def _rope(metadata: Settings, rope: str, head_dim: int, divisors: Tensor | None) -> Array:
    metadata.expect(f"{rope}.dimension_count", head_dim)
    metadata.expect(f"{rope}.scaling.type", "none", "linear")
    metadata.expect(f"{rope}.scaling.attn_factor", 1)
    frequencies = base_frequencies(metadata.number(f"{rope}.freq_base", 10_000), head_dim)
    if metadata.get(f"{rope}.scaling.type", str, "linear") == "linear":
        # Older files use the second key, and a factor of zero means none.
        keys = [f"{rope}.scaling.factor", f"{rope}.scale_linear"]
        frequencies /= next((metadata.number(key) for key in keys if metadata.values.get(key)), 1)
    if divisors is not None:
        if divisors.shape != frequencies.shape or not (divisors.to_f32() > 0).all():
            raise divisors.file.damaged(f"{divisors.name} must be {head_dim // 2} positive numbers")
        frequencies /= divisors.to_f32()
    return frequencies
