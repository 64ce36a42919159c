"""The signatures of the ops that make a mixture of experts.

A route is a pair of an expert's number and its weight. A stack is one matrix for each expert.
"""

from collections.abc import Iterable, Mapping

from lahar.protocol.graph.buffers import Buffer, BufferKind, Shape
from lahar.protocol.graph.nodes import OpType
from lahar.protocol.graph.rules import (
    F32,
    MATRIX,
    Params,
    Signature,
    flops,
    is_in_range,
    is_one_of,
    is_vector,
    require,
)

MAX_EXPERTS = 1024
MAX_ROUTES = 32


def _routes(params: Params, logits: Buffer, *vectors: Buffer) -> Shape:
    require(isinstance(logits.shape[-1], int), f"{logits} needs a fixed last dimension")
    require(logits.width <= MAX_EXPERTS, f"rows of {logits} can be at most {MAX_EXPERTS:,} long")
    count = int(params["count"])
    require(
        1 <= count <= min(MAX_ROUTES, logits.width),
        f"count is from 1 to {MAX_ROUTES}, and within a row",
    )
    for vector in vectors:
        is_vector(vector, logits.width, "expert")
    return (*logits.shape[:-1], count, 2)


def _softmax_topk(params: Params, logits: Buffer, *vectors: Buffer) -> Shape:
    is_one_of(params, "over", "chosen", "all")
    return _routes(params, logits, *vectors)


def _sigmoid_topk(params: Params, logits: Buffer, *vectors: Buffer) -> Shape:
    shape = _routes(params, logits, *vectors)
    is_one_of(params, "renormalise", 0, 1)
    groups, active = int(params["groups"]), int(params["active_groups"])
    require(1 <= active <= groups, "active_groups is from 1 to groups")
    size, rest = divmod(logits.width, groups)
    fits = groups == 1 or (size >= 2 and not rest)
    require(fits, f"rows of {logits} must hold {groups} equal groups of two experts or more")
    require(int(params["count"]) <= active * size, "count is more than the active groups hold")
    return shape


def _count(routes: Buffer) -> int:
    fits = len(routes.shape) > 1 and routes.width == 2 and isinstance(routes.shape[-2], int)
    require(fits, f"{routes} must be shaped (..., count, 2); see softmax_topk")
    require(int(routes.shape[-2]) <= MAX_ROUTES, f"{routes} has more than {MAX_ROUTES} routes")
    return int(routes.shape[-2])


def _rows_each(stack: Buffer, x: Buffer) -> int:
    fits = stack.kind is BufferKind.WEIGHT and len(stack.shape) == 3
    require(fits, f"{stack} must be a weight shaped (experts, rows, columns)")
    require(int(stack.shape[0]) <= MAX_EXPERTS, f"{stack} has more than {MAX_EXPERTS:,} experts")
    require(x.shape[-1] == stack.width, f"rows of {x} and {stack} must be equally long")
    return int(stack.shape[1])


def _are_biases(stack: Buffer, biases: Iterable[Buffer]) -> None:
    for bias in biases:
        require(bias.shape == stack.shape[:2], f"{bias} must have an entry for each row of {stack}")


def _gate(
    params: Params, x: Buffer, routes: Buffer, gate: Buffer, up: Buffer, *biases: Buffer
) -> Shape:
    is_one_of(params, "activation", "swiglu", "geglu", "clamped_swiglu")
    is_in_range(params, "alpha", 0)
    is_in_range(params, "limit", 0)
    count, rows = _count(routes), _rows_each(gate, x)
    require(gate.shape == up.shape, f"{gate} and {up} must have one shape")
    _rows_each(up, x)
    _are_biases(gate, biases)
    require(routes.shape[:-2] == x.shape[:-1], f"{routes} must have routes for each row of {x}")
    return (*x.shape[:-1], count, rows)


def _gather(_: Params, x: Buffer, routes: Buffer, down: Buffer, *biases: Buffer) -> Shape:
    _count(routes)
    require(routes.shape[:-1] == x.shape[:-1], f"{x} must have a row for each route of {routes}")
    rows = _rows_each(down, x)
    _are_biases(down, biases)
    return (*x.shape[:-2], rows)


EXPERT_SIGNATURES: Mapping[OpType, Signature] = {
    OpType.SOFTMAX_TOPK: Signature(
        {"logits": F32, "scales": F32},
        _softmax_topk,
        flops(5),
        {"count": 0, "over": "chosen"},
        optional=1,
    ),
    OpType.SIGMOID_TOPK: Signature(
        {"logits": F32, "biases": F32, "scales": F32},
        _sigmoid_topk,
        flops(5),
        {"count": 0, "renormalise": 1, "groups": 1, "active_groups": 1},
        optional=1,
    ),
    OpType.MOE_GATE: Signature(
        {"x": F32, "routes": F32, "gate": MATRIX, "up": MATRIX, "gate_bias": F32, "up_bias": F32},
        _gate,
        lambda _, x, routes, gate, *rest: 4 * _count(routes) * gate.shape[1],
        {"activation": "swiglu", "alpha": 1.702, "limit": 7.0},
        optional=2,
    ),
    OpType.MOE_GATHER: Signature(
        {"x": F32, "routes": F32, "down": MATRIX, "bias": F32},
        _gather,
        lambda _, x, routes, down, *rest: 2 * down.shape[1],
        optional=1,
    ),
}
