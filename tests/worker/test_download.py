"""Which workers read weights from a file."""

import errno
import random

import numpy as np
import pytest

from lahar import Graph, LaharError
from lahar.protocol import messages as m
from lahar.protocol import system
from lahar.protocol.weight_files import Stamp
from lahar.worker.download import Download, Policy
from lahar.worker.executor import Executor
from lahar.worker.steps import StageStep
from support.gpu import LIMITS, run_of

# Enough for several threads to share.
VALUES = np.arange(2**21 + 5, dtype=np.float32)
IDS = {"epoch": 1, "stage": 0}


async def copy_of_a_weight(gpu, answer, reads_files):
    graph = Graph()
    graph.output(graph.apply("copy", graph.weight("w", VALUES), name="y"))
    spec = m.BeginStage(
        **IDS, batch_count=1, limits=LIMITS, sources=(), routes=(), feed=None, is_from_client=False
    )
    download = Download(spec, lambda want: download.deliver(answer(want)), Policy(reads_files))
    with Executor(gpu, graph.nodes, graph.buffers, LIMITS) as executor:
        await download.weights(executor)
        finish = await executor.launch(job := StageStep(0, [run_of(1)], {}, frozenset("y")))
        await finish()
    return job.values["y"]


async def copy_of_a_weight_in(path, reads_files):
    reply = m.WeightInFile(**IDS, path=bytes(path), stamp=Stamp.of(path.stat()), offset=3)
    return await copy_of_a_weight(None, lambda _: reply, reads_files)


async def test_only_a_schedulers_own_worker_opens_a_file(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abc" + VALUES.tobytes())
    np.testing.assert_array_equal(await copy_of_a_weight_in(path, True), VALUES)
    with pytest.raises(LaharError, match="WeightInFile"):
        await copy_of_a_weight_in(path, False)


async def test_a_file_that_has_shrunk_is_an_error(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abc" + VALUES.tobytes()[:-1])
    with pytest.raises(LaharError, match="weights has changed"):
        await copy_of_a_weight_in(path, True)


async def test_pieces_from_a_file_and_from_messages_share_the_staging_memory(
    gpu, tmp_path, monkeypatch
):
    monkeypatch.setattr("lahar.worker.executor.PIECE_BYTES", 2**18)
    (path := tmp_path / "weights").write_bytes(VALUES.tobytes())
    rng = random.Random(0)

    def answer(want):
        data = VALUES.view(np.uint8)[want.offset :][: want.size]
        place = {"path": bytes(path), "stamp": Stamp.of(path.stat()), "offset": want.offset}
        return rng.choice([m.WeightInFile(**IDS, **place), m.WeightData(**IDS, data=data)])

    np.testing.assert_array_equal(await copy_of_a_weight(gpu, answer, True), VALUES)


async def test_a_file_system_that_cannot_read_into_staging_memory(gpu, tmp_path, monkeypatch):
    def read_at(descriptor, target, offset):
        if not target.base.flags.owndata:
            refused.append(offset)
            raise OSError(errno.EFAULT, "Bad address")
        return real(descriptor, target, offset)

    real, refused = system.read_at, []
    monkeypatch.setattr(system, "read_at", read_at)
    (path := tmp_path / "weights").write_bytes(VALUES.tobytes())
    reply = m.WeightInFile(**IDS, path=bytes(path), stamp=Stamp.of(path.stat()), offset=0)
    np.testing.assert_array_equal(await copy_of_a_weight(gpu, lambda _: reply, True), VALUES)
    assert refused
