"""Nodes to dispatches."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from lahar.protocol.graph import Node, OpType
from lahar.worker.kernels.attention import ATTENTION_OPS
from lahar.worker.kernels.custom import lower_custom
from lahar.worker.kernels.dispatch import Dispatch, Target, Temp
from lahar.worker.kernels.experts import Direct, Seated, expert_variants, lower_topk
from lahar.worker.kernels.fragments import Fragments, fragment_variants
from lahar.worker.kernels.fusion import fuse
from lahar.worker.kernels.heads import in_two
from lahar.worker.kernels.matmul import Matmul, matmul_variants
from lahar.worker.kernels.matvec import Matvec, matvec_variants
from lahar.worker.kernels.products import Product, products_of
from lahar.worker.kernels.projection import Epilogue, Projection
from lahar.worker.kernels.simple import SIMPLE_OPS, elementwise

_Way: TypeAlias = Matvec | Matmul | Fragments | Direct | Seated

# Between these token counts, only a measurement tells which kind of kernel is faster.
_FEWEST_FOR_TILES = 4
_MOST_FOR_MATVEC = 8

_LOWERINGS = {
    **SIMPLE_OPS,
    **ATTENTION_OPS,
    OpType.SOFTMAX_TOPK: lower_topk,
    OpType.CUSTOM: lower_custom,
}


def lower(nodes: Sequence[Node], exported: Collection[str], target: Target) -> list[Dispatch]:
    """Nodes with no rows in this shape of step are left out."""
    active = [node for node in nodes if target.rows(node.outputs[0])]
    variants: dict[str, list[_Way]] = {}
    dispatches = []
    for group in fuse(active, target.buffers, exported, lambda found: _fits(found, target)):
        if isinstance(group, Projection):
            covered, lowered = group.nodes, list(_lower_projection(group, target, variants))
        else:
            covered, lowered = [group], list(_LOWERINGS[group.op](group, target))
        for dispatch in lowered:
            dispatch.nodes = covered
        lowered[0].waits = any(node.depends_on for node in covered)
        dispatches += lowered
    return dispatches


def _fits(projection: Projection, target: Target) -> bool:
    """Whether this device can merge the matrices. Stacks that it cannot are lowered apart."""
    matrices = projection.matrices
    if len(matrices) == 1 or projection.routes:
        return True
    side_by_side = 4 * target.rows(projection.x) * sum(map(target.rows, matrices))
    return (
        len({target.buffers[name].type.is_quantised for name in matrices}) == 1
        and all(len(target.slices(name)) == 1 for name in matrices)
        and not (projection.heads and side_by_side > target.device.max_binding_bytes)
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

    if projection.routes and not _lie_alike(projection.matrices, target):
        count = target.elements(projection.result)
        gate, up = Temp(4 * count), Temp(4 * count)
        for stack, result in zip(projection.matrices, (gate, up), strict=True):
            alone = replace(projection, matrices=[stack], epilogue=Epilogue.PLAIN)
            for product in products_of(alone, target, result):
                yield from multiply(product)
        bindings = {"a": gate, "b": up, "result": target.operand(projection.result)}
        yield elementwise(OpType.SWIGLU, target, bindings, count, count, count)
        return
    for product in products_of(projection, target):
        if projection.heads:
            stacked, heads = in_two(product, projection.heads, target)
            yield from (*multiply(stacked), heads)
        else:
            yield from multiply(product)


def _lie_alike(stacks: Sequence[str], target: Target) -> bool:
    """Whether one kernel can read them together."""
    layouts = {
        (target.buffers[name].type.is_quantised, *(rows for _, _, rows in target.slices(name)))
        for name in stacks
    }
    return len(layouts) == 1


def _variants(product: Product, target: Target) -> list[_Way]:
    if product.routing:
        return [*expert_variants(product, target)]
    ways: list[_Way] = []
    if product.tokens >= _FEWEST_FOR_TILES:
        ways += fragment_variants(product, target) or matmul_variants(product, target)
    if not ways or product.tokens <= _MOST_FOR_MATVEC:
        ways[:0] = matvec_variants(product, target)
    return list(dict.fromkeys(ways))
