"""A model's multi-token prediction (MTP) block, as the drafter of its graph.

It is one more layer, which shares the embedding and the head. Its input is eh_proj of two halves:
the next token's embedding, and the model's hidden state after its last norm.
"""

from collections.abc import Callable, Mapping
from functools import partial

from lahar.models.builder import Builder
from lahar.models.checkpoint import Tensors, Weight
from lahar.models.config import Config
from lahar.models.layer import Layer
from lahar.models.layouts import split_columns, weights_among
from lahar.models.stacks import stack_experts
from lahar.protocol.graph import Buffer

FOLDER_NAMES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
"""GGUF's name for each tensor that begins with `mtp.` in a folder."""

# Some converters store the shared matrices a second time.
_COPIES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")


def mtp_tensors(
    tensors: Tensors, config: Config, arrange: Callable[[Tensors, Config], None] | None
) -> Mapping[str, Weight]:
    """Those of the block after the last layer, as `add_mtp` takes them."""
    prefix = f"blk.{config.layers}."
    own = {n: t for n, t in tensors.items() if n.startswith(prefix) and not n.endswith(_COPIES)}
    own = stack_experts(own)
    if arrange:
        arrange(own, config)
    split_columns(
        own, "nextn.eh_proj", config.hidden, config.hidden, "nextn.e_proj", "nextn.h_proj"
    )
    return weights_among(own)


def add_mtp(
    model: Builder, block: Callable[[Layer, Buffer], Buffer], x: Buffer, table: Buffer, head: Buffer
) -> None:
    """`x` is what the last layer gave. It adds nothing if the checkpoint has no such block."""
    layer, buffers = Layer(model, model.config.layers), model.graph.buffers
    if not layer.has("nextn.enorm.weight"):
        return
    node = layer.node
    hidden = layer.norm_by("hidden", x, buffers["output_norm.weight"])
    tokens = node("tokens", "draft_tokens", buffers["next_token"], hidden)
    embedded = layer.norm("nextn.enorm", node("embed", "embed", tokens, table))
    project = partial(layer.project, width=x.width)
    x = node(
        "eh_proj",
        "add",
        project("e_proj", embedded, "nextn.e_proj"),
        project("h_proj", layer.norm("nextn.hnorm", hidden), "nextn.h_proj"),
    )
    x = layer.norm("nextn.shared_head_norm", node("sampled_rows", "select_rows", block(layer, x)))
    model.graph.output(node("drafts", "draft_loop", node("logits", "dmmv", x, head), x))
