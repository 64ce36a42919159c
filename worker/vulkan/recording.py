"""Commands recorded once, to be replayed."""

import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np

from lahar.protocol.values import Array
from lahar.worker.vulkan.api import check, ffi, lib, translated, vk
from lahar.worker.vulkan.commands import Command, Copy, Launch, barriers_before
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import MAX_BINDINGS
from lahar.worker.vulkan.memory import Home, Pool, Region

_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_FOREVER_NS = 2**64 - 1
_WHOLE_TICKS = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT

# Pipeline stages, their write accesses, and all their accesses.
_Scope: TypeAlias = tuple[int, int, int]
_SHADER = (
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_SHADER_READ_BIT,
)
_ANY = (
    _SHADER[0] | vk.VK_PIPELINE_STAGE_TRANSFER_BIT,
    _SHADER[1] | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    _SHADER[2] | vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT,
)
_HOST = (vk.VK_PIPELINE_STAGE_HOST_BIT, 0, vk.VK_ACCESS_HOST_READ_BIT)


class Recording:
    """Runs after all earlier work on the queue. At most one run of it may be in flight.

    A timestamp is taken at the start, after each command in `stamps`, and at the end. A new
    submission starts at each command in `cuts`, and at each further piece of a launch, which keeps
    a driver's watchdog at bay. A run can be held at the cut `pause`, whose length is timed apart.
    """

    def __init__(
        self,
        device: Device,
        commands: Sequence[Command],
        stamps: range = range(0),
        cuts: Sequence[int] = (),
        pause: int | None = None,
    ) -> None:
        self._device = device
        self._stamps, self._cuts, self._pause = stamps, set(cuts), pause
        launches = ((n, each) for n, each in enumerate(commands) if isinstance(each, Launch))
        self._starts = sorted([*cuts, *(n for n, each in launches for _ in each.pieces[1:])])
        self._in_flight = False
        self._begun = 0
        self._last_stamp = len(stamps) + 1
        """The two around a pause come after it."""
        count = self._last_stamp + (1 if pause is None else 3)
        self._stamp_count = count if device.info.timestamp_bits else 0
        self._ticks = np.zeros(self._stamp_count, np.uint64)
        self._ticks_pointer = ffi.from_buffer(self._ticks)
        # Lavapipe answers vkGetQueryPoolResults only once all later work has finished too.
        self._pool = Pool(device.memory, Home.HOST)
        self._copied_ticks: Region | None = None
        if self._stamp_count and device.info.kind == "software":
            self._copied_ticks = self._pool.region(self._ticks.nbytes)
        with translated("recording commands"):
            self._create_objects(len(self._starts) + 1)
        try:
            self.record(commands)
        except BaseException:
            self.close()
            raise
        self._submissions = [
            ffi.new(
                "VkSubmitInfo*",
                {
                    "sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO,
                    "commandBufferCount": 1,
                    "pCommandBuffers": self._buffers + index,
                },
            )
            for index in range(len(self._buffers))
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        handle = self._device.handle
        if self._in_flight:
            lib.vkWaitForFences(handle, 1, self._fence, True, _FOREVER_NS)
        lib.vkDestroyFence(handle, self._fence[0], ffi.NULL)
        lib.vkDestroyCommandPool(handle, self._command_pool, ffi.NULL)
        lib.vkDestroyDescriptorPool(handle, self._descriptor_pool, ffi.NULL)
        lib.vkDestroyQueryPool(handle, self._queries, ffi.NULL)
        self._pool.clear()

    def record(self, commands: Sequence[Command]) -> None:
        """Replaces the commands. Drivers take milliseconds to make the objects that this reuses."""
        assert not self._in_flight
        launches = [command for command in commands if isinstance(command, Launch)]
        self._device.pipelines.compile(launch.kernel for launch in launches)
        with translated("recording commands"):
            self._clear_descriptors(len(launches))
            lib.vkResetCommandPool(self._device.handle, self._command_pool, 0)
            self._record(commands, self._stamps, self._cuts)

    def begin(self) -> None:
        """Submits only the commands before the pause. `submit` must follow."""
        assert self._pause is not None
        self._begun = 1 + self._starts.index(self._pause)
        for submission in self._submissions[: self._begun]:
            self._device.submit(submission)

    def submit(self) -> None:
        assert not self._in_flight
        rest, self._begun = self._submissions[self._begun : -1], 0
        for submission in rest:
            self._device.submit(submission)
        self._device.submit(self._submissions[-1], self._fence[0])
        self._in_flight = True

    def wait(self, timeout_ns: int = _FOREVER_NS) -> bool:
        """Whether the run has finished."""
        if not self._in_flight:
            return True
        handle = self._device.handle
        result = lib.vkWaitForFences(handle, 1, self._fence, True, timeout_ns)
        if result == vk.VK_TIMEOUT:
            return False
        check(result, "running a step")
        lib.vkResetFences(handle, 1, self._fence)
        self._in_flight = False
        return True

    def run(self) -> None:
        self.submit()
        self.wait()

    def intervals_ns(self) -> list[int]:
        """The time between consecutive timestamps of the finished run. Empty without a clock."""
        if not self._stamp_count:
            return []
        if self._copied_ticks:
            self._ticks[:] = self._copied_ticks.view().view(np.uint64)
        else:
            arguments = (
                0,
                self._stamp_count,
                self._ticks.nbytes,
                self._ticks_pointer,
                8,
                _WHOLE_TICKS,
            )
            result = lib.vkGetQueryPoolResults(self._device.handle, self._queries, *arguments)
            check(result, "reading timestamps")
        intervals = self._between(self._ticks[: self._last_stamp + 1])
        if self._pause is not None:
            at = bisect_left(self._stamps, self._pause)
            intervals[at] = max(0, intervals[at] - self.paused_ns())
        return intervals

    def paused_ns(self) -> int:
        """How long the device idled at the pause, which `intervals_ns` read and left out."""
        return sum(self._between(self._ticks[self._last_stamp + 1 :]))

    def began_ns(self) -> int:
        """The first timestamp that `intervals_ns` read, on the device's own clock."""
        # Some counters hold the date, which a float would round.
        scaled_period = round(self._device.info.timestamp_period_ns * 2**24)
        return (int(self._ticks[0]) * scaled_period >> 24) % 2**62

    def _between(self, ticks: Array) -> list[int]:
        info = self._device.info
        return [
            round(elapsed_ticks(before, after, info.timestamp_bits) * info.timestamp_period_ns)
            for before, after in pairwise(ticks.tolist())
        ]

    def _create_objects(self, buffer_count: int) -> None:
        handle, family = self._device.handle, self._device.info.queue_family
        self._fence = ffi.new("VkFence[]", [vk.vkCreateFence(handle, vk.VkFenceCreateInfo(), None)])
        self._command_pool = vk.vkCreateCommandPool(
            handle, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family), None
        )
        allocate = vk.VkCommandBufferAllocateInfo(
            commandPool=self._command_pool, commandBufferCount=buffer_count
        )
        self._buffers = vk.vkAllocateCommandBuffers(handle, allocate)
        self._descriptor_pool, self._descriptor_sets = ffi.NULL, 0
        self._queries = ffi.NULL
        if self._stamp_count:
            queries = vk.VkQueryPoolCreateInfo(
                queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._stamp_count
            )
            self._queries = vk.vkCreateQueryPool(handle, queries, None)

    def _clear_descriptors(self, sets: int) -> None:
        handle = self._device.handle
        if sets > self._descriptor_sets:
            sizes = [vk.VkDescriptorPoolSize(_STORAGE, sets * MAX_BINDINGS)]
            create = vk.VkDescriptorPoolCreateInfo(maxSets=sets, pPoolSizes=sizes)
            larger = vk.vkCreateDescriptorPool(handle, create, None)
            lib.vkDestroyDescriptorPool(handle, self._descriptor_pool, ffi.NULL)
            self._descriptor_pool, self._descriptor_sets = larger, sets
        elif sets:
            lib.vkResetDescriptorPool(handle, self._descriptor_pool, 0)

    def _record(self, commands: Sequence[Command], stamps: range, cuts: set[int]) -> None:
        def following(buffer: Any) -> Any:
            vk.vkEndCommandBuffer(buffer)
            vk.vkBeginCommandBuffer(buffer := next(buffers), vk.VkCommandBufferBeginInfo())
            return buffer

        buffers = iter(self._buffers)
        vk.vkBeginCommandBuffer(buffer := next(buffers), vk.VkCommandBufferBeginInfo())
        if self._stamp_count:
            lib.vkCmdResetQueryPool(buffer, self._queries, 0, self._stamp_count)
        _barrier(buffer, _ANY, _ANY)
        self._stamp(buffer, 0)
        waits = barriers_before(commands)
        scopes = _barrier_scopes(commands, waits)
        for index, command in enumerate(commands):
            if index == self._pause:
                self._stamp(buffer, self._last_stamp + 1)
                self._stamp(buffer := following(buffer), self._last_stamp + 2)
            elif index in cuts:
                buffer = following(buffer)
            if waits[index]:
                _barrier(buffer, *next(scopes))
            if isinstance(command, Copy):
                _record_copy(buffer, command)
            elif command.pieces:
                descriptors = self._describe(command)
                for number, (first, groups) in enumerate(command.pieces):
                    if number:
                        # The pieces write different parts of one range, which validation can't see.
                        _barrier(buffer := following(buffer), _SHADER, _SHADER)
                    self._bind(buffer, command, descriptors)
                    lib.vkCmdDispatchBase(buffer, *first, *groups)
            else:
                self._bind(buffer, command, self._describe(command))
                lib.vkCmdDispatch(buffer, *command.groups)
            if index in stamps:
                self._stamp(buffer, 1 + stamps.index(index))
        self._stamp(buffer, self._last_stamp)
        if self._copied_ticks:
            target = (self._copied_ticks.allocation.buffer, 0, 8, _WHOLE_TICKS)
            lib.vkCmdCopyQueryPoolResults(buffer, self._queries, 0, self._stamp_count, *target)
        _barrier(buffer, _ANY, _HOST)
        vk.vkEndCommandBuffer(buffer)

    def _stamp(self, buffer: Any, query: int) -> None:
        if self._stamp_count:
            stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            lib.vkCmdWriteTimestamp(buffer, stage, self._queries, query)

    def _bind(self, buffer: Any, launch: Launch, descriptors: Any) -> None:
        pipeline, layout = self._device.pipelines[launch.kernel]
        lib.vkCmdBindPipeline(buffer, _COMPUTE, pipeline)
        lib.vkCmdBindDescriptorSets(
            buffer, _COMPUTE, layout.pipeline, 0, 1, descriptors, 0, ffi.NULL
        )
        if fields := launch.kernel.shader.push:
            push = struct.pack("".join(fields.values()), *(launch.push[name] for name in fields))
            stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
            lib.vkCmdPushConstants(buffer, layout.pipeline, stage, 0, len(push), push)

    def _describe(self, launch: Launch) -> Any:
        layout = self._device.pipelines[launch.kernel][1].descriptors
        handle, shader = self._device.handle, launch.kernel.shader
        layouts = ffi.new("VkDescriptorSetLayout[]", [layout])
        kind = vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO
        allocate = ffi.new(
            "VkDescriptorSetAllocateInfo*", (kind, ffi.NULL, self._descriptor_pool, 1, layouts)
        )
        made = ffi.new("VkDescriptorSet[1]")
        check(lib.vkAllocateDescriptorSets(handle, allocate, made), "recording commands")
        # An unused binding repeats a used one of like access, and so adds no hazard.
        spare = {False: launch.reads[0], True: launch.writes[0]}
        regions = [launch.bindings.get(n) or spare[n in shader.writes] for n in shader.slots]
        ranges = ffi.new(
            "VkDescriptorBufferInfo[]", [(r.allocation.buffer, r.offset, r.size) for r in regions]
        )
        # The layout has no gaps, so one write runs on through all of its bindings.
        kind = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        write = (kind, ffi.NULL, made[0], 0, 0, len(regions), _STORAGE, ffi.NULL, ranges)
        lib.vkUpdateDescriptorSets(handle, 1, ffi.new("VkWriteDescriptorSet*", write), 0, ffi.NULL)
        return made


