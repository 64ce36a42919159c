"""An embedding model or a reranker: its graph, its weights, its tokenizer and its recipe."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lahar.models.builder import BaseBuilder, Builder
from lahar.models.checkpoint import Weight
from lahar.models.decoder import build_headless
from lahar.models.digests import digests_of
from lahar.models.embedding.bert import Encoder, encoder_tensors
from lahar.models.embedding.recipe import read_recipe
from lahar.models.families import FAMILIES
from lahar.models.folder_checkpoint import CONFIG, open_folder
from lahar.models.folder_tokenizer import folder_tokenizer
from lahar.models.outline import no_digest
from lahar.models.safetensors_file import Stored, read_folder
from lahar.models.settings import Settings
from lahar.models.tokenizer import Tokenizer
from lahar.protocol.errors import GraphError, ModelError
from lahar.protocol.graph import Graph


class Embedder:
    def __init__(
        self,
        name: str,
        folder: Path,
        context: int | None = None,
        read: Callable[[Path], Stored] = read_folder,
    ) -> None:
        self.name = name
        self.recipe = read_recipe(folder, context)
        self._folder = folder
        self._config = Settings.from_json(folder / CONFIG)
        self._decoder = open_folder(folder, read) if self.recipe.is_decoder else None
        self._tensors: Mapping[str, Weight]
        if self._decoder:
            self._tensors = {n: t for n, t in self._decoder.tensors.items() if n != "output.weight"}
            self.vocabulary_size = self._decoder.config.vocabulary_size
        else:
            self._tensors = encoder_tensors(read(folder), self.recipe)
            self.vocabulary_size = self._config.count("vocab_size")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return folder_tokenizer(self._folder)

    @cached_property
    def built(self) -> BaseBuilder:
        """The first use hashes the weights."""
        return self._build(digests_of(self._tensors.values(), self.outline).__getitem__)

    def outline(self) -> Graph:
        """The graph with placeholder digests, for which no matrix is read."""
        return self._build(no_digest).graph

    def _build(self, digest: Callable[[Weight], str]) -> BaseBuilder:
        try:
            if not self._decoder:
                builder = BaseBuilder(self.name, self._folder, self._tensors, digest)
                Encoder(builder, self._config, self.recipe).build()
                return builder
            builder = Builder(
                self.name, replace(self._decoder, tensors=self._tensors), digest, None
            )
            family = FAMILIES[builder.config.family]
            build_headless(builder, family.block, family.prologue)
            return builder
        except GraphError as error:
            raise ModelError(f"{self._folder} cannot be run: {error}") from None
