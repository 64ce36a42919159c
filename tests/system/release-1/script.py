"""A user's script. It saves `attention.json` in the working folder, and prints its results."""

import json
import sys

import numpy as np
import trio

import lahar


def attention():
    """Inline weights of both types, two KV caches, and the three domains."""
    square = np.sin(np.arange(256)).reshape(16, 16) / 2
    graph = lahar.Graph("attention")
    x = graph.input("x", ("tokens", 16))
    queries = graph.apply("matmul", x, graph.weight("w", square.astype(np.float16)), layer=0)
    turned = graph.apply("rope", x, graph.weight("frequencies", [1, 0.3, 0.1, 0.03]), layer=0)
    keys = graph.apply("kv_cache_write", turned, graph.state("keys", 16), layer=0)
    values = graph.apply("kv_cache_write", x, graph.state("values", 16), layer=0)
    near = graph.apply("flash_attn", queries, keys, values, head_dim=8, window=3, layer=0)
    far = graph.apply(lahar.OpType.FLASH_ATTN, queries, keys, values, head_dim=8, layer=0)
    moved = graph.apply("copy", near, layer=1, domain="gpu_transfer")
    shares = graph.apply("softmax", far, layer=1, domain=lahar.ExecDomain.CPU_HOST)
    graph.output(graph.apply("add", moved, shares, name="y", layer=1))
    graph.validate()
    return graph


def sketch():
    graph = lahar.Graph("sketch")
    graph.set_hardware_context(lahar.HardwareInfo(bandwidth_gbps=576, compute_units=64))
    norm = graph.add_node(lahar.OpType.RMS_NORM_MUL, "norm")
    head = graph.add_node(lahar.OpType.DMMV, "head")
    graph.add_dependency(head, norm)
    graph.set_workgroups(head, 2000)
    graph.set_cost_estimate(head, weight_bytes=260_000_000, flops=260_000_000)
    return graph


async def ask(address, model, prompt):
    async with lahar.connect_async(address) as client:
        program = await client.load(model.graph, weights=model.weights, context=64, sequences=2)
        with program.generate(prompt, max_tokens=4) as tokens:
            return [token async for token in tokens]


def results(address, folder):
    model, events = lahar.Model(folder), []
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "What is a lahar?"}])
    found = {"prompt": prompt, "bottleneck": sketch().analyze().hotspots[0].bottleneck}
    with lahar.connect(address) as client:
        attention().save("attention.json")
        outputs = client.submit(attention(), {"x": np.eye(5, 16)}, on_timing=events.append)
        found["y"] = outputs["y"].astype(float).round(4).tolist()
        found["events"] = sorted({type(event).__name__ for event in events})
        with client.load(model.graph, weights=model.weights, context=128) as program:
            found["layers"] = [stage.layers for stage in program.stages]
            found["greedy"] = list(program.generate(prompt, max_tokens=8))
            how = lahar.Sampling(temperature=0.8, top_p=0.95, seed=1, presence_penalty=0.5)
            stops = model.tokenizer.stop_tokens
            drawn = program.generate(prompt, max_tokens=8, sampling=how, stop_tokens=stops)
            found["drawn"] = [model.tokenizer.decode(list(drawn)), drawn.finish_reason]
            found["stepped"] = program.step({"tokens": prompt})["next_token"].tolist()
            try:
                program.step({"words": prompt})
            except lahar.LaharError as error:
                found["refusal"] = type(error).__name__
        found["workers"] = [worker.name for worker in client.status().workers]
    return found | {"awaited": trio.run(ask, address, model, prompt)}


if __name__ == "__main__":
    with lahar.local_cluster(workers=2, device="cpu") as address:
        print(json.dumps(results(address, sys.argv[1])))
