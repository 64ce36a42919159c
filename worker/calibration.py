"""Times this device's kernels on transformer layers of two sizes, for the planner."""

import platform
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import trio
from threadpoolctl import threadpool_info

from lahar.protocol.graph import Buffer, Graph, TensorType
from lahar.protocol.measures import Speeds
from lahar.protocol.paths import cache_dir, locked, read_cached, write_cached
from lahar.protocol.steps import Limits, Run
from lahar.protocol.system import is_overloaded
from lahar.protocol.values import Frozen
from lahar.worker.executor import Executor
from lahar.worker.host.machine import free_host_bytes, last_cache_bytes
from lahar.worker.steps import StageStep

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

_LAYERS, _HEAD_DIM, _DEPTH, _PREFILL = 4, 64, 64, 64
_WIDTHS = (4096, 2048, 1024, 512)
_BYTES_PER_SQUARED_WIDTH = 8 * _LAYERS
# Of one layer, in f32.
_HOST_BYTES_PER_SQUARED_WIDTH = 52
_CACHES_OUTGROWN = 8
# At the read probe's rate, a step of the larger graph takes no longer.
_LONGEST_STEP_NS = 5e6
_KEPT_IF_BUSY_S = 900
_FEWEST_STEPS, _DISTINCT_ROWS = 3, 16
# An idle GPU is slow to raise its clocks.
_GPU_SECONDS = 1.5
_HOST_SECONDS = 0.5
"""For each layer."""


@dataclass(frozen=True)
class _Timing:
    nodes: int
    weight_bytes: int
    flops: int
    decode_ns: float
    handover_ns: float
    further_token_ns: float


class _Kept(Frozen):
    speeds: Speeds
    until: float | None

    def is_fresh(self) -> bool:
        return self.until is None or time.time() < self.until


async def calibrate(
    gpu: "Gpu | None", max_memory: int | None, ample_bytes: int | None = None
) -> Speeds | None:
    """Measured once for each device, driver and size.

    None if it would have to measure, and either has no room to or has `ample_bytes` free.
    """
    room = min(gpu.report().free_bytes if gpu else free_host_bytes(), max_memory or 2**63)
    if not (widths := _widths(gpu, room)):
        return None
    cache_name = f"speeds/{_device_key(gpu)}-{widths[0]}.json"
    # Workers that start together would slow one another, so one measures for all.
    with locked(cache_dir() / "speeds"):
        with suppress(ValueError):
            if (kept := _Kept.model_validate_json(read_cached(cache_name))).is_fresh():
                return kept.speeds
        if ample_bytes and room >= ample_bytes:
            return None
        is_busy = is_overloaded()
        speeds = await _measure(gpu, widths, room)
        kept = _Kept(speeds=speeds, until=time.time() + _KEPT_IF_BUSY_S if is_busy else None)
        write_cached(cache_name, kept.model_dump_json().encode())
    return speeds


async def _measure(gpu: "Gpu | None", widths: tuple[int, int], room: int) -> Speeds:
    if gpu and gpu.device.info.kind == "software":
        # Compiling is slow there, and arithmetic is all that takes time.
        only = await _time(gpu, _WIDTHS[-1], layers=1)
        gbps, tflops = only.weight_bytes / only.decode_ns, only.flops / only.decode_ns / 1000
        return Speeds(
            node_ns=0,
            quantised_gbps=gbps,
            plain_gbps=4 * gbps,
            tflops=tflops,
            handover_ns=only.handover_ns,
        )
    layers = _LAYERS if gpu else _host_layers(widths[0], room)
    large = await _time(gpu, widths[0], layers)
    return _fitted(large, await _time(gpu, widths[1], layers, with_prefill=True), gpu)


def _fitted(large: _Timing, small: _Timing, gpu: "Gpu | None") -> Speeds:
    # Noise must not make bytes free, or nodes negative.
    slope = (large.decode_ns - small.decode_ns) / (large.weight_bytes - small.weight_bytes)
    average = large.decode_ns / large.weight_bytes
    byte_ns = min(max(slope, average / 10), average)
    return Speeds(
        node_ns=max(0, small.decode_ns - byte_ns * small.weight_bytes) / small.nodes,
        quantised_gbps=1 / byte_ns,
        plain_gbps=gpu.bandwidth_gbps if gpu else 1 / byte_ns,
        tflops=small.flops / small.further_token_ns / 1000,
        handover_ns=small.handover_ns,
    )


