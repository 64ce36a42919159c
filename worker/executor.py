"""Runs a stage's nodes on this worker's device. It knows nothing of sockets."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

import numpy as np

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Buffer, BufferKind, ExecDomain, Node, OpType
from lahar.protocol.graph.drafter import without_drafter
from lahar.protocol.offload import Offload
from lahar.protocol.steps import Limits
from lahar.protocol.values import Array
from lahar.worker.drafting import DraftLoop
from lahar.worker.host.segment import HostSegment, HostStore
from lahar.worker.steps import PIECE_BYTES, Finish, Section, Segment, StageStep

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu
    from lahar.worker.gpu.segment import GpuSegment
    from lahar.worker.gpu.warm_up import WarmUp


def sections_of(
    nodes: Sequence[Node], has_gpu: bool, optional: Collection[str] = ()
) -> list[Section]:
    """Cuts where the work moves between GPU and host, and after each host sync."""
    costly = {node.outputs[0] for node in nodes if node.op is OpType.TOP_LOGPROBS}.union(optional)
    groups: list[tuple[bool, list[Node]]] = []
    for node in nodes:
        on_host = not has_gpu or node.domain is ExecDomain.CPU_HOST
        if not groups or groups[-1][0] != on_host or groups[-1][1][-1].requires_host_sync:
            groups.append((on_host, []))
        groups[-1][1].append(node)
    sections = []
    read_later: set[str] = set()
    for on_host, members in reversed(groups):
        made = {node.outputs[0] for node in members if node.outputs[0] not in node.inputs}
        sections.append(
            Section(members, on_host, frozenset(made & read_later), frozenset(made & costly))
        )
        read_later.update(name for node in members for name in node.inputs)
    return sections[::-1]


class Executor:
    """Write every piece of every weight, call `finish_loading`, and then launch steps."""

    def __init__(
        self,
        gpu: "Gpu | None",
        nodes: Sequence[Node],
        buffers: Mapping[str, Buffer],
        limits: Limits,
        offload: Offload | None = None,
    ) -> None:
        nodes, drafter = without_drafter(nodes)
        self._drafting = drafter and DraftLoop(drafter, buffers, limits, gpu is not None)
        if self._drafting:
            buffers = self._drafting.buffers
            sections = sections_of(nodes, gpu is not None, [self._drafting.hidden])
            sections.append(self._drafting.section)
        else:
            sections = sections_of(nodes, gpu is not None)
        on_gpu = [section for section in sections if not section.on_host]
        host_nodes = [node for section in sections if section.on_host for node in section.nodes]
        if custom := next((node for node in host_nodes if node.op is OpType.CUSTOM), None):
            raise GraphError(f"{custom} needs a Vulkan device")
        on_host = {name for node in host_nodes for name in node.inputs}
        self.weights = [buffer for buffer in buffers.values() if buffer.kind is BufferKind.WEIGHT]
        gpu_ops = {n.op for n in nodes if gpu and n.domain is not ExecDomain.CPU_HOST}
        self.feeds_itself = {OpType.EMBED, OpType.SAMPLE} <= gpu_ops and all(
            node.op is not OpType.EMBED for node in host_nodes
        )
        """Whether sampled tokens reach the next step without leaving the device."""
        self.feeds_guesses = bool(self.feeds_itself and self._drafting and not sections[-1].on_host)
        """Whether its drafter's guesses do too."""
        self._host = HostStore((buffers[name] for name in on_host), limits)
        self._writers = [self._host.write]
        self.staging: Callable[[int], Array] | None = None
        """On a GPU, it lends memory for a piece of that size, which spares `write` a copy."""
        with ExitStack() as stack:
            self._on_gpu: list[GpuSegment] = []
            self._loading = ExitStack()
            if gpu and on_gpu:
                # A worker without a GPU may have no Vulkan loader.
                from lahar.worker.kernels.custom import compile_custom

                compile_custom(gpu.device, nodes, buffers, limits, stack)
                self._on_gpu, uploader = gpu.prepare(
                    on_gpu, buffers, limits, offload or Offload(), stack
                )
                self._writers.append(self._loading.enter_context(uploader).write)
                self.staging = uploader.space
            stack.enter_context(self._loading)
            gpu_segments = iter(self._on_gpu)
            self._segments: list[Segment] = [
                HostSegment(section, self._host) if section.on_host else next(gpu_segments)
                for section in sections
            ]
            self._drafter = self._segments.pop() if self._drafting else None
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def pieces(self) -> Iterator[tuple[Buffer, int, int]]:
        """Each weight's byte ranges, as an offset and a size."""
        for weight in self.weights:
            unit = weight.row_bytes if weight.type.is_quantised else 4
            step, total = max(unit, PIECE_BYTES // unit * unit), weight.nbytes({})
            for offset in range(0, total, step):
                yield weight, offset, min(step, total - offset)

    def write(self, weight: Buffer, offset: int, data: Array) -> None:
        for write in self._writers:
            write(weight, offset, data)

    def finish_loading(self) -> None:
        self.staging = None
        self._loading.close()

    def load(self, weights: Mapping[str, bytes]) -> None:
        """Writes weights that are all at hand, by name, and finishes loading."""
        for weight, offset, size in self.pieces():
            self.write(weight, offset, np.frombuffer(weights[weight.name], np.uint8, size, offset))
        self.finish_loading()

    def warm_ups(self, wanted: Collection[str]) -> list["WarmUp"]:
        """For a server, whose steps ask for some of `wanted`."""
        from lahar.worker.gpu.warm_up import WarmUp

        wanted = {*wanted, *(self._drafting.exported if self._drafting else ())}
        return [WarmUp(segment, wanted) for segment in self._on_gpu if segment.recorder.pads]

    async def ready(self) -> None:
        """Waits until another step may be launched. That may need the last one to be finishing."""
        if self._drafting and not self._drafting.all_launched.is_set():
            await self._drafting.all_launched.wait()

    async def launch(self, step: StageStep) -> Finish:
        """Runs every section but the last, and starts that one. Finishing runs any drafter."""
        if not (self._drafting and self._drafter and self._drafting.result in step.wanted):
            return await self._launch_sections(step)
        step.wanted |= {self._drafting.sampled, self._drafting.hidden}
        return self._drafting.after(await self._launch_sections(step), self._drafter, step)

    async def _launch_sections(self, step: StageStep) -> Finish:
        for segment in self._segments[:-1]:
            finish = await segment.launch(step)
            await finish()
        return await self._segments[-1].launch(step)
