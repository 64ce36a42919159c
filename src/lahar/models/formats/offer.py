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
    is_strict: bool = False
    """Whether a rule that no grammar can hold is an error."""


@dataclass(frozen=True)
class Offer:
    functions: Sequence[Function] = ()
    is_required: bool = False
    """Whether the answer must be a call."""
    only_one: bool = False
    schema: Schema | None = None
    """What an answer that is no call must fit."""
    is_strict: bool = False
    lark: str | None = None
    """A whole grammar, in place of `schema` and `functions`."""

    @property
    def names(self) -> frozenset[str]:
        return frozenset(function.name for function in self.functions)

    @property
    def holds_text(self) -> bool:
        return self.schema is not None or self.lark is not None

    @property
    def needs_grammar(self) -> bool:
        is_held = any(function.is_held for function in self.functions)
        return self.holds_text or self.is_required or is_held
