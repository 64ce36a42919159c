"""The tensors that a config.json implies, so that a model can be planned without its weights."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from lahar.models.builder import Builder
from lahar.models.checkpoint import Checkpoint, Tensor, Weight
from lahar.models.files import LocalFile
from lahar.models.folder_config import read_config, text_settings
from lahar.models.folder_tokenizer import folder_tokenizer
from lahar.models.outline import add_decoder, no_digest
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType

_TYPES = {"bfloat16": TensorType.BF16, "float16": TensorType.F16, "float32": TensorType.F32}
_IN_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<part>.+?)(\.weight)?")
# No file's size holds these settings in check.
_MAX_LAYERS, _MAX_VECTOR_LENGTH = 1024, 2**24


def assumed_checkpoint(path: Path) -> Checkpoint:
    """Given a config.json."""
    whole = Settings.from_json(path)
    settings = text_settings(whole)
    config = read_config(settings)
    if config.layers > _MAX_LAYERS:
        raise settings.invalid("num_hidden_layers", f"at most {_MAX_LAYERS:,}")
    tied = settings.get("tie_word_embeddings", bool, False)
    empty = Checkpoint(path, config, {}, tied, partial(folder_tokenizer, path.parent))
    builder = _AssumingBuilder(empty, settings, _stored_type(settings.with_defaults(whole.values)))
    add_decoder(builder, path)
    return replace(empty, tensors=builder.assumed)


def _stored_type(settings: Settings) -> TensorType:
    key = "dtype" if "dtype" in settings else "torch_dtype"
    settings.expect(key, *_TYPES)
    return _TYPES[settings.get(key, str, "bfloat16")]


class _AssumingBuilder(Builder):
    """Makes up each tensor that a family takes, and tells it from the settings which there are."""

    def __init__(self, empty: Checkpoint, settings: Settings, type: TensorType) -> None:
        super().__init__("assumed", empty, no_digest, None)
        self.assumed: dict[str, Weight] = {}
        self._settings, self._type = settings, type
        self._file = LocalFile(empty.path, has_tensors=False)

    def has(self, name: str) -> bool:
        settings = self._settings
        match _layer_and_part(name):
            case layer, "ffn_gate":
                return self._is_dense(layer)
            case _, "ffn_gate_shexp":
                return settings.get("n_shared_experts", int, 1) > 0
            case layer, "attn_q":
                interval = settings.count("full_attention_interval", 4)
                return self._is_listed("layer_types", layer, "full_attention", interval)
            case _, "attn_q.bias":
                return settings.get("qkv_bias", bool, True)
            case _, "attn_q_a":
                return "q_lora_rank" in settings
            case layer, "attn_v":
                return not self._makes_values_of_keys(layer)
            case _, "layer_output_scale" | "ssm_a_log":
                return True
            case _, "nextn.enorm":
                return False
        raise self._untold(name)

    def rows_of(self, name: str) -> int:
        settings = self._settings
        match _layer_and_part(name):
            case layer, "ffn_gate":
                shares = layer >= self.config.layers - settings.get("num_kv_shared_layers", int, 0)
                is_double = shares and settings.get("use_double_wide_mlp", bool, False)
                return settings.count("intermediate_size") * (2 if is_double else 1)
            case _, "ffn_gate_exps":
                return settings.count("moe_intermediate_size", self.config.ffn)
            case _, "ffn_gate_shexp" if "shared_expert_intermediate_size" in settings:
                return settings.count("shared_expert_intermediate_size")
            case _, "ffn_gate_shexp":
                return settings.count("moe_intermediate_size") * settings.count(
                    "n_shared_experts", 1
                )
            case _, "attn_q_a":
                return settings.count("q_lora_rank")
            case layer, "attn_k":
                return self._key_width(layer)
        raise self._untold(name)

    def _take(self, name: str, shape: tuple[int, ...]) -> Weight:
        is_matrix = len(shape) > 1 and name.endswith(".weight") and "conv1d" not in name
        if not is_matrix and math.prod(shape) > _MAX_VECTOR_LENGTH:
            raise ModelError(f"{self._path} calls for a {name} of {math.prod(shape):,} numbers")
        # The only quantisation that `text_settings` lets through is that of gpt-oss's experts.
        is_packed = name.endswith("_exps.weight") and "quantization_config" in self._settings
        type = TensorType.MXFP4 if is_packed else self._type
        return self.assumed.setdefault(name, Tensor(name, type, shape, self._file, 0))

    def _is_dense(self, layer: int) -> bool:
        settings = self._settings
        if "mlp_layer_types" in settings:
            return self._is_listed("mlp_layer_types", layer, "dense", 1)
        if "n_routed_experts" in settings:
            return layer < settings.get("first_k_dense_replace", int, 1)
        is_skipped = (layer + 1) % settings.count("decoder_sparse_step", 1) > 0
        return is_skipped or layer in settings.get("mlp_only_layers", list, [])

    def _is_listed(self, key: str, layer: int, kind: str, interval: int) -> bool:
        """Without the list, every so many layers are of the kind."""
        if key not in self._settings:
            return (layer + 1) % interval == 0
        if len(kinds := self._settings.get(key, list)) < self.config.layers:
            raise self._settings.invalid(key, "a list with an entry for each layer")
        return bool(kinds[layer] == kind)

    def _is_global(self, layer: int) -> bool:
        return not (self.config.window and self.config.window.covers(layer))

    def _makes_values_of_keys(self, layer: int) -> bool:
        return self._is_global(layer) and self._settings.get("attention_k_eq_v", bool, False)

    def _key_width(self, layer: int) -> int:
        config, by_layer = self.config, self._settings.section("per_layer_config")
        if not self._is_global(layer):
            return config.kv_heads * config.head_dim
        heads = config.kv_heads
        if self._makes_values_of_keys(layer):
            heads = self._settings.count("num_global_key_value_heads", heads)
        own = by_layer.section(next(iter(by_layer.values), ""))
        return own.count("num_key_value_heads", heads) * 2 * len(config.rope.frequencies)

    def _untold(self, name: str) -> ModelError:
        return ModelError(f"{self._path} alone does not describe {name}; add the weights")


def _layer_and_part(name: str) -> tuple[int, str]:
    found = _IN_LAYER.fullmatch(name)
    return (int(found["layer"]), found["part"]) if found else (0, name)
