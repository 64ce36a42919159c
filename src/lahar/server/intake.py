"""What lives in each sandbox. It takes one request at a time, in two calls.

The first tells which model the request wants, and what else the front end must supply.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lahar.server.bodies import read_object
from lahar.server.confinement import Budget, spend
from lahar.server.launch import ModelCard
from lahar.server.prepared import Mask
from lahar.server.preparing import Preparer

Json: TypeAlias = dict[str, Any]

_READING = Budget("reading the body", None, 5, 512)
_MAX_NAME = 1024

_Result = TypeVar("_Result")


class Asked(NamedTuple):
    model: str | None
    stored: Sequence[str]
    """The ids of the stored responses that it refers to."""


class Supplied(NamedTuple):
    context: int
    stored: Mapping[str, tuple[str, str]]
    """For each of those that exist, its input items and the response itself, as JSON."""


Handler: TypeAlias = Callable[[Json, Preparer, Supplied], _Result]


class Intake:
    def __init__(self, models: Sequence[ModelCard]) -> None:
        self._preparers = {model.name: Preparer(model) for model in models}
        self._preparer = self._preparers[models[0].name]
        self._fields: Json = {}

    def read(self, body: bytearray, references: Callable[[Json], list[str]] | None) -> Asked:
        spend(_READING)
        self._fields = read_object(body)
        name = model[:_MAX_NAME] if isinstance(model := self._fields.get("model"), str) else None
        return Asked(name or None, references(self._fields) if references else ())

    def handle(self, handler: Handler[_Result], model: str, supplied: Supplied) -> _Result:
        spend(_READING)
        fields, self._fields, self._preparer = self._fields, {}, self._preparers[model]
        return handler(fields, self._preparer, supplied)

    def hold(self, model: str, grammar: str, choices: int) -> None:
        self._preparer = self._preparers[model]
        self._preparer.hold(grammar, choices, "grammar")

    def advance(self, choice: int, token: int) -> Mask:
        return self._preparer.advance(choice, token)
