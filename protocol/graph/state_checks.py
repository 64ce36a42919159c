"""The checks on how a graph's nodes use its state."""

from collections.abc import Mapping, Sequence

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer
from lahar.protocol.graph.cache_signatures import window_of
from lahar.protocol.graph.nodes import Node
from lahar.protocol.graph.recurrent_signatures import RECURRENT_SIGNATURES


def check_state(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    """The nodes must be well formed."""
    _check_windows(nodes, buffers)
    _check_recurrent_users(nodes, buffers)


def _check_windows(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    for node in nodes:
        caches = [buffers[name] for name in node.inputs if buffers[name].axis == "slots"]
        if len({cache.window for cache in caches}) > 1:
            raise GraphError(f"{node}: its caches must have the same window")
        if not (caches and (kept := caches[0].window)) or caches[0].name in node.outputs:
            continue
        if not 0 < window_of(node) <= kept:
            raise GraphError(
                f"{node} can look further back than the {kept:,} tokens that {caches[0]} keeps; "
                "give the node a window that is no longer, or the cache none"
            )


def _check_recurrent_users(nodes: Sequence[Node], buffers: Mapping[str, Buffer]) -> None:
    users: dict[str, Node] = {}
    for node in nodes:
        for name in (name for name in node.inputs if buffers[name].is_recurrent):
            if node.op not in RECURRENT_SIGNATURES:
                raise GraphError(f"{node} cannot read the recurrent state {name!r}")
            if users.setdefault(name, node) is not node:
                raise GraphError(f"{users[name]} and {node} both use the recurrent state {name!r}")
