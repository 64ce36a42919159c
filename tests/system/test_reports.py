"""Reports of real clusters, with faults planted in them."""

import json
import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from lahar import Graph, Model, connect, local_cluster
from lahar.scheduler.reports import Measurements, report
from lahar.scheduler.serving import masks
from support.commands import PATIENCE_S, eventually, free_address, lahar, output
from support.graphs import X, mixed_graph
from support.links import Proxy, port_of
from support.models import tiny_checkpoint

GPU = 'device = "auto"\n'
TOKENS = ["--raw", "--temperature=0", "-n60", "--no-speculation", "--json"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers outweigh the fixed costs of a step."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), eos_token_id=None, **sizes)


@pytest.fixture
def ten_seconds_ahead(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.perf_counter_ns\ntime.perf_counter_ns = lambda: real() + 10**10\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture
def start(services, ten_seconds_ahead):
    """Two workers, the second with a wrong clock. Returns the second."""

    def start(first=GPU, second=GPU, settings='placement = "spread"'):
        services.scheduler(settings)
        services.worker("a", first)
        services.wait_for("a")
        worker = services.worker("b", second, env=ten_seconds_ahead)
        services.wait_for("a", "b")
        return worker

    return start


@pytest.fixture
def measure(services, tmp_path):
    def measure(*command):
        flags = [f"--connect={services.address}", f"--out={tmp_path / 'out'}"]
        printed = json.loads(output(lahar(*command, *flags)))
        return printed, json.loads((tmp_path / "out" / "report.json").read_text())["measured"]

    return measure


def top(measured):
    print(*(f"{x['share_pct']:.0f}% {x['title']}" for x in measured["findings"]), sep="\n")
    return measured["findings"][0]["kind"], measured["findings"][0]["worker"]


def test_real_workers_share_a_timeline_and_know_their_ceilings(start, measure, tmp_path):
    mixed_graph().save(tmp_path / "graph.json")
    np.save(tmp_path / "x.npy", X)
    start()
    inputs = f"--input=x={tmp_path / 'x.npy'}"
    _, measured = measure("submit", tmp_path / "graph.json", inputs, "--repeat=20", "--json")
    gaps = measured["phases"]["graph"]["gaps"]
    assert (gaps["clock"], gaps["count"]) == ("client", 20)
    assert abs(gaps["unexplained_ns_per_gap"]) < 0.05 * gaps["mean_ns"]
    on_path = {(x["kind"], x["worker"]) for x in gaps["parts"] if x["ns_per_gap"] > 0}
    assert {(kind, worker) for kind in ("gpu", "host") for worker in "ab"} <= on_path
    for clock in measured["clocks"]:
        if clock["clock"] == "worker":
            true_ns = 10**10 * (clock["worker"] == "b")
            assert abs(clock["offset_ns"] - true_ns) <= clock["uncertainty_ns"]
    for row in measured["phases"]["graph"]["dispatches"]:
        assert row["p50_ns"] <= row["p99_ns"]
        assert row["peak_gflops"] > 0
        assert (row["peak_gbps"] is None) == (row["domain"] == "cpu_host")


def test_sigterm_still_leaves_the_reports(services, tiny_folder, tmp_path):
    command = ["bench", tiny_folder, "-p0", "-n20", "--repeat=100000", "--device=cpu", "--out=out"]
    process, log = services.start(*command), tmp_path / "out" / "timing.jsonl"
    eventually(lambda: log.exists() and '"decode"' in log.read_text())
    process.terminate()
    assert process.wait(PATIENCE_S) == 128 + signal.SIGTERM
    assert "Traceback" not in process.log()
    measured = json.loads((tmp_path / "out" / "report.json").read_text())["measured"]
    steps = sum(phase["steps"] for phase in measured["phases"].values())
    assert steps == log.read_text().count('{"event":"step"')
    assert (tmp_path / "out" / "report.html").exists()


@contextmanager
def throttled(process):
    """It runs for a fifth of the time."""

    def throttle():
        while not done.wait(0.004):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.016)
            process.send_signal(signal.SIGCONT)

    done, thread = threading.Event(), threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_a_delayed_link_is_the_top_finding(services, start, measure, model):
    inbox = free_address()
    proxy = services.enter_context(Proxy(port_of(inbox), delay_ms=100))
    start(second=f'{GPU}listen = "{inbox}"\nadvertise = "{proxy.address}"')
    _, measured = measure("run", model, "hello", *TOKENS)
    assert top(measured) == ("link", "a")
    assert measured["findings"][0]["title"].startswith("The link from a to b")
    assert measured["findings"][0]["ns_per_gap"] == pytest.approx(100e6, rel=0.2)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_late_masks_are_not_blamed_on_the_worker_or_its_kernels(tiny_folder, monkeypatch, device):
    for limit in ("_QUICK_S", "PATIENCE_S"):
        monkeypatch.setattr(masks, limit, PATIENCE_S)
    model, seen, anything = Model(tiny_folder), Measurements(), np.full(9, -1, np.int32)
    with (
        local_cluster(device=device) as address,
        connect(address) as client,
        client.load(model.graph, weights=model.weights, context=64, on_timing=seen.add) as program,
    ):
        for _ in (generation := program.generate([5], max_tokens=16, mask=anything)):
            time.sleep(0.2)
            generation.allow(anything)
    measured = report.measure(model.graph, seen).model_dump()
    assert top(measured) == ("mask", "worker-0")
    decode = measured["phases"]["decode"]
    assert abs(decode["gaps"]["unexplained_ns_per_gap"]) < 0.05 * decode["gaps"]["mean_ns"]
    kernels_ns = sum(kernel["p50_ns_per_step"] for kernel in decode["kernels"])
    assert 0 < kernels_ns < measured["findings"][0]["ns_per_gap"]


@pytest.mark.slow
def test_a_failover_is_part_of_the_report(services, start, model, tmp_path):
    worker = start('device = "cpu"', 'device = "cpu"')
    command = ["run", model, "hello", "--raw", "-n400", f"--connect={services.address}"]
    process, log = services.start(*command, "--out=out"), tmp_path / "out" / "timing.jsonl"
    eventually(lambda: log.exists() and '"decode"' in log.read_text())
    worker.kill()
    assert process.wait(PATIENCE_S) == 0, process.log()
    measured = json.loads((tmp_path / "out" / "report.json").read_text())["measured"]
    assert (measured["reloads"], measured["missing_steps"], len(measured["stages"])) == (1, 0, 1)
    assert [each["worker"] for each in measured["phases"]["decode"]["workers"]] == ["a", "b"]
    assert "placed again 1 time" in process.log()


@pytest.mark.slow
def test_of_two_real_branches_the_shorter_is_hidden(start, measure, tmp_path):
    graph = Graph("branches")
    x = graph.input("x", ("tokens", 512))
    ends = []
    for name in ("left", "right"):
        end, weight = x, graph.weight(name, np.eye(512))
        for _ in range(8):
            end = graph.apply("matmul", end, weight)
        ends.append(end)
    graph.output(graph.apply("add", *ends))
    graph.save(tmp_path / "graph.json")
    np.save(tmp_path / "x.npy", np.ones((4, 512)))
    start()
    inputs = f"--input=x={tmp_path / 'x.npy'}"
    _, measured = measure("submit", tmp_path / "graph.json", inputs, "--repeat=40", "--json")
    gaps = measured["phases"]["graph"]["gaps"]
    on_gpus = [part for part in gaps["parts"] if part["kind"] == "gpu"]
    print(measured["stages"], gaps)
    assert sorted(part["worker"] for part in on_gpus) == ["a", "b"]
    assert sum(part["hidden_ns_per_gap"] for part in on_gpus) > 0.1 * gaps["mean_ns"]
    assert abs(gaps["unexplained_ns_per_gap"]) < 0.05 * gaps["mean_ns"]


@pytest.mark.slow
def test_a_slowed_worker_is_the_top_finding(start, measure, model):
    worker = start()
    measure("run", model, "hello", "-n2", "--raw", "--json")
    with throttled(worker):
        _, measured = measure("run", model, "hello", *TOKENS)
    assert top(measured) == ("slow_worker", "b")


@pytest.mark.slow
def test_a_lopsided_split_is_the_top_finding(start, measure, model):
    start(settings="pins = { a = [0, 6], b = [7, 7] }")
    printed, measured = measure("run", model, "hello", *TOKENS)
    assert printed["stages"][0]["layers"] == [0, 6]
    assert top(measured) == ("lopsided_split", "a")


@pytest.mark.slow
def test_a_host_node_in_mid_pipeline_is_the_top_finding(start, measure, tmp_path):
    graph = Graph("interrupted")
    x = graph.input("x", ("tokens", 256))
    weight = graph.weight("w", np.eye(256))
    for layer in range(4):
        x = graph.apply("matmul", x, weight, layer=layer)
        if layer == 2:
            wide = graph.weight("wide", np.ones((2**16, 256)))
            spread = graph.apply("matmul", x, wide, name="spread", layer=2, domain="cpu_host")
            back = graph.weight("back", np.ones((256, 2**16)))
            x = graph.apply("matmul", spread, back, name="gather", layer=2, domain="cpu_host")
    graph.output(x)
    graph.save(tmp_path / "graph.json")
    np.save(tmp_path / "x.npy", np.ones((1, 256)))
    start()
    inputs = f"--input=x={tmp_path / 'x.npy'}"
    _, measured = measure("submit", tmp_path / "graph.json", inputs, "--repeat=40", "--json")
    assert top(measured)[0] == "host_node"
    assert "spread and gather" in measured["findings"][0]["title"]