def _widths(gpu: "Gpu | None", room: int) -> tuple[int, int] | None:
    """The larger graph should be well past the caches."""
    if not gpu:
        most = _host_bytes(room)
        fitting = (w for w in _WIDTHS if _HOST_BYTES_PER_SQUARED_WIDTH * w * w <= most)
        return next(((width, max(256, width // 4)) for width in fitting), None)
    most = min(room / 2, max(gpu.bandwidth_gbps * _LONGEST_STEP_NS, 2**24))
    return next(((w, w // 2) for w in _WIDTHS if _BYTES_PER_SQUARED_WIDTH * w * w <= most), None)


def _host_bytes(room: int) -> float:
    return min(room / 8, _CACHES_OUTGROWN * last_cache_bytes())


def _host_layers(width: int, room: int) -> int:
    return max(1, round(_host_bytes(room) / (_HOST_BYTES_PER_SQUARED_WIDTH * width * width)))


def _device_key(gpu: "Gpu | None") -> str:
    if not gpu:
        threads = (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return f"{platform.machine()}-{max(threads, default=0)}"
    from lahar.worker.vulkan.pipelines import cache_key

    info = gpu.device.info
    return f"{cache_key(info)}-{info.int8_dot:d}-{info.tile}"


async def _time(gpu: "Gpu | None", width: int, layers: int, with_prefill: bool = False) -> _Timing:
    graph = _layers(width, TensorType.Q4_K if gpu else TensorType.F32, layers)
    seconds = _GPU_SECONDS if gpu and gpu.device.info.kind != "software" else _HOST_SECONDS * layers
    limits = Limits(context=2 * _DEPTH, kv_pages=2, step_tokens=_PREFILL, step_rows=1)
    with Executor(gpu, graph.nodes, graph.buffers, limits) as executor:
        await trio.to_thread.run_sync(_fill, executor)
        decode_ns, wall_ns = await _step_ns(executor, width, 1, seconds)
        prefill_ns = (await _step_ns(executor, width, _PREFILL, seconds))[0] if with_prefill else 0
    costs = [graph.cost(node.id) for node in graph.nodes]
    return _Timing(
        nodes=len(costs),
        weight_bytes=sum(cost.weight_bytes for cost in costs),
        flops=sum(cost.flops for cost in costs),
        decode_ns=decode_ns,
        handover_ns=max(0, wall_ns - decode_ns),
        further_token_ns=max(prefill_ns - decode_ns, decode_ns / 4) / (_PREFILL - 1),
    )


def _fill(executor: Executor) -> None:
    """With a few random rows, repeated. The tuner could check no kernel on weights that cancel."""
    from lahar.worker.checks.weights import random_weights  # Slow to import, and seldom needed.

    rng = np.random.default_rng(0)
    for weight, offset, size in executor.pieces():
        spread = weight.width**-0.5 if len(weight.shape) > 1 else 1
        rows = random_weights(rng, weight.type, (_DISTINCT_ROWS, weight.width), spread)
        executor.write(weight, offset, np.resize(rows.reshape(-1).view(np.uint8), size))
    executor.finish_loading()


async def _step_ns(
    executor: Executor, width: int, tokens: int, seconds: float
) -> tuple[float, float]:
    """A step's time on the device, and by the wall's clock."""
    run = Run(position=_DEPTH, count=tokens, pages=(0, 1))
    x, times = np.ones((tokens, width), np.float32), list[tuple[int, int]]()
    deadline = float("inf")
    while len(times) <= _FEWEST_STEPS or time.perf_counter() < deadline:
        step, started_ns = StageStep(0, [run], {"x": x}, frozenset({"y"})), time.perf_counter_ns()
        await (await executor.launch(step))()
        wall_ns = time.perf_counter_ns() - started_ns
        times.append((step.gpu_ns or step.host_ns or wall_ns, wall_ns))
        deadline = min(deadline, time.perf_counter() + seconds)
    # The first steps compile, and find the clocks low.
    device_ns, whole_ns = np.median(times[len(times) // 2 :], axis=0)
    return float(device_ns), float(whole_ns)


def _layers(width: int, type: TensorType, count: int) -> Graph:
    graph = Graph("calibration")
    x = graph.input("x", ("tokens", width))
    gain = graph.stored_weight("gain", (width,), "f32", "0" * 64)
    frequencies = graph.stored_weight("frequencies", (_HEAD_DIM // 2,), "f32", "0" * 64)

    def project(x: Buffer, rows: int) -> Buffer:
        name = f"matrix {graph.node_count()}"
        return graph.apply("matmul", x, graph.stored_weight(name, (rows, x.width), type, "0" * 64))

    for layer in range(count):
        normed = graph.apply("rms_norm_mul", x, gain)
        q, k, v = (project(normed, rows) for rows in (width, width // 4, width // 4))
        q, k = (graph.apply("rope", part, frequencies) for part in (q, k))
        keys = graph.apply("kv_cache_write", k, graph.state(f"keys {layer}", k.width))
        values = graph.apply("kv_cache_write", v, graph.state(f"values {layer}", v.width))
        attention = graph.apply("flash_attn", q, keys, values, head_dim=_HEAD_DIM)
        x = graph.apply("add", x, project(attention, width))
        normed = graph.apply("rms_norm_mul", x, gain)
        gate, up = (project(normed, 7 * width // 512 * 256) for _ in range(2))
        down = project(graph.apply("swiglu", gate, up), width)
        x = graph.apply("add", x, down, name="y" if layer == count - 1 else None)
    return graph
