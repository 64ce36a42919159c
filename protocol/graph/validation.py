"""The checks that a graph passes before any worker sees it."""

from collections.abc import Mapping, Sequence

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, BufferKind
from lahar.protocol.graph.custom import check_custom, check_total_size
from lahar.protocol.graph.dimensions import check_dimensions
from lahar.protocol.graph.drafter import check_drafter
from lahar.protocol.graph.nodes import ExecDomain, Node, OpType, Param
from lahar.protocol.graph.signatures import SIGNATURES, infer_result, params_of

_COMPUTED = (BufferKind.ACTIVATION, BufferKind.OUTPUT)


def check_runnable(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    check_total_size(nodes)
    for node in nodes:
        (_check_custom_node if node.op is OpType.CUSTOM else _check_node)(node, buffers)
    _check_producers(nodes, buffers)
    _check_state_has_one_home(nodes, buffers)
    _check_state_has_one_code(nodes, buffers)
    if sum(node.op is OpType.SAMPLE for node in nodes) > 1:
        raise GraphError("a graph can have only one sample node")
    check_drafter(nodes, buffers)
    check_dimensions(nodes, buffers)


def _check_custom_node(node: Node, buffers: Mapping[str, Buffer]) -> None:
    if len(node.outputs) != 1 or buffers[node.outputs[0]].kind not in _COMPUTED:
        raise GraphError(
            f"{node} needs one activation or output to write; add it with Graph.custom"
        )
    check_custom(node, [buffers[name] for name in node.inputs], buffers[node.outputs[0]])


def _check_node(node: Node, buffers: Mapping[str, Buffer]) -> None:
    if node.kernel:
        raise GraphError(f"{node} has a kernel, which only a custom node takes")
    type_, shape = infer_result(node, [buffers[name] for name in node.inputs])
    if len(node.outputs) != 1:
        raise GraphError(f"{node} needs one output; see set_output")
    result = buffers[node.outputs[0]]
    if (result.type, result.shape) != (type_, shape):
        raise GraphError(f"{node} produces {type_} {list(shape)}, which does not fit {result}")
    updates = SIGNATURES[node.op].updates
    if updates is not None and result.name != node.inputs[updates]:
        raise GraphError(f"{node} works in place, so its output must be {node.inputs[updates]!r}")
    if updates is None and result.kind not in _COMPUTED:
        raise GraphError(f"{node} cannot write to the {result.kind} {result}")
    if node.domain is ExecDomain.GPU_TRANSFER and node.op is not OpType.COPY:
        raise GraphError(f"{node}: only a copy can run in the gpu_transfer domain")


def _check_producers(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    producers: dict[str, Node] = {}
    for node in nodes:
        name = node.outputs[0]
        if buffers[name].kind in _COMPUTED and producers.setdefault(name, node) is not node:
            raise GraphError(f"{producers[name]} and {node} both write to {name!r}")
    outputs = [name for name, buffer in buffers.items() if buffer.kind is BufferKind.OUTPUT]
    if not outputs:
        raise GraphError("the graph has no output; mark a buffer with Graph.output")
    for name in (*outputs, *(name for node in nodes for name in node.inputs)):
        if buffers[name].kind in _COMPUTED and name not in producers:
            raise GraphError(f"no node writes to {buffers[name]}")


def _check_state_has_one_home(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    homes: dict[str, ExecDomain] = {}
    for node in nodes:
        for name in node.inputs:
            is_state = buffers[name].kind is BufferKind.STATE
            if is_state and homes.setdefault(name, node.domain) is not node.domain:
                raise GraphError(f"state {name!r} is used both on the host and on the GPU")


def _check_state_has_one_code(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    """Its width alone does not tell how a compressed cache is coded."""
    codes: dict[str, tuple[Param, int]] = {}
    for node in nodes:
        for name in node.inputs:
            if buffers[name].kind is BufferKind.STATE and "bits" in (params := params_of(node)):
                rotation = node.inputs[list(SIGNATURES[node.op].operands).index("rotation")]
                code = params["bits"], buffers[rotation].width
                if codes.setdefault(name, code) != code:
                    raise GraphError(f"the nodes on state {name!r} differ in bits or head_dim")
