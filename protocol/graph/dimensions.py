"""Named dimensions: how a step's inputs set them, and what a graph is once they are set."""

from collections.abc import Iterable, Mapping, Sequence

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import AXES, Buffer, BufferKind, Extents
from lahar.protocol.graph.nodes import Node, OpType
from lahar.protocol.graph.rules import require
from lahar.protocol.graph.signatures import infer_result
from lahar.protocol.graph.sizes import names_in

MAX_ELEMENTS = 2**31 - 1


def dimensions_of(buffers: Iterable[Buffer]) -> list[str]:
    """Those that inputs set, each by having it as a whole axis."""
    sizes = (size for b in buffers if b.kind is BufferKind.INPUT for size in b.shape)
    names = (size for size in sizes if isinstance(size, str) and size.isidentifier())
    return [name for name in dict.fromkeys(names) if name not in AXES]


def sizes_in(inputs: Iterable[Buffer], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """From the first array that has each."""
    found: dict[str, int] = {}
    for buffer in inputs:
        for name, size in zip(buffer.shape, shapes.get(buffer.name, ()), strict=False):
            if isinstance(name, str) and name.isidentifier() and name not in AXES:
                found.setdefault(name, size)
    return found


def check_dimensions(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    known = set(dimensions_of(buffers.values()))
    for buffer in buffers.values():
        if unknown := buffer.dimensions - known:
            raise GraphError(f"no input has the dimension {min(unknown)!r} of {buffer}")
    for node in nodes:
        tuples = (value for value in node.params.values() if isinstance(value, tuple))
        named = {
            n for each in tuples for size in each if isinstance(size, str) for n in names_in(size)
        }
        if unknown := named - known - {"tokens"}:
            raise GraphError(f"no input has the dimension {min(unknown)!r} of {node}")
        is_fixed = not any(buffers[name].dimensions for name in (*node.inputs, *node.outputs))
        require(is_fixed or node.op is not OpType.CUSTOM, f"{node} takes no named dimensions")
    is_stateless = all(buffer.kind is not BufferKind.STATE for buffer in buffers.values())
    require(is_stateless or not known, "a graph with state takes no named dimensions")


def check_sizes(nodes: Iterable[Node], buffers: Mapping[str, Buffer], sizes: Extents) -> None:
    """Formulas cannot show that every node's operands fit, so this checks them as numbers."""
    try:
        for node in (node for node in nodes if node.op is not OpType.CUSTOM):
            *operands, result = (buffers[name].at(sizes) for name in (*node.inputs, *node.outputs))
            require(min(result.sized(sizes)) >= 1, f"{node} would give an empty result")
            fits = result.rows(sizes) * result.width <= MAX_ELEMENTS
            require(fits, f"{node} would give more than {MAX_ELEMENTS:,} numbers")
            shape = infer_result(node.at(sizes), operands)[1]
            found = result.model_copy(update={"shape": shape}).sized(sizes)
            require(found == result.sized(sizes), f"{node} gives {list(found)}, not {result}")
    except GraphError as error:
        named = ", ".join(f"{name} = {size}" for name, size in sizes.items() if name not in AXES)
        raise GraphError(f"the graph does not take {named}: {error}") from None
