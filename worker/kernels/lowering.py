"""Nodes to dispatches."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from lahar.protocol.graph import BufferKind, Node, OpType
from lahar.protocol.graph.tensor_types import GRID_TYPES
from lahar.worker.kernels.attention import ATTENTION_OPS
from lahar.worker.kernels.custom import lower_custom
from lahar.worker.kernels.dispatch import Dispatch, Target, Temp
from lahar.worker.kernels.experts import Direct, Sorted, expert_variants, lower_topk
from lahar.worker.kernels.fetching import fetch_experts, fetch_matrices
from lahar.worker.kernels.fragments import Fragments, fragment_variants
from lahar.worker.kernels.fusion import fuse
from lahar.worker.kernels.gemm import lower_finished
from lahar.worker.kernels.groups import Epilogue, Finished, Group, Heads, Norm, Projection
from lahar.worker.kernels.head_matmul import lower_head_matmul
from lahar.worker.kernels.heads import lower_heads
from lahar.worker.kernels.matmul import Matmul, matmul_variants
from lahar.worker.kernels.matrix_patterns import TOPKS
from lahar.worker.kernels.matvec import Matvec, matvec_variants
from lahar.worker.kernels.plain_matmul import PlainMatmul, plain_variants
from lahar.worker.kernels.products import Product, products_of
from lahar.worker.kernels.recurrent import RECURRENT_OPS
from lahar.worker.kernels.sampling import SAMPLING_OPS
from lahar.worker.kernels.self_attention import lower_self_attention
from lahar.worker.kernels.simple import SIMPLE_OPS, elementwise, lower_norm
from lahar.worker.kernels.strided import STRIDED_OPS

_Way: TypeAlias = Matvec | Matmul | PlainMatmul | Fragments | Direct | Sorted

# Between these token counts, only a measurement tells which kind of kernel is faster.
_FEWEST_FOR_TILES = 4
_MOST_FOR_MATVEC = 8
# Without cooperative matrices, a mat-vec competes for longer, and always on a small matrix.
_MOST_FOR_PLAIN_MATVEC = 32
_SMALL_ROWS = 512

_LOWERINGS = {
    **SIMPLE_OPS,
    **SAMPLING_OPS,
    **ATTENTION_OPS,
    **RECURRENT_OPS,
    **STRIDED_OPS,
    **dict.fromkeys(TOPKS, lower_topk),
    OpType.HEAD_MATMUL: lower_head_matmul,
    OpType.SELF_ATTENTION: lower_self_attention,
    OpType.CUSTOM: lower_custom,
}


def lower(nodes: Sequence[Node], exported: Collection[str], target: Target) -> list[Dispatch]:
    """Nodes with no rows in this shape of step are left out, and so is what only they need."""
    active = [node for node in nodes if target.rows(node.outputs[0])]
    groups = list(fuse(active, target.buffers, exported, lambda found: _fits(found, target)))
    if len(active) < len(nodes):
        groups = _needed(groups, exported, target)
    variants: dict[str, list[_Way]] = {}
    dispatches = []
    for group in groups:
        match group:
            case Projection():
                lowered = list(_lower_projection(group, target, variants))
            case Heads():
                lowered = list(lower_heads(group, target))
            case Norm():
                lowered = list(lower_norm(group, target))
            case Finished():
                lowered = list(lower_finished(group, target))
            case _:
                lowered = list(_LOWERINGS[group.nodes[0].op](group.nodes[0], target))
        for dispatch in lowered:
            dispatch.nodes = group.nodes if dispatch.bus_bytes is None else ()
        if any(node.depends_on for node in group.nodes):
            lowered[0].waits = True
        dispatches += lowered
    return dispatches


def _needed(groups: Sequence[Group], exported: Collection[str], target: Target) -> list[Group]:
    """A step that samples nothing needs little of its last layer but the keys and values."""
    read: set[str | None] = set(exported)
    buffers, needed = target.buffers, []
    for group in reversed(groups):
        operands = [name for node in group.nodes for name in node.inputs]
        results = [node.outputs[0] for node in group.nodes]
        if (
            any(name in read or buffers[name].kind is BufferKind.STATE for name in results)
            # Reading these changes them.
            or any(buffers[name].is_recurrent or name in target.host.caches for name in operands)
        ):
            read.update(operands, group.given)
            needed.append(group)
    return needed[::-1]


def _fits(projection: Projection, target: Target) -> bool:
    """Whether this device can merge the matrices. Stacks that it cannot are lowered apart."""
    matrices = projection.matrices
    if len(matrices) == 1 or projection.routes:
        return True
    types = {target.buffers[name].type for name in matrices}
    side_by_side = 4 * target.rows(projection.x) * sum(map(target.rows, matrices))
    is_stacked = projection.epilogue is Epilogue.STACKED
    return (
        len({type.is_quantised for type in types}) == 1
        and len(types & GRID_TYPES) < 2
        and all(len(target.slices(name)) == 1 for name in matrices)
        and not (is_stacked and side_by_side > target.device.max_binding_bytes)
    )


def _lower_projection(
    projection: Projection, target: Target, variants: dict[str, list[_Way]]
) -> Iterator[Dispatch]:
    def multiply(product: Product) -> Iterator[Dispatch]:
        problem = product.problem
        if problem not in variants:
            variants[problem] = _variants(product, target)
        for dispatch in target.choose(problem, variants[problem]).dispatches(product, target):
            dispatch.problem = problem
            yield dispatch

    if projection.routes and projection.matrices[0] in target.host.caches:
        if projection.router:
            yield from lower_topk(next(n for n in projection.nodes if n.op in TOPKS), target)
        routes, projection = projection.routes, replace(projection, router=None)
        target = yield from fetch_experts(projection, routes, target)
    else:
        target = yield from fetch_matrices(projection, target)
    if projection.routes and not _lie_alike(projection.matrices, target):
        count = target.elements(projection.result)
        gate, up = Temp(4 * count), Temp(4 * count)
        for part, result in enumerate((gate, up)):
            alone = replace(
                projection,
                matrices=projection.matrices[part:][:1],
                biases=projection.biases[part:][:1],
                epilogue=Epilogue.PLAIN,
            )
            for product in products_of(alone, target, result):
                yield from multiply(product)
        bindings = {"a": gate, "b": up, "result": target.operand(projection.result)}
        yield elementwise(projection.nodes[-1], target, bindings, count, count, count)
        return
    for product in products_of(projection, target):
        yield from multiply(product)


def _lie_alike(stacks: Sequence[str], target: Target) -> bool:
    """Whether one kernel can read them together."""
    layouts = {
        (target.buffers[name].type.is_quantised, *(rows for _, _, rows in target.slices(name)))
        for name in stacks
    }
    return (
        len(layouts) == 1 and len({target.buffers[name].type for name in stacks} & GRID_TYPES) < 2
    )


def _variants(product: Product, target: Target) -> list[_Way]:
    if product.routing:
        return [*expert_variants(product, target)]
    ways: list[_Way] = []
    if product.tokens >= _FEWEST_FOR_TILES:
        ways += fragment_variants(product, target) or matmul_variants(product, target)
    competes = product.tokens <= _MOST_FOR_MATVEC
    if not (ways or competes):
        ways += plain_variants(product, target)
        competes = product.tokens <= _MOST_FOR_PLAIN_MATVEC or sum(product.rows) <= _SMALL_ROWS
        competes |= target.device.kind == "software"
    if competes or not ways:
        ways[:0] = matvec_variants(product, target)
    return list(dict.fromkeys(ways))
