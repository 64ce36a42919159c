"""Which of a stage's weights live in the host's memory, because its device has no room."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.values import Frozen, Name, Positive

FETCH_KERNELS = ("expert_lookup", "expert_fetch", "copy.fetch")
"""The dispatches that bring such weights across the bus, as the timing log names them."""


class Offload(Frozen):
    weights: tuple[Name, ...] = ()
    """Matrices that each step copies to the device, and embedding tables that are read in place."""
    slots: Mapping[Name, Positive] = {}
    """For each weight of offloaded experts, how many of them the device's cache holds."""

    @property
    def names(self) -> frozenset[str]:
        return frozenset([*self.weights, *self.slots])


class ExpertGroup(NamedTuple):
    """The stacks and biases that one set of routes chooses from. They are cached together."""

    weights: list[Buffer]
    experts: int
    routes: int
    """Of one token."""


def expert_groups(nodes: Iterable[Node], buffers: Mapping[str, Buffer]) -> list[ExpertGroup]:
    found: dict[tuple[str, int], list[Buffer]] = defaultdict(list)
    for node in nodes:
        if node.op in (OpType.MOE_GATE, OpType.MOE_GATHER):
            weights = [buffers[name] for name in node.inputs[2:]]
            found[node.inputs[1], int(weights[0].shape[0])] += weights
    return [
        ExpertGroup(weights, experts, int(buffers[routes].shape[-2]))
        for (routes, experts), weights in found.items()
    ]
