"""Writes a graph that mixes the three domains, runs it on two workers, and checks it with NumPy.

    python examples/mixed_graph.py

It leaves the graph and an input in the working folder, for the command line:

    lahar submit mixed.json --input x=x.npy --workers 2
"""

import numpy as np

import lahar

rng = np.random.default_rng(0)
x = rng.normal(size=(4, 16)).astype(np.float32)
first, second = rng.normal(0, 0.25, (2, 16, 16)).astype(np.float32)

graph = lahar.Graph("mixed")
source = graph.input("x", ("tokens", 16))
skip = graph.apply("matmul", source, graph.weight("first", first), name="skip", layer=0)
shares = graph.apply("softmax", skip, name="shares", layer=0, domain="cpu_host")
moved = graph.apply("copy", shares, name="moved", layer=1, domain="gpu_transfer")
mixed = graph.apply("matmul", moved, graph.weight("second", second), name="mixed", layer=1)
graph.output(graph.apply("add", mixed, skip, name="y", layer=2))
graph.save("mixed.json")
np.save("x.npy", x)

with lahar.local_cluster(workers=2) as address, lahar.connect(address) as client:
    program = client.load(graph)
    for stage in program.stages:
        names = [graph.nodes[id].name for batch in stage.batches for id in batch]
        print(f"{stage.worker} on {stage.device} runs {', '.join(names)}")
    y = program.step({"x": x})["y"]

scores = np.exp(x @ first.T)
expected = scores / scores.sum(axis=1, keepdims=True) @ second.T + x @ first.T
print(f"largest difference from NumPy: {np.abs(y - expected).max():.1e}")
