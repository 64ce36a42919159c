"""A check that a device computes what NumPy does, before its worker takes any work."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np
import trio

from lahar.protocol.errors import DeviceError
from lahar.protocol.graph import Buffer, Graph, TensorType
from lahar.protocol.steps import Limits, Run
from lahar.worker.checks.tolerance import is_close
from lahar.worker.executor import Executor
from lahar.worker.steps import StageStep

if TYPE_CHECKING:
    from lahar.worker.gpu.backend import Gpu

_WIDTH, _HEAD_DIM, _VOCABULARY, _PROMPT = 128, 16, 48, 17
_LIMITS = Limits(context=64, kv_pages=2, step_tokens=32, step_rows=1)
_RUNS = (
    Run(position=0, count=_PROMPT, pages=(1,), sampled=1),
    Run(position=_PROMPT, count=1, pages=(1,), sampled=1),
)
_COMPARED = ("attention", "residual", "logits")


async def self_test(gpu: "Gpu") -> None:
    """Prefills and decodes with one tiny layer. Raises `DeviceError` if a result is wrong."""
    expected_jobs = await _run(None)
    for step, expected in zip(await _run(gpu.untuned()), expected_jobs, strict=True):
        wrong = [
            name for name in _COMPARED if not is_close(step.values[name], expected.values[name])
        ]
        if wrong or step.values["token"] != step.values["logits"].argmax():
            info = gpu.device.info
            raise DeviceError(
                f"{info.name} ({info.driver}) failed its self-test: the {[*wrong, 'token'][0]} of "
                f"a {'decode' if step.number else 'prefill'} step differs from NumPy's. Update the "
                'driver, or try disable = ["cooperative_matrix", "int8_dot"] in the worker\'s '
                "settings, or use --device cpu"
            )


async def _run(gpu: "Gpu | None") -> list[StageStep]:
    graph, stored = _layer(quantised=gpu is not None)
    steps = []
    with Executor(gpu, graph.nodes, graph.buffers, _LIMITS) as executor:
        await trio.to_thread.run_sync(executor.load, {**graph.inline_weights, **stored})
        for step, run in enumerate(_RUNS):
            tokens = np.arange(run.position, run.position + run.count, dtype=np.int32)
            steps.append(
                StageStep(step, [run], {"tokens": tokens}, frozenset({*_COMPARED, "token"}))
            )
            finish = await executor.launch(steps[-1])
            await finish()
    return steps


def _layer(quantised: bool) -> tuple[Graph, dict[str, bytes]]:
    """The host gets the same weights unquantised, which spares it a slow import."""
    graph, stored, rng = Graph("self-test"), {}, np.random.default_rng(0)

    def matrix(name: str, rows: int) -> Buffer:
        scale, steps = np.float16(2**-10), rng.integers(-127, 128, (rows, _WIDTH), np.int8)
        if not quantised:
            return graph.weight(name, steps * np.float32(scale))
        stored[name] = b"".join(
            scale.tobytes() + block.tobytes() for block in steps.reshape(-1, 32)
        )
        digest = hashlib.sha256(stored[name]).hexdigest()
        return graph.stored_weight(name, steps.shape, TensorType.Q8_0, digest)

    gain = graph.weight("gain", rng.uniform(0.5, 1.5, _WIDTH))
    frequencies = graph.weight("frequencies", 0.5 ** np.arange(_HEAD_DIM // 2))
    halves = graph.weight("halves", rng.normal(0, 0.1, (_WIDTH, _WIDTH)).astype(np.float16))
    x = graph.apply("embed", graph.input("tokens", ("tokens",), "i32"), matrix("e", _VOCABULARY))
    normed = graph.apply("rms_norm_mul", x, gain)
    q, k, v = (graph.apply("matmul", normed, matrix(name, _WIDTH)) for name in "qkv")
    q, k = (graph.apply("rope", part, frequencies) for part in (q, k))
    keys = graph.apply("kv_cache_write", k, graph.state("keys", _WIDTH))
    values = graph.apply("kv_cache_write", v, graph.state("values", _WIDTH))
    attention = graph.apply("flash_attn", q, keys, values, name="attention", head_dim=_HEAD_DIM)
    x = graph.apply("add", x, graph.apply("matmul", attention, halves), name="residual")
    normed = graph.apply("rms_norm_mul", graph.apply("select_rows", x), gain)
    gate, up = (graph.apply("matmul", normed, matrix(name, _VOCABULARY)) for name in "gu")
    graph.apply("sample", graph.apply("swiglu", gate, up, name="logits"), name="token")
    return graph, stored
