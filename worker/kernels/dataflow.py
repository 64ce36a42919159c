"""Who reads what among a section's nodes, as fusion needs to know it."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.graph.ordering import dependencies
from lahar.protocol.graph.signatures import params_of

MATMULS = (OpType.MATMUL, OpType.DMMV)

_MOST_SIBLINGS = 8


class Dataflow:
    """A norm that only matrices read is *folded*: each of their kernels applies it for itself."""

    def __init__(
        self, nodes: Sequence[Node], buffers: Mapping[str, Buffer], exported: Collection[str]
    ) -> None:
        self.buffers = buffers
        self._exported = exported
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._matmuls: dict[str, dict[int, Node]] = defaultdict(dict)
        for node in nodes:
            for name in node.inputs:
                self._readers[name].append(node)
            if node.op in MATMULS:
                self._matmuls[node.inputs[0]][node.id] = node
        declared = {id for node in nodes for id in node.depends_on}
        self.folded = {n.outputs[0]: n for n in nodes if n.id not in declared and self._folds(n)}
        """By their results."""
        self.left = OrderedDict((n.id, n) for n in nodes if n.outputs[0] not in self.folded)
        """The nodes that no group has taken, in order."""
        waits = dict(zip((node.id for node in nodes), dependencies(nodes, buffers), strict=True))
        # Earlier sections have run, and a folded norm stands for what it waits for.
        through = {id: [id] for id in self.left} | {n.id: waits[n.id] for n in self.folded.values()}
        self.waits_for = {
            id: {each for wait in waits[id] for each in through.get(wait, ()) if each in self.left}
            for id in self.left
        }

    def take(self, node: Node) -> None:
        del self.left[node.id]
        self._matmuls[node.inputs[0] if node.inputs else ""].pop(node.id, None)

    def readers(self, node: Node) -> Iterator[Node]:
        return (each for each in self._readers[node.outputs[0]] if each.id in self.left)

    def sole_reader(self, node: Node, *ops: OpType) -> Node | None:
        """The one node that needs this one's result, if that is one of these ops."""
        readers = self._readers[node.outputs[0]]
        if node.outputs[0] in self._exported or len(readers) != 1:
            return None
        return readers[0] if readers[0].op in ops and readers[0].id in self.left else None

    def siblings(self, matmul: Node) -> list[Node]:
        """Other matmuls of the same x."""
        near = islice(self._matmuls[matmul.inputs[0]].values(), _MOST_SIBLINGS)
        return [each for each in near if each is not matmul]

    def result(self, node: Node) -> Buffer:
        return self.buffers[node.outputs[0]]

    def other_operand(self, binary: Node, known: Node) -> Buffer:
        return self.buffers[binary.inputs[1 - binary.inputs.index(known.outputs[0])]]

    def _folds(self, norm: Node) -> bool:
        if norm.op is not OpType.RMS_NORM_MUL or norm.depends_on:
            return False
        (x, gain), name = (self.buffers[name] for name in norm.inputs), norm.outputs[0]
        return (
            x.width == gain.width == (params_of(norm)["head_dim"] or gain.width)
            and name not in self._exported
            and bool(self._readers[name])
            and all(
                each.op in (*MATMULS, OpType.MOE_GATE) and name not in each.inputs[1:]
                for each in self._readers[name]
            )
        )
