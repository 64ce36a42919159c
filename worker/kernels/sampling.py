"""The ops that turn logits into tokens and log-probabilities."""

from collections.abc import Callable, Iterator, Mapping

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, ceil_div, kernel
from lahar.worker.kernels.simple import bind

_STEERED_SPAN = 1024
_LOGITS_A_THREAD = 16


def _per_row(
    name: str, logits: Buffer, target: Target, bindings: Mapping[str, Operand], **constants: int
) -> Dispatch:
    threads, rows = target.threads(1024), target.rows(logits.name)
    return Dispatch(
        kernel(name, threads, VOCABULARY=logits.width, **constants), bindings, (rows, 1, 1)
    )


def _steer(logits: Buffer, source: Operand, target: Target) -> Dispatch:
    rows, result = target.rows(logits.name), Temp(logits.nbytes(target.shape.extents))
    bindings = {"logits": source, "table": target.table("steering"), "feed": target.feed}
    if target.shape.has_masks:
        target.masks = target.masks or Temp(rows * ceil_div(logits.width, 32) * 4)
        bindings["masks"] = target.masks
    return Dispatch(
        kernel("steer", target.threads(256), VOCABULARY=logits.width, SPAN=_STEERED_SPAN),
        bindings | {"result": result},
        (ceil_div(logits.width, _STEERED_SPAN), rows, 1),
    )


def _sample(node: Node, target: Target) -> Iterator[Dispatch]:
    logits = target.buffers[node.inputs[0]]
    source = target.operand(logits.name)
    if target.shape.steering:
        yield (steering := _steer(logits, source, target))
        source = steering.bindings["result"]
    threads, rows = target.threads(256), target.rows(logits.name)
    bindings, listed = {"logits": source, "rows": target.table("rows")}, logits.width
    if (spans := ceil_div(listed, span := threads * _LOGITS_A_THREAD)) > 1:
        listed = 2 * spans
        bindings["shortlist"] = Temp(4 * rows * listed)
        shortlist = kernel("shortlist", threads, VOCABULARY=logits.width, SPAN=span)
        yield Dispatch(shortlist, bindings, (rows, spans, 1))
    results = {"result": target.operand(node.outputs[0]), "feed": target.feed}
    yield _per_row("sample", logits, target, bindings | results, LISTED=listed)


def _top_logprobs(node: Node, target: Target) -> Iterator[Dispatch]:
    logits, count = target.buffers[node.inputs[0]], int(params_of(node)["count"])
    bindings = bind(node, target, "logits", "chosen", "result")
    yield _per_row("top_logprobs", logits, target, bindings, COUNT=count)


SAMPLING_OPS: Mapping[OpType, Callable[[Node, Target], Iterator[Dispatch]]] = {
    OpType.SAMPLE: _sample,
    OpType.TOP_LOGPROBS: _top_logprobs,
}
