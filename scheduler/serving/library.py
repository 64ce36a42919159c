"""Weights that the scheduler's own process holds, and so need not fetch from a client."""

from dataclasses import dataclass, field

from lahar.models import Model
from lahar.protocol.client.arrays import weight_bytes
from lahar.protocol.graph import Graph
from lahar.protocol.scattered import WeightBytes


@dataclass
class Library:
    data: dict[str, WeightBytes] = field(default_factory=dict)
    """By sha256."""

    def add(self, graph: Graph, model: Model | None) -> None:
        """Takes the graph's inline weights, and its stored ones from `model`."""
        self.data |= weight_bytes(graph, model.weights if model else {})
