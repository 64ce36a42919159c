"""What users have from the first release, commit 33f2e00, still works. It wrote release-1/."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from lahar import Graph, connect, local_cluster
from lahar.cli.configs import read_config
from lahar.protocol.keys import find_key
from lahar.worker.config import WorkerConfig
from support.commands import free_address, lahar, output
from support.servers import HELLO, Server

RELEASE = Path(__file__).with_name("release-1")
PAGES = ["/", "/live", "/health", "/status", "/metrics", "/v1/models", "/v1/models/"]


def written(name):
    return json.loads((RELEASE / name).read_text())


def part_of(today, then):
    """Today's JSON, without the keys that have been added since."""
    if isinstance(today, dict) and isinstance(then, dict):
        return {key: part_of(today[key], then[key]) for key in today.keys() & then.keys()}
    if isinstance(today, list) and isinstance(then, list) and len(today) == len(then):
        return list(map(part_of, today, then))
    return today


def extends(today, then):
    """Whether it is the same, or a signature with more optional parameters at its end."""
    is_signature = isinstance(then, str) and then.startswith("(")
    added = r"((, )?(\*|\w+=[^,]+))*\)"
    return today == then or (is_signature and re.fullmatch(re.escape(then[:-1]) + added, today))


@pytest.fixture(scope="module")
def address():
    with local_cluster(2, device="cpu") as address:
        yield address


@pytest.fixture
def folder(tmp_path):
    """A copy, since commands write beside their inputs."""
    return shutil.copytree(RELEASE, tmp_path / "release")


@pytest.mark.parametrize("part", ["names", "flags", "settings"])
def test_the_interface_has_only_grown(part):
    today = json.loads(runpy.run_path(str(RELEASE / "interface.py"))["interface"]())[part]
    then = written("interface.json")[part]
    assert not then.keys() - today.keys()
    assert not {name: today[name] for name in then if not extends(today[name], then[name])}


def test_a_script_gives_the_same_results(tmp_path):
    command = [sys.executable, RELEASE / "script.py", RELEASE / "model"]
    today = json.loads(subprocess.check_output(command, cwd=tmp_path))
    then = written("results.json")
    np.testing.assert_allclose(today.pop("y"), then.pop("y"), atol=1e-3)
    assert today == then


def test_a_saved_graph_keeps_its_weights_and_its_state(address):
    """The release ran the five tokens in one step."""
    with connect(address) as client:
        program = client.load(Graph.load(RELEASE / "attention.json"))
        rows = [program.step({"x": x})["y"] for x in np.split(np.eye(5, 16), [2, 4])]
    np.testing.assert_allclose(np.concatenate(rows), written("results.json")["y"], atol=1e-3)


def test_a_saved_model_graph_finds_its_weights(address, tmp_path):
    then = written("results.json")
    np.save(tmp_path / "ids.npy", then["prompt"] + then["greedy"][:-1])
    flags = ["--weights", RELEASE / "model", f"--input=tokens={tmp_path / 'ids.npy'}", "--json"]
    today = output(lahar("submit", RELEASE / "model.json", "--connect", address, *flags))
    assert json.loads(today)["next_token"] == then["greedy"][-1:]


def test_a_run_gives_the_same_answer_and_compares_with_the_old_one(address, folder):
    flags = ["-n6", "--temperature=0", "--connect", address, "--out", folder / "today", "--json"]
    today = json.loads(output(lahar("run", folder / "model", "What is a lahar?", *flags)))
    then = written("run.json")
    for key in ("prompt_tokens", "tokens", "text", "finish_reason"):
        assert today[key] == then[key]
    assert today.keys() >= then.keys()
    assert today["timings"].keys() >= then["timings"].keys()
    changes = output(lahar("report", folder / "today", "--against", folder / "run", "--json"))
    assert "decode" in changes


def test_a_timing_log_gives_the_same_report(folder):
    then = written("run/report.json")
    (folder / "run" / "report.json").unlink()
    output(lahar("report", folder / "run"))
    today = json.loads((folder / "run" / "report.json").read_text())
    # Findings are judgements, and improve. Their keys stay.
    new, old = (report["measured"].pop("findings") for report in (today, then))
    assert all(finding.keys() >= old[0].keys() for finding in new)
    assert "lopsided_split" in {each["kind"] for each in new} & {each["kind"] for each in old}
    assert part_of(today, then) == then
    assert (folder / "run" / "report.html").exists()


def test_a_report_gives_the_same_analysis():
    then = written("run/report.json")
    del then["measured"]
    today = json.loads(output(lahar("analyze", RELEASE / "run" / "report.json", "--format=json")))
    assert part_of(today, then) == then


def test_a_key_gives_the_same_key_pairs():
    key = find_key(read_config(WorkerConfig, RELEASE / "worker.toml").key_file)
    pairs = key.listener, key.caller
    assert [pair.public.decode() for pair in pairs] == written("public-keys.json")


def test_the_configs_use_every_setting():
    tables = tomllib.loads((RELEASE / "cluster.toml").read_text())
    worker = tomllib.loads((RELEASE / "worker.toml").read_text())
    used = {
        "scheduler": tables["scheduler"],
        "workers": tables["workers"][0] | worker,
        "hypothetical": tables["hypothetical"][0],
    }
    named = {f"{table}.{key}" for table, keys in used.items() for key in keys}
    assert named >= written("interface.json")["settings"].keys()


def test_a_config_and_a_key_serve_every_route(services, folder):
    address, then = free_address(), written("run.json")
    process = services.start("serve", "--config", folder / "cluster.toml", "--listen", address)
    server = Server(process, "not-a-secret").wait_until_healthy()
    for path in [*PAGES, "/v1/models/model"]:
        assert server.request(path)[0] == 200
    assert server.request("/v1/models", headers={})[0] == 401
    with server.client:
        assert server.chat(HELLO, max_tokens=1).usage.completion_tokens == 1
        answer = server.complete(then["prompt_tokens"], max_tokens=6, temperature=0)
    assert answer.choices[0].text == then["text"]
    with connect(address, key=(folder / "throwaway.key").read_text()) as client:
        assert [worker.layers for worker in client.status().workers] == [(0, 0), (1, 1)]
    process.terminate()
    assert process.wait() == 0
