"""A module's declarations, with its specialization constants applied."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.rules import require
from lahar.protocol.graph.spirv.codes import GL_COMPUTE, MAGIC, Decoration, Op
from lahar.protocol.graph.spirv.folding import fold

DAMAGED = "the SPIR-V is damaged or cut short; compile it again"

_HEADER_WORDS = 5
_MAX_FIELDS = 64
_MAX_BYTES = 2**48
_FORMATS = {"float": "<f", "int": "<i", "uint": "<I", "bool": "<I"}


class Type(NamedTuple):
    size: int = 0
    """In bytes. An array that is sized at run time has none."""
    fields: tuple[tuple[int, str], ...] | None = None
    """The offset and the GLSL type of each scalar, if they are few and of 32 bits."""
    members: int = 0


@dataclass
class Module:
    """Its tables are by id."""

    version: tuple[int, int]
    capabilities: set[int] = field(default_factory=set)
    extensions: set[str] = field(default_factory=set)
    entry_points: dict[str, Sequence[int]] = field(default_factory=dict)
    """By name: the function, and then the variables that it lists."""
    modes: dict[tuple[int, int], Sequence[int]] = field(default_factory=dict)
    decorations: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    member_decorations: dict[tuple[int, int, int], int] = field(default_factory=dict)
    types: dict[int, Type] = field(default_factory=lambda: defaultdict(Type))
    pointees: dict[int, int] = field(default_factory=dict)
    variables: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The storage class and the type of each."""
    constants: dict[int, int | None] = field(default_factory=dict)
    composites: dict[int, Sequence[int]] = field(default_factory=dict)
    specialized: dict[int, int | None] = field(default_factory=dict)
    """By constant_id: the word that the caller gave it."""

    def size_from(self, constant: int) -> int:
        if (value := self.constants.get(constant)) is None:
            raise GraphError("a size in the module divides by zero, or is not of 32-bit integers")
        require(0 < value < 2**31, "an array or the workgroup has a size below 1; check constants")
        return value


def word_of(value: float, kind: str, subject: str) -> int:
    """`value` as the bits of a 32-bit scalar of this GLSL type."""
    try:
        fits = kind != "bool" or value in (0, 1)
        word = int.from_bytes(struct.pack(_FORMATS[kind], value), "little")
    except (struct.error, OverflowError):
        fits = False
    require(fits, f"{subject} is of type {kind}, which cannot hold {value!r:.40}")
    return word


def parse(code: bytes, constants: Mapping[int, float]) -> Module:
    require(
        code[:4] == struct.pack("<I", MAGIC),
        "this is not SPIR-V; compile the source first, as with `glslc kernel.comp -o kernel.spv`",
    )
    require(len(code) % 4 == 0 and len(code) > 4 * _HEADER_WORDS, DAMAGED)
    words = struct.unpack(f"<{len(code) // 4}I", code)
    module = Module(divmod(words[1] >> 8, 256))
    functions, called = set(), set()
    try:
        for opcode, operands in _instructions(words):
            if opcode == Op.FUNCTION:
                functions.add(operands[1])
            elif opcode == Op.FUNCTION_CALL:
                called.add(operands[2])
            elif not functions:
                _declare(module, opcode, operands)
                _declare_type(module, opcode, operands)
                _declare_constant(module, opcode, operands, constants)
        called.update(function for function, *_ in module.entry_points.values())
    except (LookupError, ValueError, TypeError):
        raise GraphError(DAMAGED) from None
    require(opcode == Op.FUNCTION_END and called <= functions, DAMAGED)
    return module


