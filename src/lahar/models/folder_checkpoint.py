"""A Hugging Face folder as a checkpoint: config.json, and safetensors in one file or in shards."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from lahar.models.checkpoint import Checkpoint, Tensor, Tensors
from lahar.models.families import FAMILIES
from lahar.models.folder_config import read_config, text_settings
from lahar.models.folder_tokenizer import folder_tokenizer
from lahar.models.layouts import weights_among, without_layers
from lahar.models.mtp import FOLDER_NAMES, mtp_tensors
from lahar.models.safetensors_file import Stored, read_folder
from lahar.models.sampling_defaults import folder_sampling
from lahar.models.settings import Settings
from lahar.models.stacks import stack_experts
from lahar.protocol.errors import ModelError

CONFIG = "config.json"

# RoPE's frequencies follow from the config. Lahar takes no images or sound. MTP is read apart.
_IGNORED = re.compile(
    r"rotary_emb\.inv_freq$|^(model\.)?"
    r"(vision_tower|visual|multi_modal_projector|embed_vision|audio_tower|embed_audio|mtp)\."
)
_MTP = re.compile(r"^(model\.)?mtp\.")
_TENSOR_NAME = re.compile(
    r"(model\.|language_model\.){0,3}(layers\.(?P<layer>\d+)\.)?"
    r"(?P<part>.+?)(?P<suffix>\.weight|\.bias)?"
)
_EXPERT = re.compile(r"\.\d+")
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.N.gate_proj": "ffn_gate",
    "mlp.experts.N.up_proj": "ffn_up",
    "mlp.experts.N.down_proj": "ffn_down",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


def open_folder(folder: Path, read: Callable[[Path], Stored] = read_folder) -> Checkpoint:
    if not (folder / CONFIG).exists():
        gguf = min(folder.glob("*.gguf"), default=None)
        hint = f"; for GGUF, give the file itself, such as {gguf}" if gguf else ""
        raise ModelError(f"{folder} is not a checkpoint folder: it has no {CONFIG}{hint}")
    settings = text_settings(Settings.from_json(folder / CONFIG))
    config = read_config(settings)
    family = FAMILIES[config.family]
    names = {**_GGUF_NAMES, **family.tensor_names}
    stored = read(folder)
    tensors: Tensors = {
        _gguf_name(n, names): t for n, t in stored.items() if not _IGNORED.search(n)
    }
    drafting = settings.get("num_nextn_predict_layers", int, 0)
    tensors = stack_experts(without_layers(tensors, range(config.layers, config.layers + drafting)))
    tied = settings.get("tie_word_embeddings", bool, False) and not _has_own_head(tensors)
    if tied:
        tensors.pop("output.weight", None)
    if family.arrange:
        family.arrange(tensors, config)
    drafter: Tensors = {
        _gguf_name(_as_a_layer(name, config.layers), names): tensor
        for name, tensor in stored.items()
        if family.has_mtp and _MTP.match(name)
    }
    return Checkpoint(
        folder,
        config,
        weights_among(tensors),
        tied,
        partial(folder_tokenizer, folder),
        partial(folder_sampling, folder),
        partial(mtp_tensors, drafter, config, family.arrange),
    )


def _as_a_layer(name: str, layer: int) -> str:
    """A tensor of the MTP block, named as if the block were that layer."""
    rest = _MTP.sub("", name)
    if own := FOLDER_NAMES.get(rest.removesuffix(".weight")):
        return f"blk.{layer}.{own}.weight"
    return f"layers.{layer}.{rest.removeprefix('layers.0.')}"


def _gguf_name(name: str, names: Mapping[str, str]) -> str:
    """The tensor's name in GGUF, or its own if it has none there."""
    parts = _TENSOR_NAME.fullmatch(name)
    if not parts or (part := _EXPERT.sub(".N", parts["part"])) not in names:
        return name
    block = f"blk.{parts['layer']}." if parts["layer"] else ""
    expert = "".join(_EXPERT.findall(parts["part"]))
    suffix = "" if "." in names[part] else parts["suffix"] or ".weight"
    return f"{block}{names[part]}{expert}{suffix}"


def _has_own_head(tensors: Tensors) -> bool:
    """A stored head that differs from the embedding overrides tie_word_embeddings."""
    head, table = tensors.get("output.weight"), tensors.get("token_embd.weight")
    is_copy = isinstance(head, Tensor) and isinstance(table, Tensor) and head.equals(table)
    return head is not None and not is_copy
