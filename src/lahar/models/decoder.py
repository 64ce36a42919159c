"""What every family has around its blocks: the embedding before, the head and sampler after."""

from collections.abc import Callable
from typing import TypeAlias

from lahar.models.builder import Builder
from lahar.models.layer import Layer
from lahar.models.mtp import add_mtp
from lahar.protocol.graph import Buffer, Graph

Block: TypeAlias = Callable[[Layer, Buffer], Buffer]
"""Adds one layer's nodes, and whatever state it keeps, to the graph."""

Prologue: TypeAlias = Callable[[Builder, Buffer, Buffer], None]
"""Adds what blocks need besides their input, given the tokens and their embeddings."""


def build_decoder(model: Builder, block: Block, prologue: Prologue | None) -> Graph:
    graph, config = model.graph, model.config
    table, last, x = _trunk(model, block, prologue)
    head = table if model.tied_output else model.matrix("output.weight", table.rows({}), x.width)
    logits = graph.apply("dmmv", x, head, name="uncapped" if config.logit_cap else "logits")
    if config.logit_cap:
        logits = graph.apply("soft_cap", logits, name="logits", cap=config.logit_cap)
    logits = graph.output(logits)
    graph.output(graph.apply("sample", logits, name="next_token"))
    add_mtp(model, block, last, table, head)
    return model.finish()


def build_headless(model: Builder, block: Block, prologue: Prologue | None) -> Graph:
    """It gives the final state of each sequence's last token."""
    model.graph.output(_trunk(model, block, prologue)[-1])
    return model.finish()


def _trunk(model: Builder, block: Block, prologue: Prologue | None) -> tuple[Buffer, ...]:
    """The embedding table, the last block's result, and the sampled rows of that, normalised."""
    graph, config = model.graph, model.config
    tokens = graph.input("tokens", ("tokens",), "i32")
    table = model.matrix("token_embd.weight", config.vocabulary_size, config.hidden)

    scale = {"scale": config.embedding_scale} if config.embedding_scale else {}
    x = graph.apply("embed", tokens, table, name="embed", layer=None, domain="gpu_compute", **scale)
    if prologue:
        prologue(model, tokens, x)
    for index in range(config.layers):
        x = block(Layer(model, index), x)

    rows = graph.apply("select_rows", x, name="sampled_rows")
    gain = model.gain("output_norm.weight", config.hidden)
    return (
        table,
        x,
        graph.apply("rms_norm_mul", rows, gain, name="output_norm", eps=config.norm_eps),
    )
