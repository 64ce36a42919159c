"""A GGUF file as a checkpoint."""

import math
from functools import partial
from pathlib import Path

from lahar.models.checkpoint import Checkpoint, Tensor, Tensors, f32_values
from lahar.models.config import Config, Experts, Window
from lahar.models.families import ARCHITECTURES, FAMILIES
from lahar.models.gguf_file import GgufFile
from lahar.models.gguf_splits import read_whole
from lahar.models.gguf_tokenizer import gguf_tokenizer
from lahar.models.layouts import weights_among, without_layers
from lahar.models.mtp import mtp_tensors
from lahar.models.rope import Rope
from lahar.models.sampling_defaults import gguf_sampling
from lahar.models.settings import Settings
from lahar.models.stacks import stack_experts
from lahar.protocol.errors import ModelError

_UNSUPPORTED = (
    *("attention.scale", "attention.temperature_scale"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
_ROPE_DIVISORS = "rope_freqs.weight"


def open_gguf(path: Path, *, has_tensors: bool = True) -> Checkpoint:
    return gguf_checkpoint(path, read_whole(path, has_tensors=has_tensors))


def gguf_checkpoint(path: Path, file: GgufFile) -> Checkpoint:
    config = _config(file.metadata, file.tensors)
    tensors: Tensors = {n: tensor for n, tensor in file.tensors.items() if n != _ROPE_DIVISORS}
    blocks = file.metadata.count(f"{file.metadata.get('general.architecture', str)}.block_count")
    tensors = stack_experts(without_layers(tensors, range(config.layers, blocks)))
    family = FAMILIES[config.family]
    if arrange := family.arrange:
        arrange(tensors, config)
    return Checkpoint(
        path=path,
        config=config,
        tensors=weights_among(tensors),
        tied_output="output.weight" not in file.tensors,
        load_tokenizer=partial(gguf_tokenizer, file.metadata),
        load_sampling=partial(gguf_sampling, file.metadata),
        load_drafter=partial(
            mtp_tensors, {**file.tensors} if family.has_mtp else {}, config, arrange
        ),
    )


def _config(metadata: Settings, tensors: dict[str, Tensor]) -> Config:
    metadata.expect("general.architecture", *ARCHITECTURES)
    arch = metadata.get("general.architecture", str)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.origin} holds no model: it has no token_embd.weight")
    has_experts = metadata.get(f"{arch}.expert_count", int, 0) > 0
    name = "mixtral" if ARCHITECTURES[arch] == "llama" and has_experts else ARCHITECTURES[arch]
    family, whole = FAMILIES[name], metadata
    metadata = whole.without(f"{arch}.{key}" for key in family.own_keys)
    hidden = metadata.count(f"{arch}.embedding_length")
    heads = metadata.count(f"{arch}.attention.head_count")
    head_dim = metadata.count(f"{arch}.attention.key_length", hidden // heads)
    metadata.expect(f"{arch}.attention.value_length", head_dim)
    metadata.expect(f"{arch}.attention.causal", True)
    for absent in _UNSUPPORTED:
        metadata.expect(f"{arch}.{absent}", 0)
    window = metadata.get(f"{arch}.attention.sliding_window", int, 0)
    if not family.has_partial_rope:
        metadata.expect(f"{arch}.rope.dimension_count", head_dim)
    turned = metadata.count(f"{arch}.rope.dimension_count", head_dim)
    rope = _rope(metadata, arch, turned, tensors.get(_ROPE_DIVISORS))
    has_one_ffn = "feed_forward_length" not in family.own_keys
    drafting = metadata.get(f"{arch}.nextn_predict_layers", int, 0)
    if not 0 <= drafting < (blocks := metadata.count(f"{arch}.block_count")):
        raise metadata.invalid(f"{arch}.nextn_predict_layers", "less than the count of blocks")
    config = Config(
        family=name,
        layers=blocks - drafting,
        hidden=hidden,
        ffn=metadata.count(f"{arch}.feed_forward_length") if has_one_ffn else None,
        heads=heads,
        kv_heads=metadata.count(f"{arch}.attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary_size=math.prod(tensors["token_embd.weight"].shape[:-1]),
        context_length=max(metadata.count(f"{arch}.context_length"), rope.reach),
        norm_eps=metadata.number(f"{arch}.attention.layer_norm_rms_epsilon"),
        rope=rope,
        # llama.cpp's converter reorders the rows of Q and K, for these architectures alone.
        rope_style="pairs" if ARCHITECTURES[arch] == "llama" else "halves",
        window=Window(window) if window > 0 and arch in ("llama", "gemma3") else None,
        experts=_experts(metadata, arch) if has_experts else None,
    )
    return family.from_gguf(config, whole)


def _experts(metadata: Settings, arch: str) -> Experts:
    metadata.expect(f"{arch}.expert_weights_scale", 0, 1)
    return Experts(
        count=metadata.count(f"{arch}.expert_count"),
        active=metadata.count(f"{arch}.expert_used_count"),
        renormalise=metadata.get(f"{arch}.expert_weights_norm", bool, arch != "qwen2moe"),
    )


def _rope(metadata: Settings, arch: str, head_dim: int, divisors: Tensor | None) -> Rope:
    scaling = f"{arch}.rope.scaling"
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
    if divisors.shape != (head_dim // 2,) or not (f32_values(divisors) > 0).all():
        raise divisors.file.damaged(f"{divisors.name} must be {head_dim // 2} positive numbers")
    return rope.slowed(f32_values(divisors))
