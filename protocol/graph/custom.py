"""Checks a custom node against its SPIR-V, so that a mistake never reaches a driver."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, BufferKind
from lahar.protocol.graph.nodes import CustomKernel, ExecDomain, Node
from lahar.protocol.graph.rules import require
from lahar.protocol.graph.spirv import Interface, Module, interface_of, parse, word_of
from lahar.protocol.graph.spirv.codes import SUBGROUP_CAPABILITIES, capability_name

MAX_GRAPH_SPIRV_BYTES = 16 * 2**20
MAX_PUSH_BYTES = 128

_NEWEST = (1, 6)
# Every worker enables these. Its device decides on those of subgroups.
_CAPABILITIES = frozenset({0, 1, 4433, 6018, 6019, *SUBGROUP_CAPABILITIES})
_EXTENSIONS = frozenset(
    f"SPV_KHR_{name}"
    for name in (
        "16bit_storage",
        "integer_dot_product",
        "non_semantic_info",
        "storage_buffer_storage_class",
    )
)


@dataclass(frozen=True)
class CheckedKernel:
    code: bytes
    push: Sequence[int]
    """The words of the push constant block."""
    constants: Mapping[int, int]
    workgroup: tuple[int, ...]
    shared_bytes: int
    capabilities: frozenset[int]


def check_total_size(nodes: Iterable[Node]) -> None:
    total = sum(len(node.kernel.spirv) * 3 // 4 for node in nodes if node.kernel)
    require(total <= MAX_GRAPH_SPIRV_BYTES, "a graph's custom nodes hold at most 16 MiB of SPIR-V")


def check_custom(node: Node, operands: Sequence[Buffer], result: Buffer) -> CheckedKernel:
    """Raises `GraphError` unless the node, its buffers and its module agree."""
    try:
        if node.kernel is None:
            raise GraphError("it has no kernel; add it with Graph.custom")
        require(not node.params, "it takes no parameters, but push and constants")
        require(node.domain is ExecDomain.GPU_COMPUTE, "it runs only in the gpu_compute domain")
        _check_buffers(node.kernel, operands, result)
        return _check_module(node.kernel, [*operands, result])
    except GraphError as error:
        raise GraphError(f"{node}: {error}") from None


def _check_buffers(kernel: CustomKernel, operands: Sequence[Buffer], result: Buffer) -> None:
    require(bool(operands), "it needs at least one operand")
    for operand in operands:
        require(operand.kind is not BufferKind.STATE, f"the state {operand} cannot be bound")
        require(not operand.type.is_quantised, f"{operand} cannot be bound: workers repack it")
    # A step that samples nothing could still run a node whose result is not empty.
    needs_rows = "sampled" in (*kernel.workgroups, *(operand.axis for operand in operands))
    require(result.axis == "sampled" or not needs_rows, f"{result} must have 'sampled' rows too")


def _check_module(kernel: CustomKernel, buffers: Sequence[Buffer]) -> CheckedKernel:
    try:
        code = base64.b64decode(kernel.spirv, validate=True)
    except ValueError:
        raise GraphError("its spirv is not base64") from None
    module = parse(code, kernel.constants)
    _check_requirements(module)
    interface = interface_of(module, kernel.entry_point)
    if unknown := kernel.constants.keys() - module.specialized.keys():
        known = _listed(module.specialized)
        raise GraphError(f"the module has no constant_id {min(unknown)}; it has {known}")
    _check_bindings(kernel.bindings, buffers, interface)
    return CheckedKernel(
        code,
        _push_words(kernel.push, interface),
        {number: word for number, word in module.specialized.items() if word is not None},
        interface.workgroup,
        interface.shared_bytes,
        frozenset(module.capabilities),
    )


def _check_requirements(module: Module) -> None:
    require((1, 0) <= module.version <= _NEWEST, "workers take SPIR-V 1.0 to 1.6")
    lacking = [
        *(f"capability {capability_name(c)}" for c in sorted(module.capabilities - _CAPABILITIES)),
        *(f"extension {name[:80]!r}" for name in sorted(module.extensions - _EXTENSIONS)),
    ]
    require(not lacking, f"the module needs what workers do not enable: {', '.join(lacking[:5])}")


def _check_bindings(numbers: Sequence[int], buffers: Sequence[Buffer], module: Interface) -> None:
    require(
        len(set(numbers)) == len(numbers) == len(buffers),
        f"bindings must be {len(buffers)} different numbers: the operands', then the result's",
    )
    require(
        set(numbers) == module.bindings.keys(),
        f"its operands and result take the bindings {_listed(numbers)}, "
        f"but the module uses {_listed(module.bindings)}",
    )
    for number, buffer in zip(numbers, buffers, strict=True):
        is_read_only, least_bytes = module.bindings[number]
        if number == numbers[-1]:
            require(not is_read_only, f"binding {number} is readonly, but it is the result")
        else:
            require(is_read_only, f"binding {number} is the operand {buffer}; declare it readonly")
        size = buffer.nbytes({"tokens": 1, "sampled": 1})
        require(
            size >= least_bytes,
            f"binding {number} takes at least {least_bytes:,} bytes, but {buffer} has {size:,}",
        )


def _push_words(values: Sequence[float], interface: Interface) -> list[int]:
    size, fields, _ = interface.push
    require(size <= MAX_PUSH_BYTES, f"the push constants take {size:,} bytes; the limit is 128")
    if fields is None or any(offset % 4 for offset, _ in fields):
        raise GraphError("push constants must be 32-bit scalars, or vectors or arrays of them")
    kinds = ", ".join(kind for _, kind in fields)
    require(
        len(values) == len(fields), f"push has {len(values)} values, but the module takes ({kinds})"
    )
    words = [0] * -(-size // 4)
    for index, (value, (offset, kind)) in enumerate(zip(values, fields, strict=True)):
        words[offset // 4] = word_of(value, kind, f"push[{index}]")
    return words


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(numbers)))[:200] or "none"
