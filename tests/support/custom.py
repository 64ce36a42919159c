"""Graphs around the kernels in examples/ and tests/data/."""

import struct

import numpy as np

from lahar.protocol.graph import Graph
from support.tools import ROOT

CONVOLUTION = (ROOT / "examples/convolution.spv").read_bytes()
AFFINE = (ROOT / "tests/data/affine.spv").read_bytes()
COPY = (ROOT / "tests/data/copy.spv").read_bytes()
GAINS = np.float32([1, 2, 3, 4])


def add_affine(graph, x, spirv=AFFINE, gains=GAINS, **changes):
    settings = {
        "shape": x.shape,
        "workgroups": (x.shape[0],),
        "bindings": (11, 2, 5),
        "push": (x.width, 2, 0.25, -3, 7),
        "constants": {7: 5, 1: True, 2: 10, 3: -20},
        "name": "affine",
    } | changes
    return graph.custom(spirv, x, graph.weight(f"{settings['name']}.gains", gains), **settings)


def affine(x):
    return -(x * np.tile(GAINS, 2) * 2 + 0.25 + np.tile(np.float32([-3, 7]), 4) + 10 - 20)


def affine_graph(**changes):
    graph = Graph()
    graph.output(add_affine(graph, graph.input("x", ("tokens", 8)), **changes))
    return graph


def convolution_graph(constants, spirv=CONVOLUTION):
    graph = Graph()
    operands = [graph.input(name, (1,)) for name in ("image", "filters", "biases")]
    settings = {"shape": (1,), "workgroups": (1,), "push": (1, 1, 1), "name": "convolution"}
    graph.output(graph.custom(spirv, *operands, constants=constants, **settings))
    return graph


def patched(spirv, opcode, change):
    """`change` takes and gives the operands of each instruction with this opcode."""
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    result, at = list(words[:5]), 5
    while at < len(words):
        count, found = divmod(words[at], 2**16)
        operands = list(words[at + 1 : at + count])
        operands = change(operands) if found == opcode else operands
        result += [len(operands) + 1 << 16 | found, *operands]
        at += count
    return struct.pack(f"<{len(result)}I", *result)
