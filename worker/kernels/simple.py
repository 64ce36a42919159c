"""The ops that are one kernel with no variants."""

from collections.abc import Callable, Iterator, Mapping

from lahar.protocol.graph import Buffer, BufferKind, ExecDomain, Node, OpType
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, ceil_div, kernel, long_x
from lahar.worker.kernels.matrices import TYPE_CODES

_ELEMENTWISE = (OpType.COPY, OpType.ADD, OpType.SWIGLU, OpType.GEGLU, OpType.SIGMOID_MUL)


def _bind(node: Node, target: Target, *bindings: str) -> dict[str, Operand]:
    """The node's inputs and then its output, under these names."""
    return dict(zip(bindings, map(target.operand, node.inputs + node.outputs), strict=False))


def per_element(
    name: str,
    target: Target,
    bindings: Mapping[str, Operand],
    push: Mapping[str, float],
    label: str | None = None,
    **constants: int,
) -> Dispatch:
    threads = target.threads(256)
    groups = long_x(ceil_div(int(push["count"]), threads))
    return Dispatch(kernel(name, threads, **constants), bindings, groups, push, label)


def _elementwise(node: Node, target: Target) -> Iterator[Dispatch]:
    if node.domain is ExecDomain.GPU_TRANSFER:
        yield Dispatch(None, _bind(node, target, "source", "result"))
        return
    bindings = _bind(node, target, *"ab"[: len(node.inputs)], "result")
    counts = map(target.elements, (node.inputs[0], node.inputs[-1], node.outputs[0]))
    yield elementwise(node.op, target, bindings, *counts)


def elementwise(
    op: OpType,
    target: Target,
    bindings: Mapping[str, Operand],
    a_count: int,
    b_count: int,
    count: int,
) -> Dispatch:
    push = {"count": count, "b_count": b_count, "a_spread": count // a_count}
    return per_element("elementwise", target, bindings, push, op, OP=_ELEMENTWISE.index(op))


def _rowwise(node: Node, target: Target) -> Iterator[Dispatch]:
    is_norm = node.op is OpType.RMS_NORM_MUL
    width = target.buffers[node.inputs[-1]].width
    rows = target.elements(node.inputs[0]) // width
    yield Dispatch(
        kernel("rms_norm" if is_norm else "softmax", target.threads(256 if width > 256 else 32)),
        _bind(node, target, "x", *["gain"] * is_norm, "result"),
        long_x(rows),
        {"rows": rows, "width": width, "eps": float(params_of(node).get("eps", 0))},
    )


def _sizes(name: str, target: Target) -> dict[str, int]:
    return {"count": target.elements(name), "width": target.buffers[name].width}


def _rope(node: Node, target: Target) -> Iterator[Dispatch]:
    x, frequencies = node.inputs
    yield per_element(
        "rope",
        target,
        _bind(node, target, "x", "frequencies", "result") | {"tokens": target.table("tokens")},
        _sizes(x, target) | {"count": target.elements(x) // 2},
        HEAD_DIM=2 * target.elements(frequencies),
        HALVES=params_of(node)["style"] == "halves",
    )


def _kv_write(node: Node, target: Target) -> Iterator[Dispatch]:
    bindings = _bind(node, target, "x", "cache") | {"tokens": target.table("tokens")}
    yield per_element("kv_write", target, bindings, _sizes(node.inputs[0], target))


def _select_rows(node: Node, target: Target) -> Iterator[Dispatch]:
    bindings = _bind(node, target, "x", "result") | {"rows": target.table("rows")}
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
            bindings | {"matrix0": part, "feed": target.feed},
            {**sizes, "first_row": first_row, "rows": rows, "scale": scale},
            COLUMNS=table.width,
            TYPE0=TYPE_CODES[table.type],
            FED=ids.kind is BufferKind.INPUT,
        )


def _per_row(
    name: str, logits: Buffer, target: Target, bindings: Mapping[str, Operand], **constants: int
) -> Dispatch:
    threads, rows = target.threads(1024), target.rows(logits.name)
    return Dispatch(
        kernel(name, threads, VOCABULARY=logits.width, **constants), bindings, (rows, 1, 1)
    )


def _sample(node: Node, target: Target) -> Iterator[Dispatch]:
    logits = target.buffers[node.inputs[0]]
    bindings = _bind(node, target, "logits", "result")
    if target.shape.steering:
        steered = Temp(logits.nbytes(target.shape.extents))
        yield _per_row(
            "steer",
            logits,
            target,
            bindings | {"table": target.table("steering"), "result": steered},
        )
        bindings["logits"] = steered
    yield _per_row(
        "sample", logits, target, bindings | {"rows": target.table("rows"), "feed": target.feed}
    )


def _top_logprobs(node: Node, target: Target) -> Iterator[Dispatch]:
    logits, count = target.buffers[node.inputs[0]], int(params_of(node)["count"])
    bindings = _bind(node, target, "logits", "chosen", "result")
    yield _per_row("top_logprobs", logits, target, bindings, COUNT=count)


SIMPLE_OPS: Mapping[OpType, Callable[[Node, Target], Iterator[Dispatch]]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    OpType.RMS_NORM_MUL: _rowwise,
    OpType.SOFTMAX: _rowwise,
    OpType.ROPE: _rope,
    OpType.KV_CACHE_WRITE: _kv_write,
    OpType.SELECT_ROWS: _select_rows,
    OpType.EMBED: _embed,
    OpType.SAMPLE: _sample,
    OpType.TOP_LOGPROBS: _top_logprobs,
}