def _instructions(words: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
    at = _HEADER_WORDS
    while at < len(words):
        count, opcode = divmod(words[at], 2**16)
        require(0 < count <= len(words) - at, DAMAGED)
        yield opcode, words[at + 1 : at + count]
        at += count


def _text(words: Sequence[int]) -> tuple[str, Sequence[int]]:
    """The string that `words` start with, and the words after it."""
    text = struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0]
    return text.decode(), words[len(text) // 4 + 1 :]


def _declare(module: Module, opcode: int, operands: Sequence[int]) -> None:
    match opcode, *operands:
        case Op.CAPABILITY, capability:
            module.capabilities.add(capability)
        case Op.EXTENSION, *name:
            module.extensions.add(_text(name)[0])
        case Op.ENTRY_POINT, model, function, *rest if model == GL_COMPUTE:
            entry_point, variables = _text(rest)
            module.entry_points[entry_point] = (function, *variables)
        case Op.EXECUTION_MODE | Op.EXECUTION_MODE_ID, function, mode, *values:
            module.modes[function, mode] = values
        case Op.DECORATE, id, decoration, *values:
            module.decorations[id][decoration] = values[0] if values else 0
        case Op.MEMBER_DECORATE, id, member, decoration, *values:
            module.member_decorations[id, member, decoration] = values[0] if values else 0
        case Op.VARIABLE, pointer, id, storage, *_:
            module.variables[id] = storage, module.pointees[pointer]


def _declare_type(module: Module, opcode: int, operands: Sequence[int]) -> None:
    types = module.types
    match opcode, *operands:
        case Op.TYPE_BOOL, id:
            types[id] = Type(4, ((0, "bool"),))
        case Op.TYPE_INT | Op.TYPE_FLOAT, id, bits, *signed:
            kind = "float" if opcode == Op.TYPE_FLOAT else "int" if signed[0] else "uint"
            types[id] = Type(bits // 8, ((0, kind),) if bits == 32 else None)
        case Op.TYPE_VECTOR, id, element, count:
            types[id] = _repeated(types[element], count, types[element].size)
        case Op.TYPE_MATRIX, id, column, count:
            types[id] = Type(min(types[column].size * count, _MAX_BYTES))
        case Op.TYPE_ARRAY, id, element, length:
            stride = module.decorations[id].get(Decoration.ARRAY_STRIDE, types[element].size)
            types[id] = _repeated(types[element], module.size_from(length), stride)
        case Op.TYPE_STRUCT, id, *members:
            parts, end = [], 0
            for index, member in enumerate(members):
                offset = module.member_decorations.get((id, index, Decoration.OFFSET), end)
                parts.append((offset, types[member]))
                end = min(max(end, offset + types[member].size), _MAX_BYTES)
            types[id] = Type(end, _fields_of(parts), len(members))
        case Op.TYPE_POINTER, id, _, pointee:
            module.pointees[id] = pointee


def _repeated(element: Type, count: int, stride: int) -> Type:
    parts = [(index * stride, element) for index in range(min(count, _MAX_FIELDS + 1))]
    return Type(min(stride * (count - 1) + element.size, _MAX_BYTES), _fields_of(parts))


def _fields_of(parts: Sequence[tuple[int, Type]]) -> tuple[tuple[int, str], ...] | None:
    fields: list[tuple[int, str]] = []
    for start, part in parts:
        if part.fields is None or len(fields) + len(part.fields) > _MAX_FIELDS:
            return None
        fields += [(start + offset, kind) for offset, kind in part.fields]
    return tuple(fields)


def _declare_constant(
    module: Module, opcode: int, operands: Sequence[int], given: Mapping[int, float]
) -> None:
    constants = module.constants
    match opcode, *operands:
        case Op.CONSTANT | Op.SPEC_CONSTANT, type, id, word:
            constants[id] = word
        case Op.CONSTANT_TRUE | Op.SPEC_CONSTANT_TRUE, type, id:
            constants[id] = 1
        case Op.CONSTANT_FALSE | Op.SPEC_CONSTANT_FALSE, type, id:
            constants[id] = 0
        case Op.CONSTANT_COMPOSITE | Op.SPEC_CONSTANT_COMPOSITE, type, id, *parts:
            module.composites[id] = parts
        case Op.SPEC_CONSTANT_OP, type, id, Op.COMPOSITE_EXTRACT, whole, index:
            constants[id] = (
                constants.get(module.composites[whole][index])
                if whole in module.composites
                else None
            )
        case Op.SPEC_CONSTANT_OP, type, id, operation, *parts:
            known = [value for part in parts if (value := constants.get(part)) is not None]
            constants[id] = fold(operation, known) if len(known) == len(parts) else None
        case _:
            return
    if (number := module.decorations[id].get(Decoration.SPEC_ID)) is not None:
        module.specialized[number] = None
        if number in given:
            fields = module.types[type].fields
            if not fields:
                raise GraphError(f"constant {number} is not a scalar of 32 bits")
            word = word_of(given[number], fields[0][1], f"constant {number}")
            module.specialized[number] = constants[id] = word
