"""Which workers read weights from a file."""

import numpy as np
import pytest

from lahar import Graph, LaharError
from lahar.protocol import messages as m
from lahar.protocol.weight_files import Stamp
from lahar.worker.download import Download, Policy
from lahar.worker.executor import Executor
from lahar.worker.steps import StageStep
from support.gpu import LIMITS, run_of

# Enough for several threads to share.
VALUES = np.arange(2**21 + 5, dtype=np.float32)


async def copy_of_a_weight_in(path, reads_files):
    graph = Graph()
    graph.output(graph.apply("copy", graph.weight("w", VALUES), name="y"))
    ids = {"epoch": 1, "stage": 0}
    spec = m.BeginStage(
        **ids, batch_count=1, limits=LIMITS, sources=(), routes=(), feed=None, is_from_client=False
    )
    reply = m.WeightInFile(**ids, path=bytes(path), stamp=Stamp.of(path.stat()), offset=3)
    download = Download(spec, lambda _: download.deliver(reply), Policy(reads_files))
    with Executor(None, graph.nodes, graph.buffers, LIMITS) as executor:
        await download.weights(executor)
        await executor.launch(job := StageStep(0, [run_of(1)], {}, frozenset("y")))
    return job.values["y"]


async def test_only_a_schedulers_own_worker_opens_a_file(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abc" + VALUES.tobytes())
    np.testing.assert_array_equal(await copy_of_a_weight_in(path, True), VALUES)
    with pytest.raises(LaharError, match="WeightInFile"):
        await copy_of_a_weight_in(path, False)


async def test_a_file_that_has_shrunk_is_an_error(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abc" + VALUES.tobytes()[:-1])
    with pytest.raises(LaharError, match="weights has changed"):
        await copy_of_a_weight_in(path, True)
