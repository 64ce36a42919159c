"""Runs convolution.comp as a custom node, checks it with NumPy, and times its workgroup sizes.

    python examples/convolution.py [SIDE]

SIDE is the image's height and width, by default 50.
"""

import math
import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lahar

SPIRV = Path(__file__).with_suffix(".spv").read_bytes()
WORKGROUPS = [(4, 4), (8, 8), (32, 4), (16, 16), (64, 4), (32, 32)]
CHANNELS, OUTPUTS, RADIUS = 8, 16, 2
TIMED_STEPS = 3  # A worker times each dispatch of a program's first three steps.

side = int(sys.argv[1]) if len(sys.argv) > 1 else 50
rng = np.random.default_rng(0)
image = rng.normal(size=(CHANNELS, side, side)).astype(np.float32)
filters = rng.normal(0, 0.1, (OUTPUTS, CHANNELS, 2 * RADIUS + 1, 2 * RADIUS + 1))
biases = rng.normal(size=OUTPUTS)


def with_numpy():
    padded = np.pad(image, [(0, 0), (RADIUS, RADIUS), (RADIUS, RADIUS)])
    patches = sliding_window_view(padded, filters.shape[2:], axis=(1, 2))
    sums = np.einsum("cyxij,ocij->oyx", patches, filters, optimize=True)
    return np.maximum(sums + biases[:, None, None], 0)


def convolution(width, height):
    graph = lahar.Graph("convolution")
    result = graph.custom(
        SPIRV,
        graph.input("image", image.shape),
        graph.weight("filters", filters),
        graph.weight("biases", biases),
        shape=(OUTPUTS, side, side),
        workgroups=(math.ceil(side / width), math.ceil(side / height), OUTPUTS),
        push=image.shape,
        constants={0: width, 1: height, 2: RADIUS},
        name="features",
    )
    graph.output(result)
    return graph


def measure(client, graph):
    """The result, and the nanoseconds of its fastest dispatch."""
    events = []
    with client.load(graph, on_timing=events.append) as program:
        for _ in range(TIMED_STEPS):
            features = program.step({"image": image})["features"]
    steps = [event for event in events if isinstance(event, lahar.StepTimed)]
    return features, min(
        (ns for step in steps for ns in step.stages[0].dispatch_ns), default=math.nan
    )


expected = with_numpy()
flops = 2 * filters.size * side**2
with lahar.local_cluster(allow_custom_kernels=True) as address, lahar.connect(address) as client:
    print(f"{'workgroup':>9} {'time, us':>10} {'GFLOP/s':>9}  difference from NumPy")
    for width, height in WORKGROUPS:
        label = f"{width}x{height}"
        try:
            features, elapsed_ns = measure(client, convolution(width, height))
        except lahar.LaharError as error:
            print(f"{label:>9} {error}")
            continue
        np.testing.assert_allclose(features, expected, atol=1e-4)
        difference = np.abs(features - expected).max()
        print(f"{label:>9} {elapsed_ns / 1e3:10.1f} {flops / elapsed_ns:9.2f}  {difference:.1e}")
