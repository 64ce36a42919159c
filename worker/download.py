"""Pulls a stage's node batches and weights from the scheduler, a few pieces ahead."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import trio

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, Node
from lahar.protocol.values import Array
from lahar.worker.executor import Executor

_BATCHES_AT_ONCE = 64
_PIECES_IN_FLIGHT = 4

Part: TypeAlias = m.Batch | m.WeightData | m.WeightInFile


class Download:
    def __init__(
        self,
        spec: m.BeginStage,
        ask: Callable[[m.Message], None],
        reads_files: bool,
        runs_custom: bool = False,
    ) -> None:
        self._spec = spec
        self._ask = ask
        self._runs_custom = runs_custom
        self._reads_files = reads_files
        self._ids: dict[str, Any] = {"epoch": spec.epoch, "stage": spec.stage}
        self._arrived, self._parts = trio.open_memory_channel[Part](_BATCHES_AT_ONCE)
        self._files: dict[bytes, Array] = {}

    def deliver(self, part: Part) -> None:
        """Drops what was never asked for."""
        with suppress(trio.WouldBlock):
            self._arrived.send_nowait(part)

    async def batches(self) -> tuple[list[Node], dict[str, Buffer]]:
        nodes: list[Node] = []
        buffers: dict[str, Buffer] = {}
        for index in range(self._spec.batch_count):
            if index % _BATCHES_AT_ONCE == 0:
                self._ask(m.WantBatches(**self._ids, first=index, count=_BATCHES_AT_ONCE))
            if not isinstance(batch := await self._parts.receive(), m.Batch):
                raise _unexpected(batch)
            nodes += batch.nodes
            buffers |= {buffer.name: buffer for buffer in batch.buffers}
        if not self._runs_custom and any(node.op.value == "custom" for node in nodes):
            raise LaharError("it runs custom nodes only with allow_custom_kernels")
        return nodes, buffers

    async def weights(self, executor: Executor) -> None:
        pieces = list(executor.pieces())
        unverified = set(self._spec.unverified)
        digests = {w.name: hashlib.sha256() for w in executor.weights if w.sha256 in unverified}

        def store(weight: Buffer, offset: int, data: Array) -> None:
            if weight.name in digests:
                digests[weight.name].update(data.data)
            executor.write(weight, offset, data)

        self._ask_for(pieces[:_PIECES_IN_FLIGHT])
        for index, (weight, offset, size) in enumerate(pieces):
            data = self._bytes_of(await self._parts.receive(), size)
            if data.shape != (size,) or data.itemsize != 1:
                raise LaharError(f"a piece of weight {weight.name!r} came with the wrong size")
            self._ask_for(pieces[index + _PIECES_IN_FLIGHT :][:1])
            await trio.to_thread.run_sync(store, weight, offset, data)
        self._files.clear()
        await trio.to_thread.run_sync(executor.finish_loading)
        for weight in executor.weights:
            if weight.name in digests and digests[weight.name].hexdigest() != weight.sha256:
                raise LaharError(f"the bytes of weight {weight.name!r} do not match its sha256")

    def _ask_for(self, pieces: Sequence[tuple[Buffer, int, int]]) -> None:
        for weight, offset, size in pieces:
            self._ask(
                m.WantWeight(**self._ids, sha256=str(weight.sha256), offset=offset, size=size)
            )

    def _bytes_of(self, part: Part, size: int) -> Array:
        if isinstance(part, m.WeightData):
            return part.data
        if not (isinstance(part, m.WeightInFile) and self._reads_files):
            raise _unexpected(part)
        if part.path not in self._files:
            self._files[part.path] = np.asarray(np.memmap(os.fsdecode(part.path), mode="r"))
        return self._files[part.path][part.offset :][:size]


def _unexpected(part: Part) -> LaharError:
    return LaharError(f"a {type(part).__name__} message came that was not asked for")
