"""Holds weights and state in host memory, and runs sections of NumPy ops."""

import time
from collections.abc import Iterable, Sequence

import numpy as np
import trio

from lahar.protocol.graph import Buffer, BufferKind, ExecDomain, Node, OpType, TensorType
from lahar.protocol.graph.signatures import params_of
from lahar.protocol.graph.tensor_types import NUMPY_TYPES
from lahar.protocol.steps import MAX_STEPS_IN_FLIGHT, Limits, Run, feed_index
from lahar.protocol.timing import DispatchInfo
from lahar.protocol.values import Array
from lahar.worker.host.ops import HOST_OPS
from lahar.worker.steps import Finish, Section, StageStep, already_finished, with_steering

# Below this many bytes of operands, a hop to a thread costs more than the ops.
_INLINE_BYTES = 2**18


def _widened(type: TensorType) -> str:
    return "<i4" if type is TensorType.I32 else "<f4"


def _decode(type: TensorType, data: Array) -> Array:
    """The values in whole rows or elements of stored bytes."""
    if type.is_quantised:
        import gguf  # Slow to import, and most workers never need it.

        return gguf.dequantize(data, gguf.GGMLQuantizationType[type.name])
    if type is TensorType.BF16:
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view("<f2" if type is TensorType.F16 else _widened(type))


class HostStore:
    """Weights other than integers are widened to f32 as they arrive."""

    def __init__(self, buffers: Iterable[Buffer], limits: Limits) -> None:
        buffers = list(buffers)
        self._limits = limits
        self._feed = np.zeros(MAX_STEPS_IN_FLIGHT * limits.step_rows, np.int32)
        self.windows = {buffer.name: buffer.window for buffer in buffers if buffer.window}
        self.arrays = {
            buffer.name: np.zeros(
                buffer.sized(limits.extents_of(buffer)),
                NUMPY_TYPES[buffer.type]
                if buffer.kind is BufferKind.STATE
                else _widened(buffer.type),
            )
            for buffer in buffers
            if buffer.kind in (BufferKind.WEIGHT, BufferKind.STATE)
        }

    def write(self, weight: Buffer, offset: int, data: Array) -> None:
        if weight.name in self.arrays:
            values = _decode(weight.type, data)
            start = offset // weight.type.block_bytes * weight.type.block_elements
            self.arrays[weight.name].reshape(-1)[start : start + len(values)] = values

    def keep_sampled(self, step: int, tokens: Array) -> None:
        self._feed[feed_index(step, 0, self._limits) :][: len(tokens)] = tokens.clip(0)

    def with_sampled(self, run: Run) -> Run:
        """The run, with the tokens in place of their names in its steering."""

        def found(names: Array) -> Array:
            return np.where(names < 0, self._feed[(~names).clip(0)], names)

        if not (steering := run.steering):
            return run
        return with_steering(
            run, repeated=found(steering.repeated), generated=found(steering.generated)
        )


class HostSegment:
    def __init__(self, section: Section, store: HostStore) -> None:
        self._section = section
        self._store = store
        self._operands = {name for node in section.nodes for name in node.inputs}
        self._samples = any(node.op is OpType.SAMPLE for node in section.nodes)

    async def launch(self, step: StageStep) -> Finish:
        if self._samples and step.masks:
            started_ns = time.perf_counter_ns()
            await step.receive_masks()
            step.mask_ns += time.perf_counter_ns() - started_ns
        known = self._store.arrays | step.values
        if sum(known[name].nbytes for name in self._operands & known.keys()) < _INLINE_BYTES:
            self._run(step, known)
        else:
            await trio.to_thread.run_sync(self._run, step, known)
        return already_finished

    def _runs_for(self, node: Node, runs: Sequence[Run]) -> Sequence[Run]:
        """With the pages of the node's own caches, or with the tokens that its penalties name."""
        if node.op is OpType.SAMPLE:
            return [*map(self._store.with_sampled, runs)]
        window = next(filter(None, map(self._store.windows.get, node.inputs)), None)
        return [run.in_window(window) for run in runs] if window else runs

    def _run(self, step: StageStep, known: dict[str, Array]) -> None:
        nodes, extents = self._section.nodes_for(step.wanted), step.extents
        last_reader = {name: node.id for node in nodes for name in node.inputs}
        for node in nodes:
            started_ns = time.perf_counter_ns()
            with np.errstate(all="ignore"):
                operands = [known[name] for name in node.inputs]
                result = HOST_OPS[node.op](
                    self._runs_for(node, step.runs), *operands, **params_of(node.at(extents))
                )
            known[name := node.outputs[0]] = result
            if node.op is OpType.SAMPLE and not step.runs[0].is_draft:
                self._store.keep_sampled(step.number, result)
            if name in step.wanted or name in self._section.passes_on:
                step.values[name] = result
            for spent in {name for name in node.inputs if last_reader[name] == node.id}:
                del known[spent]
            elapsed_ns = time.perf_counter_ns() - started_ns
            step.host_ns += elapsed_ns
            if step.timed:
                step.dispatch_ns.append(elapsed_ns)
                step.dispatches.append(
                    DispatchInfo(
                        kernel=f"numpy.{node.params.get('function', node.op)}",
                        domain=ExecDomain.CPU_HOST,
                        nodes=(node.id,),
                    )
                )
        if step.timed:
            step.shapes.append(tuple(node.id for node in nodes))