def elapsed_ticks(before: int, after: int, bits: int) -> int:
    """Allows for a counter that wraps. Stamps of overlapping work may be slightly out of order."""
    elapsed = (after - before) % (1 << bits)
    return elapsed if elapsed < 1 << bits - 1 else 0


def _barrier_scopes(
    commands: Sequence[Command], waits: Sequence[bool]
) -> Iterator[tuple[_Scope, _Scope]]:
    """What each barrier orders. It leaves the transfer stage out where no copy is beside it."""
    has_copy = [False]
    for command, starts_group in zip(commands, waits, strict=True):
        if starts_group:
            has_copy.append(False)
        has_copy[-1] |= isinstance(command, Copy)
    for before, after in pairwise(has_copy):
        yield (_ANY, _ANY) if before or after else (_SHADER, _SHADER)


def _barrier(buffer: Any, before: _Scope, after: _Scope) -> None:
    kind = vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER
    barrier = ffi.new("VkMemoryBarrier*", (kind, ffi.NULL, before[1], after[2]))
    lib.vkCmdPipelineBarrier(buffer, before[0], after[0], 0, 1, barrier, 0, ffi.NULL, 0, ffi.NULL)


def _record_copy(buffer: Any, copy: Copy) -> None:
    source, target = copy.source, copy.target
    span = ffi.new("VkBufferCopy*", (source.offset, target.offset, source.size))
    lib.vkCmdCopyBuffer(buffer, source.allocation.buffer, target.allocation.buffer, 1, span)
