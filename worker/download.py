"""Pulls a stage's node batches and weights from the scheduler, a few pieces ahead."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import trio

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError, sole_error
from lahar.protocol.graph import Buffer, Node, OpType
from lahar.protocol.paths import cache_dir
from lahar.protocol.values import Array
from lahar.worker.executor import Executor
from lahar.worker.file_pieces import FilePieces
from lahar.worker.weight_cache import WeightCache

_BATCHES_AT_ONCE = 64

Part: TypeAlias = m.NodeBatch | m.WeightData | m.WeightInFile
_Piece: TypeAlias = tuple[Buffer, int, int]


@dataclass(frozen=True)
class Policy:
    reads_files: bool = False
    """It trusts its scheduler's own weights, and keeps no cache."""
    runs_custom: bool = False
    max_cache_bytes: int = 0


class Download:
    def __init__(
        self, spec: m.BeginStage, ask: Callable[[m.Message], None], policy: Policy
    ) -> None:
        self._spec = spec
        self._ask = ask
        self._policy = policy
        self._ids: dict[str, Any] = {"epoch": spec.epoch, "stage": spec.stage}
        self._arrived, self._parts = trio.open_memory_channel[Part](_BATCHES_AT_ONCE)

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
            if not isinstance(batch := await self._parts.receive(), m.NodeBatch):
                raise _unexpected(batch)
            nodes += batch.nodes
            buffers |= {buffer.name: buffer for buffer in batch.buffers}
        if not self._policy.runs_custom and any(node.op is OpType.CUSTOM for node in nodes):
            raise LaharError("it runs custom nodes only with allow_custom_kernels")
        return nodes, buffers

    async def weights(self, executor: Executor) -> None:
        missing: list[_Piece] = []
        with WeightCache(cache_dir() / "weights", self._policy.max_cache_bytes) as cache:
            if not self._policy.reads_files:
                sizes = {str(weight.sha256): weight.nbytes({}) for weight in executor.weights}
                await trio.to_thread.run_sync(cache.reserve, sizes)
            for weight, group in groupby(executor.pieces(), lambda piece: piece[0]):
                pieces = list(group)
                if weight.sha256 in cache.held and await _recall(pieces, executor, cache):
                    self._ask(m.WeightCached(**self._ids, size=weight.nbytes({})))
                else:
                    missing += pieces
            await self._fetch(missing, executor, cache)
        await trio.to_thread.run_sync(executor.finish_loading)

    async def _fetch(self, pieces: list[_Piece], executor: Executor, cache: WeightCache) -> None:
        is_checked = self._spec.is_from_client or not self._policy.reads_files
        digest = hashlib.sha256()

        def store(weight: Buffer, offset: int, size: int, data: Array) -> None:
            nonlocal digest
            if data.shape != (size,) or data.itemsize != 1:
                raise LaharError(f"a piece of weight {weight.name!r} came with the wrong size")
            executor.write(weight, offset, data)
            if not is_checked:
                return
            digest.update(data.data)
            cache.write(str(weight.sha256), offset, data)
            if offset + len(data) == weight.nbytes({}):
                if digest.hexdigest() != weight.sha256:
                    raise LaharError(f"the bytes of weight {weight.name!r} do not match its sha256")
                cache.commit(weight.sha256)
                digest = hashlib.sha256()

        # One piece is read while the one before it is stored.
        arrived, to_store = trio.open_memory_channel[Array](0)
        with sole_error(), FilePieces(executor.staging) as files:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, pieces, files, arrived)
                for piece in pieces:
                    await trio.to_thread.run_sync(store, *piece, await to_store.receive())

    async def _read(
        self, pieces: list[_Piece], files: FilePieces, arrived: trio.MemorySendChannel[Array]
    ) -> None:
        self._ask_for(pieces[: m.PIECES_IN_FLIGHT])
        for index, (_, _, size) in enumerate(pieces):
            part = await self._parts.receive()
            self._ask_for(pieces[index + m.PIECES_IN_FLIGHT :][:1])
            await arrived.send(await self._bytes_of(part, size, files))

    def _ask_for(self, pieces: Sequence[_Piece]) -> None:
        for weight, offset, size in pieces:
            self._ask(
                m.WantWeight(**self._ids, sha256=str(weight.sha256), offset=offset, size=size)
            )

    async def _bytes_of(self, part: Part, size: int, files: FilePieces) -> Array:
        if isinstance(part, m.WeightData):
            return part.data
        if not (isinstance(part, m.WeightInFile) and self._policy.reads_files):
            raise _unexpected(part)
        return await trio.to_thread.run_sync(files.read, part, size)


async def _recall(pieces: Sequence[_Piece], executor: Executor, cache: WeightCache) -> bool:
    """Whether the cached bytes of one weight were whole. If not, a download overwrites them."""
    expected, digest = str(pieces[0][0].sha256), hashlib.sha256()

    def copy(weight: Buffer, offset: int, size: int) -> None:
        if (data := cache.read(expected, offset, size)) is not None:
            digest.update(data.data)
            executor.write(weight, offset, data)

    for piece in pieces:
        await trio.to_thread.run_sync(copy, *piece)
    if digest.hexdigest() != expected:
        cache.distrust(expected)
    return expected in cache.held


def _unexpected(part: Part) -> LaharError:
    return LaharError(f"a {type(part).__name__} message came that was not asked for")
