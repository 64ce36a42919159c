"""A language model: its graph, its weights and its tokenizer."""

import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

from lahar.models import digests
from lahar.models.builder import Builder
from lahar.models.checkpoint import Weight
from lahar.models.folder_tokenizer import folder_tokenizer
from lahar.models.gguf_splits import read_first_metadata
from lahar.models.gguf_tokenizer import gguf_tokenizer
from lahar.models.outline import KV_BITS, build, no_digest, outline, with_drafter
from lahar.models.sources import locate, open_path
from lahar.models.tokenizer import Tokenizer
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Graph
from lahar.protocol.graph.signatures import MAX_TOP_LOGPROBS
from lahar.protocol.scattered import Scattered

KV_CACHES = tuple(KV_BITS)


class Model:
    """Opens a GGUF file, a checkpoint folder, a Hugging Face id, or `id:QUANT` for a GGUF
    repository. Opening reads only headers, and downloads what is missing if they show a model that
    Lahar runs. With a `kv_cache` of "tq4" or "tq3", the graph keeps keys and values in 4 or 3 bits.
    With `drafts`, it also holds the checkpoint's MTP block, if there is one, to guess tokens ahead.

    A checkpoint that is damaged or unsupported raises `ModelError`, here or on the first use of
    the part that is affected.
    """

    def __init__(
        self, source: str | os.PathLike[str], *, kv_cache: str = "f16", drafts: bool = False
    ) -> None:
        if kv_cache not in KV_CACHES:
            raise ModelError(f"the KV cache is one of {', '.join(KV_CACHES)}, not {kv_cache!r}")
        name, path = locate(source, lambda headers: outline("model", headers, kv_cache))
        self._plain = open_path(path)
        self._checkpoint = with_drafter(self._plain) if drafts else self._plain
        self.drafts: bool = self._checkpoint is not self._plain
        self.name: str = name
        self.kv_cache: str = kv_cache
        self.context_length: int = self._checkpoint.config.context_length
        self.vocabulary_size: int = self._checkpoint.config.vocabulary_size
        self.layers: int = self._checkpoint.config.layers

    def __repr__(self) -> str:
        return f"<Model {self.name!r}>"

    @property
    def graph(self) -> Graph:
        """Takes `tokens`, gives `logits` and `next_token`. The first use hashes the weights."""
        return self._built.graph

    @property
    def weights(self) -> Mapping[str, memoryview | Scattered]:
        """The bytes of each stored weight of the graph, by sha256."""
        return MappingProxyType(self._built.weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._checkpoint.load_tokenizer()

    @cached_property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The fields of `Sampling` that the checkpoint recommends."""
        return self._checkpoint.load_sampling()

    @cached_property
    def _built(self) -> Builder:
        return build(self.name, self._checkpoint, self.kv_cache, self._digests.__getitem__)

    @cached_property
    def _digests(self) -> Mapping[Weight, str]:
        def check() -> None:
            outline_of(self)
            self._checkpoint.check_gains()

        return digests.digests_of(self._checkpoint.tensors.values(), check)


def outline_of(model: Model) -> Graph:
    """The graph with placeholder digests, for which no matrix is read."""
    return outline(model.name, model._checkpoint, model.kv_cache)


def stored_bytes(model: Model) -> int:
    return sum(weight.nbytes for weight in model._checkpoint.tensors.values())


def fingerprint_of(model: Model) -> str:
    """Equal for two copies of a model, whatever their names, KV caches and drafters."""
    graph = build("model", model._plain, "f16", model._digests.__getitem__).graph
    return hashlib.sha256(graph.to_document().model_dump_json().encode()).hexdigest()


def served_graph(model: Model, kv_cache: str, drafts: bool) -> Graph:
    """Its graph as a server with these settings loads it, which also gives logprobs."""
    if (kv_cache, drafts) == (model.kv_cache, model.drafts):
        graph = model.graph.copy()
    else:
        checkpoint, known = with_drafter(model._plain) if drafts else model._plain, model._digests
        graph = build(
            model.name, checkpoint, kv_cache, lambda w: known.get(w) or no_digest(w)
        ).graph
    count = min(MAX_TOP_LOGPROBS, model.vocabulary_size)
    graph.output(graph.apply("top_logprobs", "logits", "next_token", name="logprobs", count=count))
    return graph


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer alone, so the model need not have weights or be of a known family."""
    _, path = locate(source, check=None)
    return folder_tokenizer(path) if path.is_dir() else gguf_tokenizer(read_first_metadata(path))
