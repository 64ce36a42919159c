"""The sizes, tensors and metadata of the models that synth_gguf.py imitates."""

from collections.abc import Iterator
from typing import NamedTuple


class Shape(NamedTuple):
    arch: str
    layers: int
    hidden: int
    ffn: int  # Of one expert, if there are experts.
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: int = 0
    active: int = 0
    dense_ffn: int = 0  # Beside the experts; in GLM, instead of the first layer's.
    window: int = 0
    global_kv_heads: int = 0  # Gemma 4's layers without a window, whose heads are twice as long.
    delta_heads: tuple[int, int] = (0, 0)  # Gated DeltaNet's key heads and value heads.
    mtp: int = 0  # Blocks after the last layer, which draft further tokens.


SHAPES = {
    "tiny": Shape("llama", 4, 256, 512, 4, 2, 64, 512),
    "tiny-moe": Shape("qwen3moe", 4, 256, 256, 4, 2, 64, 512, 8, 2),
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "llama-70b": Shape("llama", 80, 8192, 28672, 64, 8, 128, 128256),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 128, 8),
    "tiny-qwen3.5": Shape("qwen35", 4, 256, 512, 4, 2, 256, 512, delta_heads=(2, 6)),
    "tiny-qwen3.5-moe": Shape(
        "qwen35moe", 4, 256, 256, 4, 2, 256, 512, 16, 2, dense_ffn=256, delta_heads=(2, 4)
    ),
    "tiny-gpt-oss": Shape("gpt-oss", 4, 320, 320, 8, 2, 64, 512, 16, 4, window=8),
    "tiny-gemma-4": Shape("gemma4", 6, 256, 512, 4, 2, 256, 512, window=8, global_kv_heads=1),
    "tiny-gemma-4-moe": Shape(
        "gemma4", 6, 256, 192, 4, 2, 256, 512, 16, 2, dense_ffn=320, window=8, global_kv_heads=1
    ),
    "tiny-glm-4.7": Shape("deepseek2", 4, 256, 256, 4, 1, 256, 512, 16, 4, dense_ffn=512),
    "qwen3.5-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, delta_heads=(16, 48)),
    "qwen3.5-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 256, 8, dense_ffn=512, delta_heads=(16, 32)
    ),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 32, 4, window=128),
    "gpt-oss-120b": Shape("gpt-oss", 36, 2880, 2880, 64, 8, 64, 201088, 128, 4, window=128),
    "gemma-4-31b": Shape(
        "gemma4", 60, 5376, 21504, 32, 16, 256, 262144, window=1024, global_kv_heads=4
    ),
    "gemma-4-26b-a4b": Shape(
        "gemma4", 30, 2816, 704, 16, 8, 256, 262144, 128, 8, 2112, window=1024, global_kv_heads=2
    ),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 1536, 20, 1, 256, 154880, 64, 4, dense_ffn=10240),
}
SHAPES |= {f"{name}-mtp": s._replace(mtp=1) for name, s in SHAPES.items() if "qwen3.5" in name}
DELTA_HEAD, DELTA_TAPS, QWEN_FULL_EVERY = 128, 4, 4
GEMMA_GLOBAL_EVERY = 6
MLA_Q_RANK, MLA_KV_RANK, MLA_ROPE = 768, 512, 64

Layout = Iterator[tuple[str, tuple[int, ...]]]  # Names, and shapes with the columns last.


def norms(size: int, *names: str) -> Layout:
    for name in names:
        yield f"{name}.weight", (size,)


def attention(s: Shape, gated: bool = False) -> Layout:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield "attn_q.weight", (2 * q if gated else q, s.hidden)
    yield "attn_k.weight", (kv, s.hidden)
    yield "attn_v.weight", (kv, s.hidden)
    yield "attn_output.weight", (s.hidden, q)


