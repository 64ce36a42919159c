"""Checkpoints for tests. None of them needs torch."""

import json
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import safetensors
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 160,
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TINY_SPECIAL_TOKENS = ["<|bos|>", "<|eos|>", "<|im_start|>", "<|im_end|>"]
TINY_MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "r e", "l l", "s t", "Ġ Ġ", "1 2"]
TINY_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_checkpoint(folder, *, seed=0, dtype="F32", **config_overrides):
    """A random Llama folder whose logits have a spread of about 2. Ids 1 and 3 stop it.

    `dtype` is F32, F16 or BF16. The overrides go into config.json, where None removes a key.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {k: v for k, v in (TINY_CONFIG | config_overrides).items() if v is not None}
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", _random_weights(config, seed), dtype)
    _write_tokenizer(folder)
    return folder


def synthetic_gguf(shape, mix, path, **options):
    with patch.object(sys, "path", [*sys.path, str(BENCHMARKS)]):
        import_module("synth_gguf").write(shape, mix, path, **options)
    return path


def tiny_gguf(path, mix="Q4_K_M"):
    """A random Llama file: 4 layers, hidden 256, 512 SentencePiece tokens, no chat template.

    `mix` is F16, Q8_0, Q4_0 or Q4_K_M.
    """
    return synthetic_gguf("tiny", mix, Path(path))


def smollm2_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))


def smollm2_gguf(path):
    """SmolLM2-135M-Instruct as an F16 file that llama.cpp reads. It downloads the checkpoint."""
    return folder_to_gguf(smollm2_folder(), path, pre="smollm", add_bos=False)


def folder_to_gguf(folder, path, *, pre="gpt-2", add_bos=True, metadata=None, tensors=None):
    """Converts a Llama folder with a byte-level vocabulary and unscaled RoPE to F16.

    `metadata` and `tensors` add to the file's own, or replace them.
    """
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(head_dim)
    out.add_value_length(head_dim)
    out.add_rope_dimension_count(head_dim)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_vocabulary(out, folder, pre, add_bos)
    for key, value in (metadata or {}).items():
        types = gguf.GGUFValueType
        out.add_key_value(key, value, types.UINT32 if type(value) is int else types.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    converted = {}
    for name, weight in read_safetensors(folder / "model.safetensors"):
        if "q_proj" in name or "k_proj" in name:
            weight = interleave_rope_pairs(weight, head_dim)
        stored = weight.astype(np.float16) if weight.ndim == 2 else weight
        converted[names.get_name(name, try_suffixes=(".weight",))] = stored
    for name, weight in (converted | (tensors or {})).items():
        out.add_tensor(name, weight)
    return finish_gguf(out)


def finish_gguf(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return out.path


def read_safetensors(path):
    """Yields each tensor's name and its values as f32."""
    for name, raw in sorted(safetensors.deserialize(path.read_bytes())):
        data = np.frombuffer(raw["data"], np.uint8)
        yield (
            name,
            gguf.dequantize(data, gguf.GGMLQuantizationType[raw["dtype"]]).reshape(raw["shape"]),
        )


def write_safetensors(path, weights, dtype="F32"):
    """Written out here because the safetensors package has no BF16 for NumPy."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, weight in weights.items():
        start = len(data)
        data += gguf.quantize(weight, gguf.GGMLQuantizationType[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _random_weights(config, seed):
    rng = np.random.default_rng(seed)
    hidden, ffn, heads = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head_dim = config.get("head_dim", hidden // heads)
    q, kv = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim

    def matrix(rows, columns, spread=1.0):
        return rng.normal(0, spread / columns**0.5, (rows, columns)).astype(np.float32)

    def gain():
        return rng.uniform(0.7, 1.3, hidden).astype(np.float32)

    weights = {"model.embed_tokens": matrix(config["vocab_size"], hidden, 2), "model.norm": gain()}
    for layer in range(config["num_hidden_layers"]):
        block = {
            "input_layernorm": gain(),
            "self_attn.q_proj": matrix(q, hidden),
            "self_attn.k_proj": matrix(kv, hidden),
            "self_attn.v_proj": matrix(kv, hidden),
            "self_attn.o_proj": matrix(hidden, q),
            "post_attention_layernorm": gain(),
            "mlp.gate_proj": matrix(ffn, hidden),
            "mlp.up_proj": matrix(ffn, hidden),
            "mlp.down_proj": matrix(hidden, ffn),
        }
        weights |= {f"model.layers.{layer}.{name}": weight for name, weight in block.items()}
    if not config.get("tie_word_embeddings"):
        weights["lm_head"] = matrix(config["vocab_size"], hidden, 2)
    return {f"{name}.weight": weight for name, weight in weights.items()}


def _write_tokenizer(folder):
    merges = [tuple(merge.split()) for merge in TINY_MERGES]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*TINY_SPECIAL_TOKENS, *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(TINY_SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", pair="<|bos|> $A $B", special_tokens=[("<|bos|>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|bos|>",
        "eos_token": "<|eos|>",
        "chat_template": TINY_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def interleave_rope_pairs(weight, head_dim):
    """GGUF's llama layout rotates adjacent rows; the checkpoint rotates a head's two halves."""
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_vocabulary(out, folder, pre, add_bos):
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = spec["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in spec["added_tokens"] if token["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(pre)
    out.add_token_list(tokens)
    out.add_token_types([3 if token in special else 1 for token in tokens])
    out.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    )
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    out.add_bos_token_id(vocabulary[config["bos_token"]])
    out.add_eos_token_id(vocabulary[config["eos_token"]])
    out.add_add_bos_token(add_bos)
    if template := config.get("chat_template"):
        out.add_chat_template(template)


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))
