"""What a front end is told when it starts. It never opens a model, whose files may change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lahar.models import Model, Tokenizer
from lahar.models.embedding.embedder import Embedder
from lahar.models.embedding.recipe import Recipe, Task
from lahar.models.model import outline_of
from lahar.protocol.graph.document import GraphDocument
from lahar.scheduler.config import SchedulerConfig


@dataclass(frozen=True)
class ModelCard:
    name: str
    source: str
    """What the user typed. A request may name the model by that too."""
    vocabulary_size: int
    context: int
    """The most that it can be given. It may get less when it loads."""
    tokenizer: Tokenizer
    outline: GraphDocument
    sampling: Mapping[str, Any]
    thinks: bool | None
    """Like `sampling`, for a request that does not say."""
    recipe: Recipe | None = None
    """Of a model that embeds or reranks."""

    @property
    def task(self) -> Task:
        return self.recipe.task if self.recipe else "generate"

    @classmethod
    def of(
        cls, model: Model | Embedder, config: SchedulerConfig | None = None, source: str = ""
    ) -> Self:
        config = config or SchedulerConfig()
        known = model.name, source or model.name, model.vocabulary_size
        if isinstance(model, Embedder):
            recipe, outline = model.recipe, model.outline().to_document()
            return cls(*known, recipe.max_tokens, model.tokenizer, outline, {}, None, recipe)
        return cls(
            *known,
            config.context or model.context_length,
            model.tokenizer,
            outline_of(model).to_document(),
            model.sampling_defaults if config.sampling_defaults == "model" else {},
            config.thinking,
        )


@dataclass(frozen=True)
class FrontEndLaunch:
    models: Sequence[ModelCard]
    unopened: Mapping[str, str]
    """For each of the other models, by what the user typed, why it could not be opened."""
    config: SchedulerConfig
    scheduler_address: str
    scheduler_key: str | None
