"""The nodes that a matrix kernel can do together. Each function yields its best match first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import Any

from lahar.protocol.graph import Node, OpType, TensorType
from lahar.protocol.graph.general_signatures import FUNCTIONS, ON_FLOATS
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dataflow import MATMULS, Dataflow
from lahar.worker.kernels.groups import Epilogue, Projection, Router, activation_of
from lahar.worker.kernels.matrices import TILE_ROWS

TOPKS = (OpType.SOFTMAX_TOPK, OpType.SIGMOID_TOPK)

_HEAD_OPS = (OpType.RMS_NORM_MUL, OpType.ROPE, OpType.KV_CACHE_WRITE)


def projections_at(node: Node, flow: Dataflow) -> Iterator[Projection]:
    if node.op in MATMULS:
        yield from _qkv(node, flow)
        yield from _with_ending(node, flow)
        yield from _stacked(node, flow)
        yield _plain(node)
    elif node.op is OpType.MOE_GATE:
        yield _experts(node)
    elif node.op in TOPKS:
        yield from _picked_experts(node, flow)
    elif node.op is OpType.MOE_GATHER:
        x, routes, down, *bias = node.inputs
        plain = Projection([node], x, [down], node.outputs[0], biases=bias, routes=routes)
        yield from _with_residual(plain := replace(plain, gathers=True), flow)
        yield plain


def _plain(matmul: Node) -> Projection:
    return Projection([matmul], matmul.inputs[0], matmul.inputs[1:], matmul.outputs[0])


def _experts(gate: Node) -> Projection:
    x, routes, *weights = gate.inputs
    gated = Projection([gate], x, weights[:2], gate.outputs[0], Epilogue.GATED)
    return replace(gated, options=activation_of(gate), biases=weights[2:], routes=routes)


def _picked_experts(topk: Node, flow: Dataflow) -> Iterator[Projection]:
    experts = flow.buffers[topk.inputs[0]].width
    for gate in flow.readers(topk):
        is_routed = gate.op is OpType.MOE_GATE and gate.inputs[1] == topk.outputs[0]
        if is_routed and flow.buffers[gate.inputs[2]].shape[0] == experts:
            yield replace(_experts(gate), nodes=[topk, gate], router=Router.of(topk))
            return


def _with_ending(matmul: Node, flow: Dataflow) -> Iterator[Projection]:
    """A gate, or else any of a bias, a share, and a residual or an activation."""
    if gated := flow.sole_reader(matmul, OpType.SWIGLU, OpType.GEGLU):
        pair = {each.outputs[0]: each for each in (matmul, *flow.siblings(matmul))}
        gate, up = map(pair.get, gated.inputs)
        is_private = gate and up and all(flow.sole_reader(each, gated.op) for each in (gate, up))
        if gate and up and is_private and flow.result(gate).shape == flow.result(up).shape:
            nodes = [*sorted((gate, up), key=lambda node: node.id), gated]
            found = Projection(
                nodes, gate.inputs[0], [gate.inputs[1], up.inputs[1]], gated.outputs[0]
            )
            yield replace(found, epilogue=Epilogue.GATED, options=activation_of(gated))
    found, shorter = _plain(matmul), []
    add = flow.sole_reader(matmul, OpType.ADD)
    # A bias before a rotation goes with that, so that the matrices can be stacked.
    if add and is_bias(add, flow) and add.inputs[0] == found.result:
        if flow.sole_reader(add, *_HEAD_OPS):
            return
        shorter.append(found := _extended(found, add, biases=add.inputs[1:]))
    share = flow.sole_reader(found.nodes[-1], OpType.SIGMOID_MUL)
    if share and share.inputs[1] == found.result and flow.buffers[share.inputs[0]].shape[-1] == 1:
        shorter.append(found := _extended(found, share, shares=share.inputs[0]))
    yield from _with_residual(found, flow)
    last = flow.sole_reader(found.nodes[-1], OpType.ELEMENTWISE)
    if last and (function := params_of(last)["function"]) in ON_FLOATS:
        yield _extended(found, last, options={"FUNCTION": FUNCTIONS.index(function)})
    yield from reversed(shorter)


def is_bias(add: Node, flow: Dataflow) -> bool:
    x, bias = (flow.buffers[name] for name in add.inputs)
    return len(x.shape) > 1 and bias.shape == (x.width,)


def _extended(found: Projection, node: Node, **changes: Any) -> Projection:
    return replace(found, nodes=[*found.nodes, node], result=node.outputs[0], **changes)


def _with_residual(found: Projection, flow: Dataflow) -> Iterator[Projection]:
    if add := flow.sole_reader(last := found.nodes[-1], OpType.ADD):
        other = flow.other_operand(add, last)
        if other.shape == flow.result(last).shape:
            yield _extended(found, add, epilogue=Epilogue.RESIDUAL, extra=other.name)


def _stacked(matmul: Node, flow: Dataflow) -> Iterator[Projection]:
    def kind(node: Node) -> tuple[bool, bool]:
        """A matrix that fills no whole tile would keep the others off the fast kernels."""
        matrix = flow.buffers[node.inputs[1]]
        fills_tiles = matrix.type is not TensorType.F32 and not matrix.rows({}) % TILE_ROWS
        return matrix.type.is_quantised, fills_tiles

    others = [
        each
        for each in flow.siblings(matmul)
        if kind(each) == kind(matmul) and not any(_with_ending(each, flow))
    ]
    for some in (*combinations(others, 2), *combinations(others, 1)):
        nodes = [matmul, *some]
        yield replace(
            _plain(matmul),
            nodes=nodes,
            matrices=[node.inputs[1] for node in nodes],
            epilogue=Epilogue.STACKED,
            further_results=[node.outputs[0] for node in some],
        )


def _qkv(matmul: Node, flow: Dataflow) -> Iterator[Projection]:
    """Two matrices that are rotated alike and in full, and a third as wide as the second."""
    family = sorted([matmul, *flow.siblings(matmul)], key=lambda node: node.id)
    ropes = {n.id: rope for n in family if (rope := _whole_rope(n, flow))}
    uncached = []
    for q, k in permutations([node for node in family if node.id in ropes], 2):
        q_rope, k_rope = ropes[q.id], ropes[k.id]
        if (q_rope.inputs[1], params_of(q_rope)) != (k_rope.inputs[1], params_of(k_rope)):
            continue
        for v in (node for node in family if node.id not in ropes):
            if matmul.id not in (q.id, k.id, v.id) or flow.result(v).shape != flow.result(k).shape:
                continue
            found = Projection(
                [q, k, v, q_rope, k_rope],
                q.inputs[0],
                [node.inputs[1] for node in (q, k, v)],
                q_rope.outputs[0],
                Epilogue.QKV,
                q_rope.inputs[1],
                options={"HALVES": params_of(q_rope)["style"] == "halves"},
                further_results=[k_rope.outputs[0], v.outputs[0]],
            )
            if writes := _cache_writes([k_rope, v], flow):
                caches = [write.outputs[0] for write in writes]
                yield replace(found, nodes=[*found.nodes, *writes], further_results=caches)
            uncached.append(found)
    yield from uncached


def _whole_rope(matmul: Node, flow: Dataflow) -> Node | None:
    if not (rope := flow.sole_reader(matmul, OpType.ROPE)) or rope.inputs[0] != matmul.outputs[0]:
        return None
    params, turned = params_of(rope), 2 * flow.buffers[rope.inputs[1]].width
    return rope if params["head_dim"] in (0, turned) and params["scale"] == 1 else None


def _cache_writes(sources: Sequence[Node], flow: Dataflow) -> list[Node]:
    """One for each, to caches that differ and have the same pages, or none at all."""
    writes = [w for node in sources if (w := flow.sole_reader(node, OpType.KV_CACHE_WRITE))]
    caches = {flow.result(write) for write in writes}
    is_alike = len(caches) == len(sources) and len({cache.window for cache in caches}) == 1
    return writes if is_alike else []
