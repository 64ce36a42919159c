"""The nodes around a norm or a rotation that one kernel can do together, best match first."""

from collections.abc import Iterator, Mapping, Sequence

from lahar.protocol.graph import Node, OpType
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dataflow import Dataflow
from lahar.worker.kernels.groups import Group, HeadChain, Heads, HeadStep, Norm
from lahar.worker.kernels.matrix_patterns import is_bias

_STEPS = {
    OpType.ADD: HeadStep.BIAS,
    OpType.RMS_NORM_MUL: HeadStep.NORM,
    OpType.ROPE: HeadStep.ROPE,
    OpType.KV_CACHE_WRITE: HeadStep.CACHE,
}
_LONGEST_NORMED_HEAD = 1024
_MOST_CHAINS = 3


def heads_at(node: Node, flow: Dataflow) -> Iterator[Heads]:
    """A bias, a norm, RoPE and a write, in that order. It ends with one of the last two."""
    chain: list[Node] = []
    settings: dict[str, int | float | str | None] = {}
    found, link = [], node if node.op in _STEPS else None
    while link and (own := _settings(link, flow)) is not None and _agree(settings, own):
        chain, settings = [*chain, link], settings | own
        if _STEPS[link.op] >= HeadStep.ROPE:
            found.append(Heads(chain, [_chain(chain)], settings))
        link = flow.sole_reader(
            link, *(op for op, step in _STEPS.items() if step > _STEPS[link.op])
        )
        link = link if link and link.inputs[0] == chain[-1].outputs[0] else None
    yield from reversed(found)


def merged(wave: Sequence[Group]) -> list[Group]:
    """With its chains together, where they can share a dispatch."""
    groups: list[Group] = [group for group in wave if not isinstance(group, Heads)]
    joined: list[Heads] = []
    for new in (group for group in wave if isinstance(group, Heads)):
        last = joined[-1] if joined else None
        if last and len(last.chains) < _MOST_CHAINS and _agree(last.settings, new.settings):
            chains, settings = [*last.chains, *new.chains], last.settings | new.settings
            joined[-1] = Heads([*last.nodes, *new.nodes], chains, settings)
        else:
            joined.append(new)
    return [*joined, *groups]


def norms_at(norm: Node, flow: Dataflow) -> Iterator[Norm]:
    if norm.op is not OpType.RMS_NORM_MUL:
        return
    found = [Norm([norm])]
    if ending := flow.sole_reader(norm, OpType.ADD, OpType.SWIGLU, OpType.GEGLU):
        extra = flow.other_operand(ending, norm)
        is_in_place = ending.op is OpType.ADD or ending.inputs[0] == extra.name
        if is_in_place and extra.shape == flow.result(norm).shape:
            found.append(Norm([norm, ending], extra.name))
    last = found[-1]
    mul = flow.sole_reader(last.nodes[-1], OpType.MUL)
    if mul and flow.buffers[mul.inputs[1]].shape == (1,):
        found.append(Norm([*last.nodes, mul], last.extra, mul.inputs[1]))
    yield from reversed(found)


def _settings(node: Node, flow: Dataflow) -> dict[str, int | float | str | None] | None:
    """None if the kernel cannot do this node."""
    x, other = (flow.buffers[name] for name in node.inputs)
    params = params_of(node)
    if x.shape != ("tokens", x.width) or x.width % 2:
        return None
    match node.op:
        case OpType.ADD:
            return {} if is_bias(node, flow) else None
        case OpType.RMS_NORM_MUL:
            head_dim = int(params["head_dim"]) or other.width
            fits = head_dim % 2 == 0 and head_dim <= _LONGEST_NORMED_HEAD
            return (
                {"head_dim": head_dim, "normed": other.width, "eps": params["eps"]}
                if fits
                else None
            )
        case OpType.ROPE:
            head_dim = int(params["head_dim"]) or 2 * other.width
            return {**params, "head_dim": head_dim, "frequencies": other.name}
    return {"window": other.window}


def _agree(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return all(one[name] == other[name] for name in one.keys() & other.keys())


def _chain(nodes: Sequence[Node]) -> HeadChain:
    operands = {_STEPS[node.op]: node.inputs[1] for node in nodes}
    bias, gain = operands.get(HeadStep.BIAS), operands.get(HeadStep.NORM)
    return HeadChain(nodes[0].inputs[0], nodes[-1].outputs[0], HeadStep(sum(operands)), bias, gain)
