"""What a front end is told when it starts. It never opens the model, whose files may change."""

from dataclasses import dataclass
from typing import Self

from lahar.models import Model, Tokenizer
from lahar.models.model import outline_of
from lahar.protocol.graph.document import GraphDocument
from lahar.scheduler.config import SchedulerConfig


@dataclass(frozen=True)
class ModelCard:
    name: str
    vocabulary_size: int
    tokenizer: Tokenizer
    outline: GraphDocument

    @classmethod
    def of(cls, model: Model) -> Self:
        outline = outline_of(model).to_document()
        return cls(model.name, model.vocabulary_size, model.tokenizer, outline)


@dataclass(frozen=True)
class FrontEndLaunch:
    model: ModelCard
    config: SchedulerConfig
    scheduler_address: str
    scheduler_key: str | None
    listener: int
    """The descriptor of the listening socket, which outlasts each front end."""
