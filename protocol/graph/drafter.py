"""A drafter: the nodes of a graph that guess further tokens, such as a model's MTP block.

It reads the model's hidden state for each token, and the token that came next. A worker runs it
after the other nodes, and then again on its own guess and its own state, for each further guess.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lahar.protocol.graph.buffers import Buffer, BufferKind, Shape
from lahar.protocol.graph.nodes import Node, OpType
from lahar.protocol.graph.rules import F32, I32, Params, Signature, flops, is_per_token, require
from lahar.protocol.graph.tensor_types import TensorType

MAX_DRAFTED = 7


def _draft_tokens(_: Params, sampled: Buffer, hidden: Buffer) -> Shape:
    require(sampled.shape == ("sampled",), f"{sampled} must be shaped ('sampled',)")
    is_per_token(hidden)
    return ("tokens",)


def _draft_loop(_: Params, logits: Buffer, hidden: Buffer) -> Shape:
    for each in (logits, hidden):
        require(len(each.shape) == 2 and each.axis == "sampled", f"{each} must have sampled rows")
    return ("sampled", MAX_DRAFTED)


DRAFTER_SIGNATURES = {
    OpType.DRAFT_TOKENS: Signature(
        {"sampled": I32, "hidden": F32}, _draft_tokens, flops(0), result_type=TensorType.I32
    ),
    OpType.DRAFT_LOOP: Signature(
        {"logits": F32, "hidden": F32}, _draft_loop, flops(1), result_type=TensorType.I32
    ),
}


class Drafter(NamedTuple):
    start: Node
    """Its `draft_tokens`."""
    body: Sequence[Node]
    end: Node
    """Its `draft_loop`."""


def without_drafter(nodes: Sequence[Node]) -> tuple[Sequence[Node], Drafter | None]:
    """`nodes` are in order. A drafter is all that follows from the hidden state that it reads."""
    if not (start := next((node for node in nodes if node.op is OpType.DRAFT_TOKENS), None)):
        return nodes, None
    reached, own, others = {start.inputs[1]}, [], []
    for node in nodes:
        if reached.isdisjoint(node.inputs):
            others.append(node)
        else:
            reached.update(node.outputs)
            own.append(node)
    return others, Drafter(start, [node for node in own[:-1] if node is not start], own[-1])


def check_drafter(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    if not (marks := [node for node in nodes if node.op in DRAFTER_SIGNATURES]):
        return
    others, drafter = without_drafter(nodes)
    is_paired = drafter and marks == [drafter.start, drafter.end] and marks[0].op != marks[1].op
    require(bool(is_paired), "a drafter begins with one draft_tokens, and ends with one draft_loop")
    assert drafter
    sampled, hidden = drafter.start.inputs
    is_drawn = any(node.op is OpType.SAMPLE and node.outputs == (sampled,) for node in others)
    require(is_drawn, f"{drafter.start} must read the result of the sample node")
    fits = buffers[drafter.end.inputs[1]].width == buffers[hidden].width
    require(fits, f"{drafter.end} must take a hidden state as wide as {hidden!r}")
    known = {hidden, *drafter.start.outputs, *(node.outputs[0] for node in drafter.body)}
    for node in (*drafter.body, drafter.end):
        for buffer in (buffers[name] for name in node.inputs):
            is_own = buffer.name in known or buffer.kind in (BufferKind.WEIGHT, BufferKind.STATE)
            is_paged = not (buffer.is_recurrent or buffer.window)
            require(is_own and is_paged, f"{node} is in a drafter, and so cannot read {buffer}")
    places = {(node.domain, node.layer_index) for node in (*marks, *drafter.body)}
    require(len(places) == 1, "a drafter's nodes must all have one domain and one layer")