def feed_forward(s: Shape, width: int, suffix: str = "") -> Layout:
    stack = (s.experts,) if suffix == "_exps" else ()
    yield f"ffn_gate{suffix}.weight", (*stack, width, s.hidden)
    yield f"ffn_up{suffix}.weight", (*stack, width, s.hidden)
    yield f"ffn_down{suffix}.weight", (*stack, s.hidden, width)


def mixture(s: Shape) -> Layout:
    yield "ffn_gate_inp.weight", (s.experts, s.hidden)
    yield from feed_forward(s, s.ffn, "_exps")


def llama_layer(s: Shape, i: int) -> Layout:
    yield from norms(s.hidden, "attn_norm")
    yield from attention(s)
    yield from norms(s.hidden, "ffn_norm")
    yield from feed_forward(s, s.ffn, "_exps" if s.experts else "")
    if s.arch.startswith("qwen3"):
        yield from norms(s.head_dim, "attn_q_norm", "attn_k_norm")
    if s.experts:
        yield "ffn_gate_inp.weight", (s.experts, s.hidden)


def qwen35_layer(s: Shape, i: int) -> Layout:
    yield from norms(s.hidden, "attn_norm", "post_attention_norm")
    if (i + 1) % QWEN_FULL_EVERY == 0 or i >= s.layers:
        yield from attention(s, gated=True)
        yield from norms(s.head_dim, "attn_q_norm", "attn_k_norm")
    else:
        key_heads, heads = s.delta_heads
        qkv, v = (2 * key_heads + heads) * DELTA_HEAD, heads * DELTA_HEAD
        yield "attn_qkv.weight", (qkv, s.hidden)
        yield "attn_gate.weight", (v, s.hidden)
        yield "ssm_conv1d.weight", (qkv, DELTA_TAPS)
        yield "ssm_alpha.weight", (heads, s.hidden)
        yield "ssm_beta.weight", (heads, s.hidden)
        yield "ssm_dt.bias", (heads,)
        yield "ssm_a", (heads,)
        yield "ssm_norm.weight", (DELTA_HEAD,)
        yield "ssm_out.weight", (s.hidden, v)
    if s.experts:
        yield from mixture(s)
        yield "ffn_gate_inp_shexp.weight", (s.hidden,)
        yield from feed_forward(s, s.dense_ffn, "_shexp")
    else:
        yield from feed_forward(s, s.ffn)
    if i >= s.layers:
        yield "nextn.eh_proj.weight", (s.hidden, 2 * s.hidden)
        yield from norms(s.hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")


def gpt_oss_layer(s: Shape, i: int) -> Layout:
    yield from norms(s.hidden, "attn_norm", "post_attention_norm")
    yield "attn_sinks.weight", (s.heads,)
    for name, shape in (*attention(s), *mixture(s)):
        yield name, shape
        yield name.replace(".weight", ".bias"), shape[:-1]


def gemma4_layer(s: Shape, i: int) -> Layout:
    is_global = (i + 1) % GEMMA_GLOBAL_EVERY == 0
    if is_global:
        s = s._replace(kv_heads=s.global_kv_heads, head_dim=2 * s.head_dim)
    yield from norms(s.hidden, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    for name, shape in attention(s):
        if not (is_global and name == "attn_v.weight"):  # There, attn_k also makes the values.
            yield name, shape
    yield from norms(s.head_dim, "attn_q_norm", "attn_k_norm")
    yield from feed_forward(s, s.dense_ffn or s.ffn)
    yield "layer_output_scale.weight", (1,)
    if s.experts:
        yield from norms(s.hidden, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        yield "ffn_gate_inp.weight", (s.experts, s.hidden)
        yield "ffn_gate_inp.scale", (s.hidden,)
        yield "ffn_gate_up_exps.weight", (s.experts, 2 * s.ffn, s.hidden)
        yield "ffn_down_exps.weight", (s.experts, s.hidden, s.ffn)
        yield "ffn_down_exps.scale", (s.experts,)


def mla_layer(s: Shape, i: int) -> Layout:
    yield from norms(s.hidden, "attn_norm", "ffn_norm")
    yield "attn_q_a.weight", (MLA_Q_RANK, s.hidden)
    yield "attn_q_a_norm.weight", (MLA_Q_RANK,)
    yield "attn_q_b.weight", (s.heads * s.head_dim, MLA_Q_RANK)
    yield "attn_kv_a_mqa.weight", (MLA_KV_RANK + MLA_ROPE, s.hidden)
    yield "attn_kv_a_norm.weight", (MLA_KV_RANK,)
    yield "attn_k_b.weight", (s.heads, MLA_KV_RANK, s.head_dim - MLA_ROPE)
    yield "attn_v_b.weight", (s.heads, s.head_dim, MLA_KV_RANK)
    yield "attn_output.weight", (s.hidden, s.heads * s.head_dim)
    if i == 0:
        yield from feed_forward(s, s.dense_ffn)
    else:
        yield from mixture(s)
        yield "exp_probs_b.bias", (s.experts,)
        yield from feed_forward(s, s.ffn, "_shexp")


LAYERS = {
    "qwen35": qwen35_layer,
    "qwen35moe": qwen35_layer,
    "gpt-oss": gpt_oss_layer,
    "gemma4": gemma4_layer,
    "deepseek2": mla_layer,
}


def layout(s: Shape) -> Layout:
    yield "token_embd.weight", (s.vocab, s.hidden)
    yield "output_norm.weight", (s.hidden,)
    if s.arch == "gemma4":  # Its head is the embedding.
        yield "rope_freqs.weight", (s.head_dim,)
    else:
        yield "output.weight", (s.vocab, s.hidden)
    for i in range(s.layers + s.mtp):
        for name, shape in LAYERS.get(s.arch, llama_layer)(s, i):
            yield f"blk.{i}.{name}", shape


def family_keys(s: Shape) -> dict[str, object]:
    """The keys in which a family differs from Llama, without the architecture's prefix."""
    if s.arch in ("qwen35", "qwen35moe"):
        key_heads, heads = s.delta_heads
        return {
            "context_length": 262144,
            "rope.dimension_count": s.head_dim // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": 1e7,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "ssm.conv_kernel": DELTA_TAPS,
            "ssm.state_size": DELTA_HEAD,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * DELTA_HEAD,
            "full_attention_interval": QWEN_FULL_EVERY,
            **({"expert_shared_feed_forward_length": s.dense_ffn} if s.experts else {}),
            **({"nextn_predict_layers": s.mtp} if s.mtp else {}),
        }
    if s.arch == "gpt-oss":
        return {
            "context_length": 131072,
            "rope.freq_base": 150000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
            "attention.sliding_window": s.window,
        }
    if s.arch == "gemma4":
        slides = [(i + 1) % GEMMA_GLOBAL_EVERY != 0 for i in range(s.layers)]
        lengths = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return {
            "context_length": 262144,
            "feed_forward_length": s.dense_ffn or s.ffn,
            "attention.head_count_kv": [s.kv_heads if x else s.global_kv_heads for x in slides],
            **dict.fromkeys(lengths, 2 * s.head_dim),
            **{f"{key}_swa": s.head_dim for key in lengths},
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window": s.window,
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
        }
    if s.arch == "deepseek2":
        return {
            "context_length": 202752,
            "feed_forward_length": s.dense_ffn,
            "leading_dense_block_count": 1,
            "attention.q_lora_rank": MLA_Q_RANK,
            "attention.kv_lora_rank": MLA_KV_RANK,
            "attention.key_length": MLA_KV_RANK + MLA_ROPE,
            "attention.value_length": MLA_KV_RANK,
            "attention.key_length_mla": s.head_dim,
            "attention.value_length_mla": s.head_dim,
            "rope.dimension_count": MLA_ROPE,
            "rope.freq_base": 1e6,
            "expert_shared_count": 1,
            "expert_gating_func": 2,  # Sigmoid.
            "expert_weights_scale": 1.8,
            "expert_weights_norm": True,
        }
    return {}
