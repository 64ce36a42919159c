"""One ONNX node, as its converter sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lahar.models.tensors import Tensor, Value, Writer
from lahar.protocol.errors import GraphError
from lahar.protocol.graph.sizes import Size, canonical
from lahar.protocol.values import Array


@dataclass(frozen=True)
class FloatSizes(Tensor):
    """Sizes that were cast to floats, as the ends of a range of floats are."""

    sizes: Array = field(compare=False)


@dataclass(frozen=True)
class Call:
    writer: Writer
    op: str
    opset: int
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    output_count: int

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise GraphError(f"it lacks input {index}")
        return value

    @property
    def given(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def constant(self, index: int) -> Array:
        if isinstance(value := self[index], FloatSizes):
            return value.sizes
        if isinstance(value, Tensor):
            raise GraphError(
                f"its input {index} must follow from constants and shapes alone; "
                "if it does, fix the sizes with --size (in Python, sizes=)"
            )
        return value

    def sizes(self, index: int, name: str = "") -> list[Size] | None:
        """An input, which older opsets have as the attribute `name`."""
        if self.optional(index) is None:
            return self.attributes.get(name)
        entries = self.constant(index).reshape(-1).tolist()
        return [canonical(each) if isinstance(each, str) else int(each) for each in entries]

    def numbers(self, index: int, name: str = "") -> list[int] | None:
        if (sizes := self.sizes(index, name)) and any(isinstance(size, str) for size in sizes):
            raise GraphError(f"its input {index} cannot depend on a named dimension")
        return None if sizes is None else [*map(int, sizes)]

    def axis(self, default: int, rank: int | None = None) -> int:
        return normalised(self.get("axis", default), len(self[0].shape) if rank is None else rank)

    def refuse_unless(self, name: str, *allowed: object) -> None:
        if self.get(name, allowed[0]) not in allowed:
            raise GraphError(f"{name} = {self.get(name)} is not supported")


Converter: TypeAlias = Callable[[Call], Value | list[Value]]


def normalised(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def as_sizes(sizes: Any) -> Array:
    """Plain integers, if none is a formula."""
    array = np.array(sizes, object)
    return array if any(isinstance(size, str) for size in array.flat) else array.astype(np.int64)
