"""A stage's weights and state as kernels see them, and the staged uploads that fill them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, product
from typing import Self

import numpy as np

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Buffer, BufferKind
from lahar.protocol.graph.tensor_types import GRID_TYPES, device_row_bytes
from lahar.protocol.offload import ExpertGroup, Offload, expert_groups
from lahar.protocol.steps import Limits, feed_size
from lahar.protocol.values import Array
from lahar.worker.host.machine import free_host_bytes
from lahar.worker.kernels.dispatch import ceil_div, kernel, long_x
from lahar.worker.kernels.grids import grid_of
from lahar.worker.kernels.matrices import (
    TYPE_CODES,
    ExpertCache,
    HostWeights,
    Slice,
    experts_in,
    slice_bytes,
    slice_rows,
)
from lahar.worker.steps import PIECE_BYTES, Section
from lahar.worker.vulkan.commands import Command, Copy, Launch
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.memory import Home, Pool, Region, round_up
from lahar.worker.vulkan.recording import Recording

# One being filled, one being recorded, and two on the bus.
_UPLOAD_LANES = 4
_REPACK_THREADS = 128
# A prime, so that the rows which repeat them all differ.
_RANDOM_HALVES = 65_537
_COPYING_THREADS, _SHARED_COPY_BYTES = 4, 2**20


class GpuStore:
    def __init__(
        self,
        device: Device,
        sections: Sequence[Section],
        buffers: Mapping[str, Buffer],
        limits: Limits,
        offload: Offload,
    ) -> None:
        self._device, self._limits = device, limits
        self.resident: dict[str, list[Slice]] = {}
        names = dict.fromkeys(name for s in sections for node in s.nodes for name in node.inputs)
        kept = [
            buffers[n] for n in names if buffers[n].kind in (BufferKind.WEIGHT, BufferKind.STATE)
        ]
        on_host = offload.names
        with ExitStack() as stack:
            self._pool, host = (stack.enter_context(Pool(device.memory, home)) for home in Home)
            self._place(self._pool, [buffer for buffer in kept if buffer.name not in on_host])
            self._place_on_host(host, [buffer for buffer in kept if buffer.name in on_host])
            groups = (group for each in sections for group in expert_groups(each.nodes, buffers))
            self.host = HostWeights(on_host, self._caches(groups, offload))
            self.feed = self._filled(np.zeros(4 * feed_size(limits), np.uint8))
            types = {buffer.type for buffer in kept} & GRID_TYPES
            self.grids = {type: self._filled(grid_of(type).reshape(-1)) for type in types}
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def fill_randomly(self, most_bytes: Mapping[str, int]) -> None:
        """The start of each of those buffers, with halves. Two of them are also a modest f32."""
        whole = {name: self.resident[name][0].region for name in most_bytes}
        regions = [each.part(0, min(each.size, most_bytes[name])) for name, each in whole.items()]
        halves = np.random.default_rng(0).uniform(-2, 2, _RANDOM_HALVES).astype(np.float16)
        size = max((region.size for region in regions), default=halves.nbytes)
        _fill(self._device, regions, np.resize(halves.view(np.uint8), size))

    def _place(self, pool: Pool, buffers: Iterable[Buffer]) -> None:
        most = self._device.info.max_binding_bytes
        parts = [
            (buffer, rows)
            for buffer in buffers
            for rows in slice_rows(buffer, buffer.rows(self._limits.extents_of(buffer)), most)
        ]
        regions = pool.regions([slice_bytes(buffer, len(rows)) for buffer, rows in parts])
        for (buffer, rows), region in zip(parts, regions, strict=True):
            if buffer.kind is BufferKind.STATE and rows.start:
                raise LaharError(f"{buffer} is too large for one binding; lower the context")
            self.resident.setdefault(buffer.name, []).append(Slice(region, rows.start, len(rows)))

    def _place_on_host(self, pool: Pool, weights: Sequence[Buffer]) -> None:
        """The system would grant more than it has, and then end some process."""
        needed = sum(weight.nbytes({}) for weight in weights)
        try:
            if needed and needed > (free := free_host_bytes()):
                raise LaharError(f"only {free:,} are free")
            self._place(pool, weights)
        except LaharError as error:
            raise LaharError(
                f"the host refused {needed:,} bytes for weights that do not fit the device: "
                f"{error}. Close other programs, or lower max_host_memory"
            ) from None

    def _caches(self, groups: Iterable[ExpertGroup], offload: Offload) -> dict[str, ExpertCache]:
        cached = [(g, slots) for g in groups if (slots := offload.slots.get(g.weights[0].name))]
        if not cached:
            return {}
        table_bytes = round_up(8 * (1 + max(n for _, n in cached)), self._device.info.alignment)
        tables = self._filled(np.zeros(len(cached) * table_bytes, np.uint8))
        sizes = [
            part.region.size // group.experts * slots
            for group, slots in cached
            for weight in group.weights
            for part in self.resident[weight.name]
        ]
        regions, caches = iter(self._pool.regions(sizes)), dict[str, ExpertCache]()
        for index, (group, slots) in enumerate(cached):
            own = {w.name: [next(regions) for _ in self.resident[w.name]] for w in group.weights}
            table = tables.part(index * table_bytes, table_bytes)
            caches |= dict.fromkeys(own, ExpertCache(group.experts, slots, table, own))
        return caches

    def _filled(self, data: Array) -> Region:
        _fill(self._device, [region := self._pool.region(data.nbytes)], data)
        return region


def _fill(device: Device, regions: Sequence[Region], data: Array) -> None:
    with Pool(device.memory, Home.HOST) as staging:
        staged = staging.region(data.nbytes)
        staged.view()[:] = data
        with Recording(device, [Copy(staged.part(0, to.size), to) for to in regions]) as upload:
            upload.run()


class _Lane:
    """Staging memory, and the upload that is using it."""

    def __init__(self, device: Device, stack: ExitStack) -> None:
        self.staging = stack.enter_context(Pool(device.memory, Home.HOST))
        self.upload = stack.enter_context(Recording(device, []))
        stack.callback(self.upload.wait)
        self.lent: Array | None = None

    def lend(self, size: int, usual_size: int) -> Array:
        self.upload.wait()
        self.lent = self.staging.at_least(max(size, usual_size)).part(0, size).view()
        return self.lent


class Uploader:
    """Copies pieces of weights into a store, repacking quantised ones on the way."""

    def __init__(self, device: Device, store: GpuStore) -> None:
        self._store = store
        self._stack = ExitStack()
        self._scratch = self._stack.enter_context(Pool(device.memory, Home.DEVICE))
        sizes = (sum(part.region.size for part in parts) for parts in store.resident.values())
        self._piece_bytes = min(PIECE_BYTES, max(sizes, default=0))
        self._threads = self._stack.enter_context(ThreadPoolExecutor(_COPYING_THREADS))
        self._lanes = [_Lane(device, self._stack) for _ in range(_UPLOAD_LANES)]
        self._turns = cycle(self._lanes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def space(self, size: int) -> Array:
        """Staging memory. Given this very array, `write` makes no copy.

        It may be filled while the piece before it is written.
        """
        return next(self._turns).lend(size, self._piece_bytes)

    def write(self, weight: Buffer, offset: int, data: Array) -> None:
        """Starts the upload of `data`, which holds whole rows if the weight is quantised."""
        if weight.name not in self._store.resident:
            return
        lane = next((lane for lane in self._lanes if lane.lent is data), None) or self._copied(data)
        staged = lane.staging.at_least(len(data)).part(0, len(data))
        lane.upload.record(list(self._commands(weight, offset, staged)))
        lane.upload.submit()

    def _copied(self, data: Array) -> _Lane:
        """The next lane, holding `data`. One thread's copy cannot keep up with the bus."""
        space = (lane := next(self._turns)).lend(len(data), self._piece_bytes)
        if len(data) < _SHARED_COPY_BYTES:
            space[:] = data
        else:
            parts = (np.array_split(array, _COPYING_THREADS) for array in (space, data))
            list(self._threads.map(np.copyto, *parts))
        return lane

    def _commands(self, weight: Buffer, offset: int, staged: Region) -> Iterator[Command]:
        parts = self._store.resident[weight.name]
        # The slices of a stack take turns in the file. One slice alone is in the file's order.
        turns = experts_in(weight) if len(parts) > 1 else 1
        turn_bytes, end = weight.nbytes({}) // turns, offset + staged.size
        for turn, part in product(range(offset // turn_bytes, ceil_div(end, turn_bytes)), parts):
            run_bytes = part.rows * weight.row_bytes * experts_in(weight) // turns
            run_offset = turn * turn_bytes + part.first_row * weight.row_bytes
            start = max(offset, run_offset)
            if (size := min(end, run_offset + run_bytes) - start) <= 0:
                continue
            source, at = staged.part(start - offset, size), turn * run_bytes + start - run_offset
            if weight.type.is_quantised:
                yield from self._repack(weight, source, part, at // weight.row_bytes)
            else:
                yield Copy(source, part.region.part(at, size))

    def _repack(self, weight: Buffer, source: Region, part: Slice, row: int) -> Iterator[Command]:
        # Repacking gathers single bytes, which would be slow across the bus.
        scratch = self._scratch.at_least(max(source.size, self._piece_bytes))
        yield Copy(source, scratch.part(0, source.size))
        row_words = device_row_bytes(weight.type, weight.width) // 4
        words = source.size // weight.row_bytes * row_words
        stored = {"TYPE": TYPE_CODES[weight.type], "GGUF_BYTES": weight.type.block_bytes}
        yield Launch(
            kernel("repack", _REPACK_THREADS, COLUMNS=weight.width, **stored),
            {"source": scratch.part(0, round_up(source.size, 4)), "result": part.region},
            {"count": words, "first_word": row * row_words},
            long_x(ceil_div(words, _REPACK_THREADS)),
        )
