"""However a command ends, it leaves no process and no temporary folder."""

import json
import os
import re
import signal
import subprocess
import tempfile
from itertools import filterfalse
from pathlib import Path

import psutil
import pytest

import lahar
from support.commands import LAHAR, complaint, eventually, is_gone, lahar_process, worker_processes
from support.graphs import check_serves
from support.models import read_safetensors, tiny_checkpoint, write_safetensors

ENDINGS = pytest.mark.parametrize(
    "ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)


@pytest.fixture(scope="module")
def endless_run(tmp_path_factory):
    """With a head of zeros, a model says the same letter for ever."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("endless"))
    weights = dict(read_safetensors(folder / "model.safetensors"))
    head = weights["lm_head.weight"] * 0
    head[70], head[71] = 1, -1
    write_safetensors(folder / "model.safetensors", weights | {"lm_head.weight": head})
    return [
        "run",
        str(folder),
        "a",
        "--temperature=0",
        "-n100000",
        "--context=100000",
        "--workers=2",
    ]


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def two_workers(parent):
    eventually(lambda: len(worker_processes(parent.pid)) == 2)
    return worker_processes(parent.pid)


def end_and_check(parent, ending, temporary):
    workers = two_workers(parent)
    assert list(temporary.glob("lahar-*"))
    # A terminal sends Ctrl-C to the whole process group.
    os.killpg(parent.pid, ending)
    parent.wait()
    try:
        eventually(lambda: all(map(is_gone, workers)))
    finally:
        for worker in filterfalse(is_gone, workers):
            worker.kill()
    assert list(temporary.iterdir()) == []
    assert "Traceback" not in parent.log()


@ENDINGS
def test_while_the_workers_start(services, endless_run, temporary, ending):
    parent = services.start(*endless_run, env={"TMPDIR": str(temporary)})
    end_and_check(parent, ending, temporary)


@ENDINGS
def test_while_tokens_stream(services, endless_run, temporary, tmp_path, ending):
    flags = ["--out=out", "--device=auto" if ending == signal.SIGKILL else "--device=cpu"]
    parent = services.start(*endless_run, *flags, env={"TMPDIR": str(temporary)})
    # Lavapipe may compile for a minute first.
    eventually(lambda: "ccc" in parent.log().replace("d", "c"), patience_s=180)
    end_and_check(parent, ending, temporary)
    if ending == signal.SIGINT:
        assert parent.returncode == 130
        assert json.loads((tmp_path / "out" / "report.json").read_text())["measured"]["phases"]


@ENDINGS
def test_while_up_serves(services, temporary, ending):
    flags = ["--listen", services.address, "--workers=2", "--device=cpu"]
    parent = services.start("up", *flags, env={"TMPDIR": str(temporary)})
    services.wait_for("worker-0", "worker-1")
    end_and_check(parent, ending, temporary)


def test_a_worker_that_was_started_early_and_is_not_needed_ends(services):
    parent = services.start("up", "--listen", services.address, "--workers=0")
    eventually(lambda: "listening" in parent.log())
    eventually(lambda: not psutil.Process(parent.pid).children())
    assert parent.poll() is None


def test_run_outlives_one_worker_and_gives_one_error_for_the_last(services, endless_run):
    parent = services.start(*endless_run, "--device=cpu")
    eventually(parent.log)
    dying, other = two_workers(parent)
    dying.kill()
    eventually(lambda: len(parent.log().partition("disconnected")[2]) > 1000)
    other.kill()
    assert parent.wait() == 2
    assert re.search(
        r"lahar: worker 'worker-.' disconnected, and no worker is left.*\n$", parent.log()
    )


def test_a_reader_that_leaves_ends_the_run(endless_run):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*LAHAR, *endless_run, "--device=cpu"], **pipes) as parent:
        parent.stdout.read(1)
        workers = two_workers(parent)
        parent.stdout.close()
        assert parent.stderr.read() == b""
    assert all(map(is_gone, workers))


def test_workers_that_cannot_start_give_one_error(endless_run, temporary):
    result = lahar_process(*endless_run, "--device=no such", env={"TMPDIR": str(temporary)})
    assert "no device matches 'no such'" in complaint(result)
    assert list(temporary.iterdir()) == []


def test_a_temporary_folder_too_deep_for_a_socket(tmp_path, monkeypatch):
    (deep := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with lahar.local_cluster(2, device="cpu") as address, lahar.connect(address) as client:
        check_serves(client)
    assert list(deep.iterdir()) == []
