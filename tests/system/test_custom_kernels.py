"""Custom nodes and compressed caches, as a user submits them."""

import subprocess
import sys

import numpy as np
import pytest

import lahar
from support.attention import Attention
from support.custom import affine, affine_graph, convolution_graph
from support.gpu import assert_close, run_of, run_steps
from support.tools import ROOT

X = np.arange(24, dtype=np.float32).reshape(3, 8)


@pytest.fixture(scope="module")
def client():
    with (
        lahar.local_cluster(allow_custom_kernels=True) as address,
        lahar.connect(address) as client,
    ):
        yield client


def test_a_saved_kernel_runs_after_one_that_was_refused(client, tmp_path):
    with pytest.raises(lahar.LaharError, match=r"node 'convolution'.*shared memory"):
        client.load(convolution_graph({0: 8, 1: 8, 2: 96}))
    affine_graph().save(tmp_path / "graph.json")
    results = client.submit(lahar.Graph.load(tmp_path / "graph.json"), {"x": X})
    assert_close(results["affine"], affine(X), 0)


def test_a_saved_graph_with_a_compressed_cache(client, tmp_path):
    graph = Attention(16, 4, 2, bits=2, window=3)
    steps = [graph.step(run_of(4)), graph.step(run_of(1, 4))]
    graph.save(tmp_path / "graph.json")
    with client.load(lahar.Graph.load(tmp_path / "graph.json")) as program:
        for (_, inputs), expected in zip(steps, run_steps(None, graph, steps), strict=True):
            assert_close(program.step(inputs)["y"], expected.values["y"], 1e-4)


def test_a_worker_runs_no_kernel_unless_it_is_allowed_to():
    with (
        lahar.local_cluster() as address,
        lahar.connect(address) as client,
        pytest.raises(lahar.LaharError, match="allow_custom_kernels"),
    ):
        client.load(affine_graph())


def test_the_convolution_example():
    command = [sys.executable, ROOT / "examples/convolution.py", "19"]
    _, *rows = (line.split() for line in subprocess.check_output(command, text=True).splitlines())
    assert [row[0] for row in rows] == ["4x4", "8x8", "32x4", "16x16", "64x4", "32x32"]
    for _, microseconds, _, difference in rows[:3]:
        assert float(microseconds) > 0
        assert float(difference) < 1e-4
