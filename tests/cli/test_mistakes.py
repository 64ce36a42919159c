"""A user's mistake gives one message that names it, exit status 2 and no traceback."""

import os
import shlex
import socket
from pathlib import Path

import numpy as np
import pytest

from lahar import Graph
from support.commands import complaint, free_address, lahar, lahar_process, output
from support.graphs import mixed_graph
from support.models import tiny_gguf
from support.tools import only_driver, system_lavapipe


@pytest.fixture
def _bad_files():
    Path("text.txt").write_text("hello")
    Path("empty").touch()
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    np.save("narrow.npy", np.zeros((5, 3)))
    np.save("pickled.npy", np.array([{}]))
    np.save("ids.npy", [5])
    np.savez("zipped.npz", x=[1])
    cyclic = mixed_graph()
    cyclic.add_dependency(0, 1)
    cyclic.save("cyclic.json")
    Graph().save("nothing.json")
    lahar("graph", "tiny", "-o", "tiny.json")


@pytest.mark.usefixtures("_bad_files")
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run ./missing.gguf hi", "missing.gguf"),
        ("run text.txt hi", "text.txt"),
        ("run empty hi", "empty"),
        ("run . hi", "config.json"),
        ("run tiny hi --temperature=-1", "temperature"),
        ("run tiny hi --top-p=2", "top_p"),
        ("run tiny hi --workers=999", "from 1 to 256"),
        ("run tiny hi --context=4 --device=cpu", "shorten it, or raise --context"),
        ("run tiny hi --context=2000000000 --device=cpu", "does not fit in memory"),
        ("run tiny hi --device=99", "no device matches '99'; choose from auto, cpu, 0"),
        ("run tiny hi --device=cpu --out=text.txt", "text.txt: File exists"),
        ("run tiny hi --connect=nonsense", "not an address"),
        ("run tiny hi --connect=nonsense --workers=2", "leave out --workers"),
        ("run tiny hi --connect=", "--connect is empty"),
        ("bench tiny --context=8", "raise --context"),
        ("bench tiny --out=out --no-timing", "leave out --no-timing"),
        ("submit missing.json", "cannot read missing.json"),
        ("submit text.txt", "not a valid Lahar graph"),
        ("submit nothing.json", "no output"),
        ("submit cyclic.json", "cycle: 'on_host' -> 'skip' -> 'on_host'"),
        ("submit mixed.json", "input 'x' (f32 [tokens, 32]) is missing"),
        ("submit mixed.json --input=x.npy", "NAME=FILE.npy"),
        ("submit mixed.json --input=y=x.npy", "no input named 'y'; it has 'x'"),
        ("submit mixed.json --input=x=x.npy --input=x=x.npy", "given twice"),
        ("submit mixed.json --input=x=missing.npy", "missing.npy: No such file"),
        ("submit mixed.json --input=x=~nobody-at-all/x.npy", "No such file"),
        ("submit mixed.json --input=x=narrow.npy", "needs float32 [5, 32], not float32 [5, 3]"),
        *(
            (f"submit mixed.json --input=x={name}", f"{name} is not a whole .npy")
            for name in ("text.txt", "empty", "cut.npy", "pickled.npy", "zipped.npz")
        ),
        ("submit tiny.json --input=tokens=ids.npy --device=cpu", "with --weights"),
        ("submit tiny.json --input=tokens=x.npy", "whole numbers"),
        ("graph tiny -o missing/graph.json", "missing/graph.json: No such file"),
        ("analyze text.txt", "text.txt"),
        ("analyze cyclic.json", "cycle"),
        ("analyze .", "Is a directory"),
        ("analyze 'red\x1b[31m\nline'", r"red\x1b[31m\nline"),
        ("status --connect=nonsense", "not an address"),
        ("scheduler --config=missing.toml", "missing.toml: No such file"),
        ("scheduler --listen=ipc://text.txt", "the path is in use"),
        ("scheduler --listen=ipc://missing/socket", "cannot listen on"),
        ("worker --connect=nonsense", "not an address"),
        ("up --listen=nonsense --device=cpu", "not an address"),
    ],
)
def test_one_line_names_the_cause(command, cause):
    assert cause in complaint(lahar(*shlex.split(command)))


@pytest.mark.parametrize(
    "command", ["fly", "run tiny", "run tiny hi -n0", "analyze x --format=pdf"]
)
def test_bad_usage_points_to_the_help(command):
    result = lahar(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert "for help" in result.stderr


def test_no_scheduler():
    assert "start one with `lahar up`" in complaint(lahar("status", "--connect", free_address()))


@pytest.mark.parametrize("command", [["scheduler"], ["up", "--device=cpu"]])
def test_a_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = lahar(*command, f"--listen=localhost:{taken.getsockname()[1]}")
    assert "already in use" in complaint(result)


def test_a_failed_run_keeps_the_last_reports(running):
    output(lahar("run", "tiny", "hi", "-n1", "--out=out", running))
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    complaint(lahar("run", "tiny", "hi", "--context=2000000000", "--out=out", running))
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize(
    "kept", [10, 200, 5000, 100_000, -1], ids=["header", "metadata", "vocabulary", "data", "end"]
)
def test_a_truncated_gguf_is_refused_before_any_worker_starts(kept):
    path = tiny_gguf("model.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    line = complaint(lahar("run", path, "hi", "--raw", "--device=one that cannot start"))
    assert "model.gguf" in line
    assert "truncated" in line


@pytest.fixture(params=["loader", "driver"])
def without(request, tmp_path):
    """An environment that lacks part of Vulkan, and what the message must say."""
    if request.param == "driver":
        return only_driver(tmp_path / "missing.json"), "found no driver. Install your GPU's"
    (tmp_path / "libvulkan.so.1").touch()
    return {"LD_LIBRARY_PATH": str(tmp_path)}, "is not installed. On Debian or Ubuntu, run"


@pytest.mark.parametrize(
    "command", ["devices", "run tiny hi --workers=3", "worker --connect={}", "up --listen={}"]
)
def test_without_vulkan_nothing_falls_back(without, command):
    environment, fix = without
    line = complaint(lahar_process(*command.format(free_address()).split(), env=environment))
    assert fix in line
    assert "--device cpu" in line


def test_the_cpu_needs_no_vulkan(without):
    result = lahar_process("run", "tiny", "hi", "-n1", "--device=cpu", env=without[0])
    assert "on 1 worker (cpu)" in result.stderr


@pytest.mark.parametrize("command", ["devices", "run tiny hi -n1 --workers=2"])
def test_a_software_device_is_pointed_out_once(command):
    result = lahar_process(*command.split(), env=only_driver(system_lavapipe()))
    assert result.returncode == 0
    assert result.stderr.count("only a software device") == 1
    assert "Install your GPU's" in result.stderr


def test_a_prompt_from_a_closed_stdin():
    result = lahar_process("run", "tiny", "-", preexec_fn=lambda: os.close(0))
    assert "stdin is closed" in complaint(result)


def test_bench_refuses_streams_that_would_queue(monkeypatch):
    two_rows_of_logits = 2 * 272 * 4
    monkeypatch.setattr("lahar.scheduler.planning.memory.MAX_FRAME_BYTES", two_rows_of_logits)
    result = lahar("bench", "tiny", "-p0", "-n2", "--streams=3", "--device=cpu")
    assert "at most 2 streams" in complaint(result)
