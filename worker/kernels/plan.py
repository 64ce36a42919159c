"""A section lowered for one shape of step, from the upload of its inputs to its results."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeVar, cast

import numpy as np

from lahar.protocol.graph import Extents, Node, OpType
from lahar.protocol.graph.signatures import infer_cost
from lahar.protocol.graph.tensor_types import NUMPY_TYPES
from lahar.protocol.timing import DispatchInfo
from lahar.protocol.values import Array
from lahar.worker.kernels.arena import lay_out, waves_of
from lahar.worker.kernels.dispatch import Operand, Target, Temp
from lahar.worker.kernels.lowering import lower
from lahar.worker.vulkan.commands import Command, Copy, in_pieces
from lahar.worker.vulkan.memory import Region, round_up
from lahar.worker.vulkan.pipelines import Kernel

# Windows and amdgpu reset a GPU after about two seconds in one submission.
SUBMISSION_SECONDS = 0.25
# No GPU does fewer operations than this for each byte of its memory bandwidth.
_FLOPS_PER_BYTE = 8

# A slot with four lanes of PCIe 3.
_SLOWEST_BUS_GBPS = 3
# Among the exports. No buffer has an empty name.
_COUNTS = ""

_Name = TypeVar("_Name")


class Fetched(NamedTuple):
    """From the host's memory, in one step."""

    total_bytes: int
    hits: int
    misses: int


