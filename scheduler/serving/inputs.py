"""Checks what a client feeds a loaded graph."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Buffer, BufferKind, Extents, Graph, OpType
from lahar.protocol.graph.dimensions import check_sizes, dimensions_of, sizes_in
from lahar.protocol.graph.signatures import params_of
from lahar.protocol.graph.tensor_types import NUMPY_TYPES
from lahar.protocol.values import Array


class TokenLoop(NamedTuple):
    """Where a language model's graph takes tokens, and where it gives the next one."""

    input: str
    sampled: str
    vocabulary: int
    logprobs: str | None = None
    top_count: int = 0
    drafts: str | None = None


class GraphInterface:
    """A graph's inputs and outputs."""

    def __init__(self, graph: Graph) -> None:
        buffers = graph.buffers
        self.inputs = {b.name: b for b in buffers.values() if b.kind is BufferKind.INPUT}
        self.outputs = tuple(b.name for b in buffers.values() if b.kind is BufferKind.OUTPUT)
        self._id_limits: dict[str, int] = {}
        for ids, table in (node.inputs for node in graph.nodes if node.op is OpType.EMBED):
            rows = buffers[table].rows({})
            self._id_limits[ids] = min(rows, self._id_limits.get(ids, rows))
        self.sampled = next((n.outputs[0] for n in graph.nodes if n.op is OpType.SAMPLE), None)
        self.loop = self._find_loop(graph)
        self._ones = dict.fromkeys(dimensions_of(self.inputs.values()), 1)

        @lru_cache(maxsize=1024)
        def check(tokens: int, *sizes: tuple[str, int]) -> None:
            check_sizes(graph.nodes, buffers, {"tokens": tokens, "sampled": 1, **dict(sizes)})

        self._check_sizes = check

    def measure(self, values: Mapping[str, Array]) -> tuple[int, dict[str, int]]:
        """A step's tokens and named dimensions. Raises `GraphError` unless these are its inputs."""
        _require_known("input", values, self.inputs)
        if missing := self.inputs.keys() - values.keys():
            raise GraphError(f"input {self.inputs[min(missing)]} is missing")
        per_token = [values[name] for name, buffer in self.inputs.items() if buffer.axis]
        tokens = max(1, len(per_token[0])) if per_token and per_token[0].ndim else 1
        shapes = {name: array.shape for name, array in values.items() if array.size}
        sizes = self._ones | sizes_in(self.inputs.values(), shapes)
        for name, array in values.items():
            _check_array(self.inputs[name], array, {"tokens": tokens, **sizes})
            if name in self._id_limits:
                self.check_ids(name, int(array.min()), int(array.max()))
        if sizes:
            self._check_sizes(tokens, *sizes.items())
        return tokens, sizes

    def check_ids(self, name: str, lowest: int, highest: int) -> None:
        limit = self._id_limits[name]
        if lowest < 0 or highest >= limit:
            bad = lowest if lowest < 0 else highest
            raise GraphError(
                f"id {bad} in {name!r} is outside the embedding table's 0 to {limit - 1}"
            )

    def check_outputs(self, names: Iterable[str]) -> None:
        _require_known("output", names, self.outputs)

    def _find_loop(self, graph: Graph) -> TokenLoop | None:
        readers = [node for node in graph.nodes if not self.inputs.keys().isdisjoint(node.inputs)]
        samplers = [node for node in graph.nodes if node.op is OpType.SAMPLE]
        shapes = [buffer.shape for buffer in self.inputs.values()]
        if shapes != [("tokens",)] or {n.op for n in readers} != {OpType.EMBED} or not samplers:
            return None
        (logits,), (sampled,) = samplers[0].inputs, samplers[0].outputs
        drafts = next((n.outputs[0] for n in graph.nodes if n.op is OpType.DRAFT_LOOP), None)
        loop = TokenLoop(readers[0].inputs[0], sampled, graph.buffers[logits].width, drafts=drafts)
        for node in graph.nodes:
            if node.op is OpType.TOP_LOGPROBS and node.inputs == (logits, sampled):
                return loop._replace(
                    logprobs=node.outputs[0], top_count=int(params_of(node)["count"])
                )
        return loop


def _require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(names).difference(known):
        listed = ", ".join(map(repr, known))[:200] or "none"
        raise GraphError(f"the graph has no {kind} named {min(unknown)[:100]!r}; it has {listed}")


def _check_array(buffer: Buffer, array: Array, extents: Extents) -> None:
    if (array.ndim != len(buffer.shape) or not array.size) and buffer.dimensions:
        raise GraphError(
            f"input {buffer} needs {len(buffer.shape)} axes, none of them empty, "
            f"not the shape {list(array.shape)}"
        )
    shape = buffer.sized(extents)
    if array.dtype != NUMPY_TYPES[buffer.type] or array.shape != shape:
        raise GraphError(
            f"input {buffer} needs {NUMPY_TYPES[buffer.type]} {list(shape)}, "
            f"not {array.dtype} {list(array.shape)}"
        )
