"""What a request lets a model answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Schema: TypeAlias = dict[str, Any]


class Function(NamedTuple):
    name: str
    parameters: Schema
    is_held: bool
    """Whether a grammar holds its arguments to `parameters`."""


@dataclass(frozen=True)
class Offer:
    functions: Sequence[Function] = ()
    is_required: bool = False
    """Whether the answer must be a call."""
    only_one: bool = False
    schema: Schema | None = None
    """What an answer that is no call must fit."""

    @property
    def names(self) -> frozenset[str]:
        return frozenset(function.name for function in self.functions)

    @property
    def needs_grammar(self) -> bool:
        return self.schema is not None or any(function.is_held for function in self.functions)
