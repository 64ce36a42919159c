"""A GGUF file as a checkpoint."""

import math
from functools import partial
from pathlib import Path

from lahar.models.checkpoint import Checkpoint, Tensor
from lahar.models.config import Config, Experts, Window
from lahar.models.families import ARCHITECTURES, FAMILIES
from lahar.models.gguf_splits import read_whole
from lahar.models.gguf_tokenizer import gguf_tokenizer
from lahar.models.rope import Rope
from lahar.models.settings import Settings
from lahar.models.stacks import stack_experts
from lahar.protocol.errors import ModelError

_ROPE_DIVISORS = "rope_freqs.weight"


def open_gguf(path: Path) -> Checkpoint:
    file = read_whole(path)
    tensors = {name: tensor for name, tensor in file.tensors.items() if name != _ROPE_DIVISORS}
    return Checkpoint(
        path=path,
        config=_config(file.metadata, file.tensors),
        tensors=stack_experts(tensors),
        tied_output="output.weight" not in file.tensors,
        load_tokenizer=partial(gguf_tokenizer, file.metadata),
    )


def _config(metadata: Settings, tensors: dict[str, Tensor]) -> Config:
    metadata.expect("general.architecture", *ARCHITECTURES)
    arch = metadata.get("general.architecture", str)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.origin} holds no model: it has no token_embd.weight")
    has_experts = metadata.get(f"{arch}.expert_count", int, 0) > 0
    name = "mixtral" if arch == "llama" and has_experts else ARCHITECTURES[arch]
    hidden = metadata.count(f"{arch}.embedding_length")
    heads = metadata.count(f"{arch}.attention.head_count")
    head_dim = metadata.count(f"{arch}.attention.key_length", hidden // heads)
    metadata.expect(f"{arch}.attention.value_length", head_dim)
    metadata.expect(f"{arch}.attention.causal", True)
    for absent in ("attention.scale", "attn_logit_softcapping", "final_logit_softcapping"):
        metadata.expect(f"{arch}.{absent}", 0)
    window = metadata.get(f"{arch}.attention.sliding_window", int, 0)
    rope = _rope(metadata, arch, head_dim, tensors.get(_ROPE_DIVISORS))
    config = Config(
        family=name,
        layers=metadata.count(f"{arch}.block_count"),
        hidden=hidden,
        ffn=metadata.count(f"{arch}.feed_forward_length"),
        heads=heads,
        kv_heads=metadata.count(f"{arch}.attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary_size=math.prod(tensors["token_embd.weight"].shape[:-1]),
        context_length=max(metadata.count(f"{arch}.context_length"), rope.reach),
        norm_eps=metadata.number(f"{arch}.attention.layer_norm_rms_epsilon"),
        rope=rope,
        # llama.cpp's converter reorders the rows of Q and K, for this architecture alone.
        rope_style="pairs" if arch == "llama" else "halves",
        window=Window(window) if window > 0 and arch in ("llama", "gemma3") else None,
        experts=_experts(metadata, arch) if has_experts else None,
    )
    return FAMILIES[name].from_gguf(config, metadata)


def _experts(metadata: Settings, arch: str) -> Experts:
    metadata.expect(f"{arch}.expert_weights_scale", 0, 1)
    return Experts(
        count=metadata.count(f"{arch}.expert_count"),
        active=metadata.count(f"{arch}.expert_used_count"),
        renormalise=metadata.get(f"{arch}.expert_weights_norm", bool, arch != "qwen2moe"),
    )


def _rope(metadata: Settings, arch: str, head_dim: int, divisors: Tensor | None) -> Rope:
    scaling = f"{arch}.rope.scaling"
    metadata.expect(f"{arch}.rope.dimension_count", head_dim)
    metadata.expect(f"{scaling}.type", "none", "linear", "yarn")
    # Some files have a yarn_attn_factor too, which llama.cpp ignores.
    for neutral in ("attn_factor", "yarn_ext_factor"):
        metadata.expect(f"{scaling}.{neutral}", 1)
    metadata.expect(f"{scaling}.yarn_log_multiplier", 0)
    theta = metadata.number(f"{arch}.rope.freq_base", 10_000)
    # Older files use the second key, and a factor of zero means none.
    keys = [f"{scaling}.factor", f"{arch}.rope.scale_linear"]
    factor = next((metadata.number(key) for key in keys if metadata.values.get(key)), 1)
    rope = Rope.plain(theta, head_dim)
    match metadata.get(f"{scaling}.type", str, "linear"):
        case "linear":
            rope = rope.slowed(factor)
        case "yarn":
            length = metadata.count(f"{arch}.context_length")
            rope = rope.yarn(
                factor=factor,
                trained_length=metadata.count(f"{scaling}.original_context_length", length),
                low_turns=metadata.number(f"{scaling}.yarn_beta_slow", 1),
                high_turns=metadata.number(f"{scaling}.yarn_beta_fast", 32),
            )
    if divisors is None:
        return rope
    if divisors.shape != (head_dim // 2,) or not (divisors.to_f32() > 0).all():
        raise divisors.file.damaged(f"{divisors.name} must be {head_dim // 2} positive numbers")
    return rope.slowed(divisors.to_f32())
