"""Times the KV cache's ops on one GPU, in each mode: `python benchmarks/kv_cache.py`.

The heads are an 8B Llama's. Eight layers each have a cache, so that none stays in the GPU's own.
"""

import argparse
from statistics import median

import numpy as np
import trio

from lahar.protocol.graph import Graph
from lahar.protocol.graph.turboquant import random_rotation
from lahar.protocol.steps import Limits, Run, pages_for
from lahar.worker.executor import Executor
from lahar.worker.gpu.backend import Gpu, open_gpu
from lahar.worker.steps import StageStep
from lahar.worker.vulkan.info import choose_device

HEAD_DIM, HEADS, KV_HEADS, LAYERS = 128, 32, 8, 8
# The bits of a compressed cache, and the parameters of attention.
MODES: dict[str, tuple[int, dict[str, int]]] = {
    "f16": (0, {}),
    "tq4": (4, {}),
    "tq3": (3, {}),
    "f16-window-1024": (0, {"window": 1024}),
}


def layers_of(bits: int, params: dict[str, int]) -> Graph:
    graph = Graph()
    x = graph.input("q", ("tokens", HEADS * HEAD_DIM))
    k, v = (graph.input(name, ("tokens", KV_HEADS * HEAD_DIM)) for name in "kv")
    rotation = graph.weight("rotation", random_rotation(HEAD_DIM))
    for layer in range(LAYERS):
        names = f"keys.{layer}", f"values.{layer}"
        if bits:
            keys, values = (graph.compressed_state(n, k.width, HEAD_DIM, bits) for n in names)
            graph.apply("tq_compress_keys", k, keys, rotation, bits=bits)
            graph.apply("tq_compress_values", v, values, rotation, bits=bits)
            sums = graph.apply("tq_attention", x, keys, values, rotation, bits=bits, **params)
            x = graph.apply("tq_decompress_values", sums, rotation)
        else:
            keys, values = (graph.state(name, k.width) for name in names)
            graph.apply("kv_cache_write", k, keys)
            graph.apply("kv_cache_write", v, values)
            x = graph.apply("flash_attn", x, keys, values, head_dim=HEAD_DIM, **params)
    return graph


async def measure(gpu: Gpu, graph: Graph, depth: int, prompt: int, repeats: int) -> list[float]:
    """Microseconds a layer: to decode at the depths of `prompt` and `depth`, then to prefill."""
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal((prompt, graph.buffers[name].width), "f") for name in "qkv"}
    limits = Limits(context=depth, kv_pages=pages_for(depth), step_tokens=prompt, step_rows=1)
    with Executor(gpu, graph.nodes, graph.buffers, limits) as executor:
        executor.load(graph.inline_weights)

        async def step_us(tokens: int, end: int) -> float:
            run = Run(position=end - tokens, count=tokens, pages=tuple(range(pages_for(end))))
            values = {name: rows[:tokens] for name, rows in inputs.items()}
            job = StageStep(0, [run], values, frozenset(), timed=True)
            await (await executor.launch(job))()
            return sum(job.dispatch_ns) / 1e3 / LAYERS

        for end in range(prompt, depth + 1, prompt):
            await step_us(prompt, end)
        cases = [(tokens, end) for tokens in (1, prompt) for end in (prompt, depth)]
        return [median([await step_us(*case) for _ in range(repeats)]) for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--depth", type=int, default=8192, help="a multiple of the prompt")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    depth, prompt = options.depth, options.prompt
    with open_gpu(lambda devices: choose_device(devices, "auto")) as gpu:
        print(f"{gpu.device.info.name}, microseconds a layer")
        titles = [f"{phase} to {end}" for phase in ("decode", "prefill") for end in (prompt, depth)]
        print("".join(f"{title:>17}" for title in ["", *titles]))
        for mode in options.modes:
            graph = layers_of(*MODES[mode])
            times = trio.run(measure, gpu, graph, depth, prompt, options.repeats)
            print(f"{mode:17}" + "".join(f"{us:17.1f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
