"""What one entry point binds, is pushed, and needs of a device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.rules import require
from lahar.protocol.graph.spirv import codes
from lahar.protocol.graph.spirv.codes import Decoration, Storage
from lahar.protocol.graph.spirv.module import DAMAGED, Module, Type

_BOUND = (Storage.UNIFORM_CONSTANT, Storage.UNIFORM, Storage.STORAGE_BUFFER)
# From this version on, an entry point lists every variable that it uses.
_LISTS_VARIABLES = (1, 4)


class Binding(NamedTuple):
    is_read_only: bool
    least_bytes: int


@dataclass(frozen=True)
class Interface:
    bindings: Mapping[int, Binding]
    push: Type
    workgroup: tuple[int, ...]
    shared_bytes: int


def interface_of(module: Module, entry_point: str) -> Interface:
    if entry_point not in module.entry_points:
        known = ", ".join(map(repr, module.entry_points))[:200] or "none"
        raise GraphError(f"the module has no compute entry point {entry_point!r}; it has {known}")
    function, *listed = module.entry_points[entry_point]
    used = set(listed) if module.version >= _LISTS_VARIABLES else set(module.variables)
    require(used <= module.variables.keys(), DAMAGED)
    bindings: dict[int, Binding] = {}
    push, shared_bytes = Type(fields=()), 0
    for variable in sorted(used):
        storage, type = module.variables[variable]
        if storage in _BOUND:
            number, found = _binding(module, variable)
            # Several blocks may be views of one binding.
            other = bindings.get(number, found)
            bindings[number] = Binding(
                found.is_read_only and other.is_read_only, max(found.least_bytes, other.least_bytes)
            )
        elif storage == Storage.PUSH_CONSTANT:
            push = module.types[type]
        elif storage == Storage.WORKGROUP:
            shared_bytes += module.types[type].size
    return Interface(bindings, push, _workgroup(module, function), shared_bytes)


def _binding(module: Module, variable: int) -> tuple[int, Binding]:
    storage, type = module.variables[variable]
    decorations = module.decorations[variable]
    require(Decoration.BINDING in decorations, "a buffer of the module has no binding number")
    number = decorations[Decoration.BINDING]
    require(not decorations.get(Decoration.DESCRIPTOR_SET), f"binding {number} must be in set 0")
    marker = Decoration.BLOCK if storage == Storage.STORAGE_BUFFER else Decoration.BUFFER_BLOCK
    require(
        marker in module.decorations[type],
        f"binding {number} must be one storage `buffer`, not a uniform, an image or an array",
    )
    is_read_only = Decoration.NON_WRITABLE in decorations or all(
        (type, member, Decoration.NON_WRITABLE) in module.member_decorations
        for member in range(module.types[type].members)
    )
    return number, Binding(is_read_only, module.types[type].size)


def _workgroup(module: Module, function: int) -> tuple[int, ...]:
    """A constant that is marked as the workgroup's size wins over the entry point's own."""
    marked = (
        parts
        for id, parts in module.composites.items()
        if module.decorations[id].get(Decoration.BUILT_IN) == codes.WORKGROUP_SIZE
    )
    if constants := next(marked, module.modes.get((function, codes.LOCAL_SIZE_ID))):
        size = tuple(map(module.size_from, constants))
    else:
        size = tuple(module.modes.get((function, codes.LOCAL_SIZE), ()))
    require(len(size) == 3 and all(size), "the entry point declares no workgroup size")
    return size
