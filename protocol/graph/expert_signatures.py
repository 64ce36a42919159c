"""The signatures of the ops that make a mixture of experts.

A route is a pair of an expert's number and its weight. A stack is one matrix for each expert.
"""

from collections.abc import Mapping

from lahar.protocol.graph.buffers import Buffer, BufferKind, Shape
from lahar.protocol.graph.nodes import OpType
from lahar.protocol.graph.rules import F32, MATRIX, Params, Signature, flops, require

MAX_EXPERTS = 1024
MAX_ROUTES = 32


def _softmax_topk(params: Params, logits: Buffer) -> Shape:
    require(isinstance(logits.shape[-1], int), f"{logits} needs a fixed last dimension")
    require(logits.width <= MAX_EXPERTS, f"rows of {logits} can be at most {MAX_EXPERTS:,} long")
    count = int(params["count"])
    require(
        1 <= count <= min(MAX_ROUTES, logits.width),
        f"count is from 1 to {MAX_ROUTES}, and within a row",
    )
    require(params["over"] in ("chosen", "all"), "over is 'chosen' or 'all'")
    return (*logits.shape[:-1], count, 2)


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


def _gate(_: Params, x: Buffer, routes: Buffer, gate: Buffer, up: Buffer) -> Shape:
    count, rows = _count(routes), _rows_each(gate, x)
    require(gate.shape == up.shape, f"{gate} and {up} must have one shape")
    _rows_each(up, x)
    require(routes.shape[:-2] == x.shape[:-1], f"{routes} must have routes for each row of {x}")
    return (*x.shape[:-1], count, rows)


def _gather(_: Params, x: Buffer, routes: Buffer, down: Buffer) -> Shape:
    _count(routes)
    require(routes.shape[:-1] == x.shape[:-1], f"{x} must have a row for each route of {routes}")
    return (*x.shape[:-2], _rows_each(down, x))


EXPERT_SIGNATURES: Mapping[OpType, Signature] = {
    OpType.SOFTMAX_TOPK: Signature(
        {"logits": F32}, _softmax_topk, flops(5), {"count": 0, "over": "chosen"}
    ),
    OpType.MOE_GATE: Signature(
        {"x": F32, "routes": F32, "gate": MATRIX, "up": MATRIX},
        _gate,
        lambda _, x, routes, gate, up: 4 * _count(routes) * gate.shape[1],
    ),
    OpType.MOE_GATHER: Signature(
        {"x": F32, "routes": F32, "down": MATRIX},
        _gather,
        lambda _, x, routes, down: 2 * down.shape[1],
    ),
}
