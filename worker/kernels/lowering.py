"""Nodes to dispatches."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from lahar.protocol.graph import Node, OpType
from lahar.worker.kernels.attention import ATTENTION_OPS
from lahar.worker.kernels.custom import lower_custom
from lahar.worker.kernels.dispatch import Dispatch, Target
from lahar.worker.kernels.fragments import Fragments, fragment_variants
from lahar.worker.kernels.fusion import Projection, fuse
from lahar.worker.kernels.matmul import Matmul, matmul_variants
from lahar.worker.kernels.matvec import Matvec, matvec_variants
from lahar.worker.kernels.products import Product, products_of
from lahar.worker.kernels.simple import SIMPLE_OPS

_Way: TypeAlias = Matvec | Matmul | Fragments

# Between these token counts, only a measurement tells which kind of kernel is faster.
_FEWEST_FOR_TILES = 4
_MOST_FOR_MATVEC = 8

_LOWERINGS = {**SIMPLE_OPS, **ATTENTION_OPS, OpType.CUSTOM: lower_custom}


def lower(nodes: Sequence[Node], exported: Collection[str], target: Target) -> list[Dispatch]:
    """Nodes with no rows in this shape of step are left out."""
    active = [node for node in nodes if target.rows(node.outputs[0])]
    variants: dict[str, list[_Way]] = {}
    dispatches = []
    for group in fuse(active, target.buffers, exported, lambda name: len(target.slices(name)) > 1):
        if isinstance(group, Projection):
            covered, lowered = group.nodes, list(_lower_projection(group, target, variants))
        else:
            covered, lowered = [group], list(_LOWERINGS[group.op](group, target))
        for dispatch in lowered:
            dispatch.nodes = covered
        lowered[0].waits = any(node.depends_on for node in covered)
        dispatches += lowered
    return dispatches


def _lower_projection(
    projection: Projection, target: Target, variants: dict[str, list[_Way]]
) -> Iterator[Dispatch]:
    for product in products_of(projection, target):
        problem = product.problem
        if problem not in variants:
            variants[problem] = _variants(product, target)
        for dispatch in target.choose(problem, variants[problem]).dispatches(product, target):
            dispatch.problem = problem
            yield dispatch


def _variants(product: Product, target: Target) -> list[_Way]:
    ways: list[_Way] = []
    if product.tokens >= _FEWEST_FOR_TILES:
        ways += fragment_variants(product, target) or matmul_variants(product, target)
    if not ways or product.tokens <= _MOST_FOR_MATVEC:
        ways[:0] = matvec_variants(product, target)
    return list(dict.fromkeys(ways))
