"""A user's own kernel: one dispatch, just as its node describes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.graph.custom import CheckedKernel, check_custom
from lahar.protocol.graph.nodes import MAX_WORKGROUPS
from lahar.protocol.graph.spirv.codes import SUBGROUP_CAPABILITIES, capability_name
from lahar.protocol.steps import Limits
from lahar.worker.kernels.dispatch import Dispatch, Target
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.pipelines import UserKernel


def compile_custom(
    device: Device,
    nodes: Sequence[Node],
    buffers: Mapping[str, Buffer],
    limits: Limits,
    stack: ExitStack,
) -> None:
    """Checks the custom nodes against the device, and compiles them until `stack` closes."""
    for node in nodes:
        if node.op is OpType.CUSTOM:
            checked, kernel = _kernel_of(node, buffers)
            if problem := next(_excesses(node, checked, device, limits), None):
                raise GraphError(f"{node} {problem}")
            stack.enter_context(device.pipelines.holding(kernel, f"compiling {node}"))


def lower_custom(node: Node, target: Target) -> Iterator[Dispatch]:
    assert node.kernel
    checked, kernel = _kernel_of(node, target.buffers)
    operands = map(target.operand, node.inputs + node.outputs)
    yield Dispatch(
        kernel,
        dict(zip(kernel.shader.bindings, operands, strict=True)),
        node.kernel.sized(target.shape.extents),
        dict(zip(kernel.shader.push, checked.push, strict=True)),
        label=node.name,
    )


def _kernel_of(node: Node, buffers: Mapping[str, Buffer]) -> tuple[CheckedKernel, UserKernel]:
    assert node.kernel
    checked = check_custom(node, [buffers[name] for name in node.inputs], buffers[node.outputs[0]])
    return checked, UserKernel(
        name="custom",
        threads=math.prod(checked.workgroup),
        constants=tuple((str(number), word) for number, word in sorted(checked.constants.items())),
        code=checked.code,
        entry_point=node.kernel.entry_point,
        slots=node.kernel.bindings,
        push_words=len(checked.push),
    )


def _excesses(node: Node, kernel: CheckedKernel, device: Device, limits: Limits) -> Iterator[str]:
    assert node.kernel
    info, most = device.info, device.shader_limits
    is_too_long = any(
        size > limit for size, limit in zip(kernel.workgroup, most.workgroup, strict=True)
    )
    if is_too_long or math.prod(kernel.workgroup) > most.threads:
        yield (
            f"has a workgroup of {list(kernel.workgroup)}, but {info.name} allows at most "
            f"{list(most.workgroup)}, and {most.threads:,} threads in all"
        )
    if kernel.shared_bytes > info.max_shared_bytes:
        yield (
            f"takes {kernel.shared_bytes:,} bytes of shared memory, "
            f"but {info.name} has {info.max_shared_bytes:,}"
        )
    for bit, capability in enumerate(SUBGROUP_CAPABILITIES):
        if capability in kernel.capabilities and not most.subgroup_operations >> bit & 1:
            yield f"needs the capability {capability_name(capability)}, which {info.name} lacks"
    largest = node.kernel.sized({"tokens": limits.most_tokens, "sampled": limits.step_rows})
    if max(largest) > MAX_WORKGROUPS:
        yield f"would take more than {MAX_WORKGROUPS:,} workgroups on an axis; lower step_tokens"