class Plan:
    """`tables`, `imports` and `masks` are ranges of the upload, and `exports` of the download."""

    def __init__(self, nodes: Sequence[Node], exported: Collection[str], target: Target) -> None:
        self.dispatches = lower(nodes, exported, target)
        self.buffers, self.shape = target.buffers, target.shape
        self._nodes, self._target = nodes, target
        made = {node.outputs[0] for node in nodes}
        imports = {name: temp for name, temp in target.temps.items() if name not in made}
        self._exports = {
            name: temp for name, temp in target.temps.items() if name in made and name in exported
        }
        if lookup := next(iter(target.lookups.values()), None):
            self._exports[_COUNTS] = cast(Temp, lookup.bindings["counts"])
        uses = waves_of(self.dispatches)
        uploaded = [*target.tables.values(), *imports.values()]
        self._offsets = lay_out(uses, uploaded, self._exports.values(), target.device.alignment)
        self.tables, self.imports = self._ranges(target.tables), self._ranges(imports)
        self.arena_bytes = self._end(self._offsets)
        self._copied_bytes = max(self._end(uploaded), 4)
        masks_at = round_up(self._copied_bytes, target.device.alignment)
        self.masks = slice(masks_at, masks_at + target.masks.size) if target.masks else None
        self.upload_bytes = self.masks.stop if self.masks else self._copied_bytes
        self.exports: dict[str, slice] = {}
        self.download_bytes = 0
        for name, temp in self._exports.items():
            self.exports[name] = slice(self.download_bytes, self.download_bytes + temp.size)
            self.download_bytes = round_up(self.download_bytes + temp.size, 16)

    @cached_property
    def infos(self) -> list[DispatchInfo]:
        return [dispatch.info() for dispatch in self.dispatches]

    @property
    def kernels(self) -> set[Kernel]:
        return {dispatch.kernel for dispatch in self.dispatches if dispatch.kernel}

    @property
    def fetches(self) -> bool:
        """Whether any weight is in the host's memory."""
        return bool(self._target.host.names)

    @property
    def dispatch_range(self) -> range:
        """Where the dispatches are among `commands`."""
        return range(1, 1 + len(self.dispatches))

    def part(self, problem: str) -> tuple[list[Node], list[str]]:
        """The first nodes that pose this problem, with what must run too, and their results.

        That is a norm which is fused in, and the other users of their cache of experts: a lookup
        marks an expert as held, so each of its matrices has to be fetched.
        """
        group = next(
            each.nodes for each in self.dispatches if each.problem == problem and each.nodes
        )
        temps, caches = self._target.temps, self._target.host.caches
        ids, read = {node.id for node in group}, {name for node in group for name in node.inputs}
        shared = {caches[name] for name in read if name in caches}
        nodes = [
            node
            for node in self._nodes
            if node.id in ids
            or (node.op is OpType.RMS_NORM_MUL and node.outputs[0] in read - temps.keys())
            or not shared.isdisjoint(map(caches.get, node.inputs))
        ]
        return nodes, [node.outputs[0] for node in group if node.outputs[0] in temps]

    def result(self, name: str, download: Region, extents: Extents) -> Array:
        """A copy, without the rows of padding."""
        buffer = self.buffers[name]
        data = download.view()[self.exports.get(name, slice(0))][: buffer.nbytes(extents)]
        return data.view(NUMPY_TYPES[buffer.type]).reshape(buffer.sized(extents)).copy()

    def commands(
        self, arena: Region, upload: Region, download: Region, bandwidth_gbps: float
    ) -> list[Command]:
        budget = SUBMISSION_SECONDS * bandwidth_gbps * 1e9

        def place(operand: Operand) -> Region:
            if isinstance(operand, Region):
                return operand
            if self.masks and operand is self._target.masks:
                return upload.part(self.masks.start, operand.size)
            return arena.part(self._offsets[operand], operand.size)

        return [
            Copy(upload.part(0, self._copied_bytes), arena.part(0, self._copied_bytes)),
            *(
                in_pieces(dispatch.command(place), math.ceil(cost / budget))
                for dispatch, (cost, _) in zip(self.dispatches, self._costs, strict=True)
            ),
            *(
                Copy(place(temp), download.part(self.exports[name].start, temp.size))
                for name, temp in self._exports.items()
            ),
        ]

    @cached_property
    def first_masked(self) -> int | None:
        """The first command that reads the masks."""
        numbered = zip(self.dispatch_range, self.dispatches, strict=True)
        return next(
            (n for n, each in numbered if self._target.masks in each.bindings.values()), None
        )

    def fetched(self, download: Array) -> Fetched:
        copied_bytes, expert_bytes = self._fetchable_bytes
        counts = download[self.exports.get(_COUNTS, slice(0))].view(np.uint32).reshape(-1, 2)
        hits, misses = counts[: len(expert_bytes)].T
        return Fetched(
            copied_bytes + int(misses @ expert_bytes), int(hits.sum()), int(misses.sum())
        )

    @cached_property
    def _fetchable_bytes(self) -> tuple[int, Array]:
        """Of the matrices that every step copies, and of one expert in each lookup."""
        copies = (each.bus_bytes or 0 for each in self.dispatches if not each.kernel)
        return sum(copies), np.array([c.expert_bytes for c in self._target.lookups], np.int64)

    def cuts(self, bandwidth_gbps: float) -> list[int]:
        """The commands that start a new submission."""
        budget = SUBMISSION_SECONDS * bandwidth_gbps * 1e9
        cuts, spent = [], 0.0
        for index, each, (total, sharers) in zip(
            self.dispatch_range, self.dispatches, self._costs, strict=True
        ):
            cost = total / sharers + (each.bus_bytes or 0) * bandwidth_gbps / _SLOWEST_BUS_GBPS
            if index == self.first_masked or (spent and spent + cost > budget):
                cuts.append(index)
                spent = 0
            spent += cost
        return cuts

    @cached_property
    def _costs(self) -> list[tuple[float, int]]:
        """Of each dispatch's nodes, in bytes of traffic at worst, and how many share it."""
        buffers, extents = self._target.buffers, self._target.shape.extents
        costs: list[tuple[float, int]] = []
        for nodes, group in groupby(self.dispatches, lambda dispatch: dispatch.nodes):
            total = 0.0
            for node in nodes:
                operands = [buffers[name] for name in node.inputs]
                cost = infer_cost(node, operands, buffers[node.outputs[0]], extents)
                total += max(cost.total_bytes, cost.flops / _FLOPS_PER_BYTE)
            count = len(list(group))
            costs += [(total, count)] * count
        return costs

    def _ranges(self, temps: Mapping[_Name, Temp]) -> dict[_Name, slice]:
        return {name: slice(self._offsets[temp], self._end([temp])) for name, temp in temps.items()}

    def _end(self, temps: Collection[Temp]) -> int:
        return max((self._offsets[temp] + temp.size for temp in temps), default=0)
