"""A graph folded by layer, at a size that a page can draw."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lahar.protocol.graph import GraphAnalysis, NodeAnalysis

_MAX_FOLDS = 256
_MAX_NODES_SHOWN, _MAX_NODES_A_FOLD = 16_384, 256


def folds(analysis: GraphAnalysis) -> dict[str, list[NodeAnalysis]]:
    """By title. Nodes without a layer go before or after the layers, and each fold is in order."""
    layers = sorted({x.layer_index for x in analysis.nodes if x.layer_index is not None})
    each = -(-len(layers) // _MAX_FOLDS) or 1
    titles = {
        layer: f"layer {group[0]}" if len(group) == 1 else f"layers {group[0]} to {group[-1]}"
        for start in range(0, len(layers), each)
        for group in [layers[start : start + each]]
        for layer in group
    }
    first_depth = min((x.depth for x in analysis.nodes if x.layer_index is not None), default=0)
    found: dict[str, list[NodeAnalysis]] = {x: [] for x in ("before the layers", *titles.values())}
    for node in sorted(analysis.nodes, key=lambda node: node.depth):
        if node.layer_index is not None:
            title = titles[node.layer_index]
        elif layers:
            title = "before the layers" if node.depth <= first_depth else "after the layers"
        else:
            title = "all nodes"
        found.setdefault(title, []).append(node)
    return {title: nodes for title, nodes in found.items() if nodes}


def drawn_nodes(
    analysis: GraphAnalysis, folded: Mapping[str, Sequence[NodeAnalysis]], favoured: Collection[int]
) -> list[dict[str, Any]]:
    """A fold that is too large shows its `favoured` nodes, and then those that move the most."""
    waits_for = defaultdict(list)
    for edge in analysis.edges:
        waits_for[edge.to_id].append(edge.from_id)
    room = min(_MAX_NODES_A_FOLD, _MAX_NODES_SHOWN // max(1, len(folded)))

    def drawn(title: str, nodes: Sequence[NodeAnalysis]) -> dict[str, Any]:
        largest = heapq.nlargest(room, nodes, key=lambda x: (x.id in favoured, x.total_bytes))
        shown = {node.id for node in largest}
        return {
            "title": title,
            "node_count": len(nodes),
            "total_bytes": sum(node.total_bytes for node in nodes),
            "nodes": [
                {
                    "id": node.id,
                    "name": node.name,
                    "op": node.op,
                    "domain": node.domain,
                    "total_bytes": node.total_bytes,
                    "waits_for": [id for id in waits_for[node.id] if id in shown],
                }
                for node in nodes
                if node.id in shown
            ],
        }

    return [drawn(title, nodes) for title, nodes in folded.items()]
