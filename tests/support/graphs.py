"""Small graphs, and their results worked out without Lahar."""

import numpy as np

from lahar import Graph

X = np.random.default_rng(1).normal(size=(5, 32)).astype(np.float32)
_FIRST, _SECOND = np.random.default_rng(2).normal(0, 0.2, (2, 32, 32)).astype(np.float32)


def mixed_graph():
    """Three layers and three domains. The last node reads the first's result, and the input."""
    graph = Graph("mixed")
    x = graph.input("x", ("tokens", 32))
    skip = graph.apply("matmul", x, graph.weight("first", _FIRST), name="skip", layer=0)
    h = graph.apply("softmax", skip, name="on_host", layer=0, domain="cpu_host")
    h = graph.apply("copy", h, name="moved", layer=1, domain="gpu_transfer")
    h = graph.apply("matmul", h, graph.weight("second", _SECOND), name="mixed", layer=1)
    h = graph.apply("sigmoid_mul", h, x, name="gated", layer=2, domain="cpu_host")
    graph.output(graph.apply("add", h, skip, name="y", layer=2))
    return graph


def check_mixed(outputs, x=X):
    skip = x.astype(np.float64) @ _FIRST.T
    softmax = np.exp(skip) / np.exp(skip).sum(-1, keepdims=True)
    expected = x / (1 + np.exp(-softmax @ _SECOND.T)) + skip
    assert list(outputs) == ["y"]
    np.testing.assert_allclose(outputs["y"], expected, rtol=1e-4, atol=1e-4)


def check_serves(client):
    check_mixed(client.submit(mixed_graph(), {"x": X}))
