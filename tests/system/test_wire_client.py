"""The example client, which knows the protocol only from its page of the manual."""

import re
import subprocess
import sys

import numpy as np
import pytest

import lahar
from support import commands
from support.tools import ROOT


@pytest.mark.full
@pytest.mark.parametrize("has_key", [False, True])
def test_it_submits_a_graph_and_follows_its_timing(tmp_path, monkeypatch, has_key):
    if has_key:
        monkeypatch.setenv("LAHAR_KEY", commands.output(commands.lahar("keygen")).strip())
    matrix = np.random.default_rng(0).normal(size=(9000, 8))
    graph = lahar.Graph()
    x = graph.input("x", ("tokens", 8))
    graph.output(graph.apply("matmul", x, graph.weight("w", matrix), name="y"))
    graph.save(tmp_path / "graph.json")
    with commands.Services(tmp_path) as services:
        services.scheduler()
        services.worker("a", 'device = "auto"')
        services.wait_for("a")
        script = [sys.executable, ROOT / "examples" / "wire_client.py", tmp_path / "graph.json"]
        printed = subprocess.check_output([*script, services.address], text=True)
    values = re.search(r"y \[1, 9000\] (.*)", printed)[1].split()
    np.testing.assert_allclose(np.array(values, float), matrix[:4].sum(-1), atol=1e-5)
    assert re.search(r"GPU nanoseconds by stage: \d+", printed)
