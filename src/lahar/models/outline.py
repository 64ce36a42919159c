"""From a checkpoint to its graph, or to an outline of it for which no matrix is read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lahar.models.builder import Builder
from lahar.models.checkpoint import Checkpoint, Weight
from lahar.models.decoder import build_decoder
from lahar.models.families import FAMILIES
from lahar.protocol.errors import GraphError, ModelError
from lahar.protocol.graph import Graph

KV_BITS = {"f16": None, "tq4": 4, "tq3": 3}


def build(
    name: str, checkpoint: Checkpoint, kv_cache: str, digest: Callable[[Weight], str]
) -> Builder:
    builder = Builder(name, checkpoint, digest, KV_BITS[kv_cache])
    add_decoder(builder, checkpoint.path)
    return builder


def outline(name: str, checkpoint: Checkpoint, kv_cache: str) -> Graph:
    return build(name, checkpoint, kv_cache, no_digest).graph


def with_drafter(checkpoint: Checkpoint) -> Checkpoint:
    """With its MTP block among its tensors. A model runs without one that cannot be used."""
    with suppress(ModelError):
        if own := checkpoint.load_drafter():
            whole = replace(checkpoint, tensors={**checkpoint.tensors, **own})
            outline("model", whole, "f16")
            return whole
    return checkpoint


def add_decoder(builder: Builder, origin: Path) -> None:
    family = FAMILIES[builder.config.family]
    try:
        build_decoder(builder, family.block, family.prologue)
    except GraphError as error:
        raise ModelError(f"{origin} cannot be run: {error}") from None


def no_digest(_: Weight) -> str:
    return "0" * 64
