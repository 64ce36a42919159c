"""The Llama family: pre-norm blocks of grouped-query attention and a SwiGLU feed-forward."""

from lahar.protocol.graph import Buffer, Graph
from lahar.protocol.graph.nodes import Param
from lahar.scheduler.models.builder import Builder


def build(model: Builder) -> Graph:
    graph, config = model.graph, model.config
    tokens = graph.input("tokens", ("tokens",), "i32")
    table = model.matrix("token_embd.weight", config.vocabulary_size, config.hidden)
    frequencies = graph.weight("rope_frequencies", config.rope_frequencies)

    x = graph.apply("embed", tokens, table, name="embed")
    for layer in range(config.layers):
        x = _block(model, layer, x, frequencies)

    x = graph.apply("select_rows", x, name="sampled_rows")
    gain = model.vector("output_norm.weight", config.hidden)
    x = graph.apply("rms_norm_mul", x, gain, name="output_norm", eps=config.norm_eps)
    head = table if model.tied_output else model.matrix("output.weight", table.rows({}), x.width)
    logits = graph.output(graph.apply("dmmv", x, head, name="logits"))
    graph.output(graph.apply("sample", logits, name="next_token"))
    return model.finish()


def _block(model: Builder, layer: int, x: Buffer, frequencies: Buffer) -> Buffer:
    """Workers fuse by pattern, so the order of these nodes decides the speed."""
    graph, config = model.graph, model.config
    q_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def node(name: str, op: str, *operands: Buffer, **params: Param) -> Buffer:
        return graph.apply(
            op, *operands, name=f"blk.{layer}.{name}", layer=layer, domain="gpu_compute", **params
        )

    def norm(name: str, x: Buffer) -> Buffer:
        gain = model.vector(f"blk.{layer}.{name}.weight", x.width)
        return node(name, "rms_norm_mul", x, gain, eps=config.norm_eps)

    def project(name: str, x: Buffer, matrix: str, width: int) -> Buffer:
        return node(name, "dmmv", x, model.matrix(f"blk.{layer}.{matrix}.weight", width, x.width))

    keys = graph.state(f"blk.{layer}.keys", kv_width)
    values = graph.state(f"blk.{layer}.values", kv_width)

    h = norm("attn_norm", x)
    q = project("q", h, "attn_q", q_width)
    k = project("k", h, "attn_k", kv_width)
    v = project("v", h, "attn_v", kv_width)
    q = node("q_rope", "rope", q, frequencies, style=config.rope_style)
    k = node("k_rope", "rope", k, frequencies, style=config.rope_style)
    node("k_write", "kv_cache_write", k, keys)
    node("v_write", "kv_cache_write", v, values)
    attended = node("attn", "flash_attn", q, keys, values, head_dim=config.head_dim)
    x = node("attn_add", "add", x, project("o", attended, "attn_output", config.hidden))

    h = norm("ffn_norm", x)
    gate = project("gate", h, "ffn_gate", config.ffn)
    up = project("up", h, "ffn_up", config.ffn)
    gated = node("swiglu", "swiglu", gate, up)
    return node("ffn_add", "add", x, project("down", gated, "ffn_down", config.hidden))
