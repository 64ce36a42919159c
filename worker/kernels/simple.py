"""The ops that are one kernel with no variants."""

from collections.abc import Callable, Iterator, Mapping

from lahar.protocol.graph import BufferKind, ExecDomain, Node, OpType
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, ceil_div, kernel, long_x
from lahar.worker.kernels.groups import Norm, activation_of
from lahar.worker.kernels.matrices import type_constants

_UNGATED = (OpType.COPY, OpType.ADD, OpType.MUL, OpType.SIGMOID_MUL, OpType.SOFT_CAP)
_GATED = (OpType.SWIGLU, OpType.GEGLU)


def bind(node: Node, target: Target, *bindings: str) -> dict[str, Operand]:
    """The node's inputs and then its output, under these names."""
    return dict(zip(bindings, map(target.operand, node.inputs + node.outputs), strict=False))


def per_element(
    name: str,
    target: Target,
    bindings: Mapping[str, Operand],
    push: Mapping[str, float],
    constants: Mapping[str, int] | None = None,
    label: str | None = None,
) -> Dispatch:
    threads = target.threads(256)
    groups = long_x(ceil_div(int(push["count"]), threads))
    return Dispatch(kernel(name, threads, **constants or {}), bindings, groups, push, label)


def _elementwise(node: Node, target: Target) -> Iterator[Dispatch]:
    if node.domain is ExecDomain.GPU_TRANSFER:
        yield Dispatch(None, bind(node, target, "source", "result"))
        return
    bindings = bind(node, target, *"ab"[: len(node.inputs)], "result")
    counts = map(target.elements, (node.inputs[0], node.inputs[-1], node.outputs[0]))
    yield elementwise(node, target, bindings, *counts)


def elementwise(
    node: Node,
    target: Target,
    bindings: Mapping[str, Operand],
    a_count: int,
    b_count: int,
    count: int,
) -> Dispatch:
    """The node's op, which for `moe_gate` is its activation."""
    cap = float(params_of(node).get("cap", 0))
    push = {"count": count, "b_count": b_count, "a_spread": count // a_count, "cap": cap}
    if node.op in _UNGATED:
        constants = {"OP": _UNGATED.index(node.op)}
    else:
        constants = {"OP": len(_UNGATED), **activation_of(node)}
    return per_element("elementwise", target, bindings, push, constants, node.op)


def lower_norm(norm: Norm, target: Target) -> Iterator[Dispatch]:
    (x, gain), params = norm.nodes[0].inputs, params_of(norm.nodes[0])
    width = int(params["head_dim"]) or target.elements(gain)
    rows = target.elements(x) // width
    constants = {"WIDTH": width, "NORMED": target.elements(gain), "SCALED": bool(norm.factor)}
    if norm.extra:
        is_gated = norm.nodes[1].op in _GATED
        constants |= {"ENDING": 1 + is_gated, **(activation_of(norm.nodes[1]) if is_gated else {})}
    names = {"x": x, "gain": gain, "extra": norm.extra, "factor": norm.factor}
    yield Dispatch(
        kernel("rms_norm", target.threads(min(ceil_div(width, 4), 1024)), **constants),
        target.operands(names | {"result": norm.nodes[-1].outputs[0]}),
        long_x(rows),
        {"rows": rows, "eps": float(params["eps"])},
    )


def _softmax(node: Node, target: Target) -> Iterator[Dispatch]:
    width, rows = target.buffers[node.inputs[0]].width, target.rows(node.inputs[0])
    yield Dispatch(
        kernel("softmax", target.threads(256 if width > 256 else 32)),
        bind(node, target, "x", "result"),
        long_x(rows),
        {"rows": rows, "width": width},
    )


def _sizes(name: str, target: Target) -> dict[str, int]:
    return {"count": target.elements(name), "width": target.buffers[name].width}


def _slice(node: Node, target: Target) -> Iterator[Dispatch]:
    place = {
        "x_width": target.buffers[node.inputs[0]].width,
        "start": int(params_of(node)["start"]),
    }
    push = _sizes(node.outputs[0], target) | place
    yield per_element("slice", target, bind(node, target, "x", "result"), push)


def _select_rows(node: Node, target: Target) -> Iterator[Dispatch]:
    bindings = bind(node, target, "x", "result") | {"rows": target.table("rows")}
    yield per_element("select_rows", target, bindings, _sizes(node.outputs[0], target))


def _embed(node: Node, target: Target) -> Iterator[Dispatch]:
    ids, table = (target.buffers[name] for name in node.inputs)
    result, scale = node.outputs[0], float(params_of(node)["scale"])
    bindings = {"ids": target.operand(ids.name), "result": target.operand(result)}
    sizes = {"count": target.elements(result), "table_rows": target.rows(table.name)}
    for part, first_row, rows in target.slices(table.name):
        yield per_element(
            "embed",
            target,
            bindings | {"matrix0": part, "feed": target.feed} | target.grid([table.type]),
            {**sizes, "first_row": first_row, "rows": rows, "scale": scale},
            {"COLUMNS": table.width, "FED": ids.kind is BufferKind.INPUT}
            | type_constants([table.type]),
        )


SIMPLE_OPS: Mapping[OpType, Callable[[Node, Target], Iterator[Dispatch]]] = {
    **dict.fromkeys(_UNGATED + _GATED, _elementwise),
    OpType.SOFTMAX: _softmax,
    OpType.SLICE: _slice,
    OpType.SELECT_ROWS: _select_rows,
    OpType.EMBED: _embed,
}
