"""Streams node batches and weights to the stages, as fast as they ask for them."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from lahar.protocol import messages as m
from lahar.protocol.graph import Graph
from lahar.protocol.offload import Offload
from lahar.protocol.scattered import WeightReader
from lahar.protocol.timing import Placed
from lahar.protocol.weight_files import place_of
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.serving.inputs import TokenLoop
from lahar.scheduler.serving.pipeline import ToStage

_PROGRESS_REPORTS = 100


class Loader:
    """Weights come from `library` if it has them all. Otherwise they come from the client."""

    def __init__(
        self,
        epoch: int,
        request: int,
        graph: Graph,
        placement: Placement,
        library: WeightReader,
        to_stage: ToStage,
        to_client: Callable[[m.Message], None],
    ) -> None:
        self.request = request
        self._epoch = epoch
        self._graph = graph
        self._placement = placement
        self._to_stage = to_stage
        self._to_client = to_client
        stages = placement.stages
        is_local = all(
            weight.sha256 in library.weights for stage in stages for weight in stage.weights
        )
        self._library = library if is_local else None
        self._owed: Counter[int] = Counter()
        self._unready = {stage.index for stage in stages}
        self._total_bytes = sum(stage.weight_bytes for stage in stages)
        self._sent_bytes = self._reported_bytes = 0
        self._started_ns = time.perf_counter_ns()

    def begin(self, loop: TokenLoop | None, warms_up: bool) -> None:
        outputs = (loop.sampled, loop.logprobs, loop.drafts) if loop and warms_up else ()
        for stage in self._placement.stages:
            feed = self._placement.feed if loop and loop.sampled in stage.writes else None
            self._to_stage(
                m.BeginStage(
                    epoch=self._epoch,
                    stage=stage.index,
                    batch_count=len(stage.batches),
                    limits=self._placement.limits,
                    sources=stage.sources,
                    routes=stage.routes,
                    feed=feed,
                    is_from_client=self._library is None,
                    offload=stage.offloading.offload if stage.offloading else Offload(),
                    warm_outputs=tuple(filter(None, outputs)),
                )
            )

    def send_batches(self, want: m.WantBatches) -> None:
        for batch in self._placement.stages[want.stage].batches[want.first :][: want.count]:
            names = dict.fromkeys(name for node in batch for name in (*node.inputs, *node.outputs))
            buffers = tuple(self._graph.buffers[name] for name in names)
            self._to_stage(
                m.NodeBatch(epoch=want.epoch, stage=want.stage, nodes=tuple(batch), buffers=buffers)
            )

    def fetch_weight(self, want: m.WantWeight) -> None:
        """Raises `ModelError` if the weight's file no longer holds it."""
        if self._library is None:
            self._owed[want.stage] += 1
            self._to_client(want)
            return
        ids: dict[str, Any] = {"epoch": want.epoch, "stage": want.stage}
        weight = self._library.weights[want.sha256]
        is_near = self._placement.stages[want.stage].worker.reads_files
        place = is_near and isinstance(weight, memoryview) and place_of(weight)
        if place and place[0].is_at_path:
            file, start = place
            path, offset = os.fsencode(file.path), start + want.offset
            self._to_stage(m.WeightInFile(**ids, path=path, stamp=file.stamp, offset=offset))
            self.count(want.size)
        else:
            data = self._library.read(want.sha256, want.offset, want.size)
            self._send_weight(m.WeightData(**ids, data=data))

    def pass_on(self, piece: m.WeightData) -> None:
        """From the client. What no stage asked for is dropped."""
        if self._owed[piece.stage]:
            self._owed[piece.stage] -= 1
            self._send_weight(piece)

    def _send_weight(self, piece: m.WeightData) -> None:
        self._to_stage(piece)
        self.count(piece.data.nbytes)

    def count(self, sent_bytes: int) -> None:
        self._sent_bytes += sent_bytes
        if (self._sent_bytes - self._reported_bytes) * _PROGRESS_REPORTS >= self._total_bytes:
            self._reported_bytes = self._sent_bytes
            self._to_client(
                m.Loading(
                    request=self.request, done_bytes=self._sent_bytes, total_bytes=self._total_bytes
                )
            )

    def stage_ready(self, stage: int, program: int) -> Placed | None:
        """The placement, once every stage is ready."""
        self._unready.discard(stage)
        if self._unready:
            return None
        return Placed(
            program=program,
            graph=self._graph.name,
            stages=tuple(stage.described() for stage in self._placement.stages),
            load_ns=time.perf_counter_ns() - self._started_ns,
        )
