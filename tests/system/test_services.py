"""A scheduler and workers that are started, stopped and killed one by one."""

import json
import signal
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

import lahar
from lahar import LaharError, Model
from support.commands import PATIENCE_S, eventually, free_address, importing_from
from support.graphs import X, check_mixed, check_serves, mixed_graph
from support.tools import ROOT

CONFIGS = ROOT / "configs"


def endless_generation(client, folder):
    model = Model(folder)
    generation = client.load(model.graph, weights=model.weights, context=10**6).generate([5])
    next(generation)
    return generation


@pytest.mark.parametrize(
    "order", ["1s0", *(pytest.param(o, marks=pytest.mark.slow) for o in ("s01", "01s"))]
)
def test_the_shipped_configs_in_any_order(services, order):
    for role in order:
        if role == "s":
            flags = ["scheduler", "--config", CONFIGS / "scheduler.toml", "--listen"]
        else:
            flags = ["worker", "--config", CONFIGS / f"worker-{role}.toml", "--connect"]
        process = services.start(*flags, services.address)
        if role != order[-1]:
            eventually(lambda p=process: "listening" in p.log() or "waiting for the" in p.log())
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        program = client.load(graph := mixed_graph())
        check_mixed(program.step({"x": X}))
    first, last = ({id for batch in stage.batches for id in batch} for stage in program.stages)
    assert graph.node_id("skip") in first
    assert graph.node_id("y") in last
    assert [stage.worker for stage in program.stages] == ["worker-0", "worker-1"]
    assert "cpu" not in {stage.device for stage in program.stages}


def test_the_shipped_workers_name_the_shipped_scheduler():
    scheduler, *workers = (
        tomllib.loads((CONFIGS / f"{name}.toml").read_text())
        for name in ("scheduler", "worker-0", "worker-1")
    )
    assert [worker["connect"] for worker in workers] == [scheduler["listen"]] * 2


def test_a_graph_waits_for_all_the_workers_that_up_starts(services):
    services.start("up", "--config", CONFIGS / "cluster.toml", "--listen", services.address)
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        program = client.load(mixed_graph())
        assert len(program.stages) == 2
        check_mixed(program.step({"x": X}))


def test_without_workers_a_graph_fails_and_later_runs(services, tmp_path):
    scheduler = services.scheduler('join_timeout_s = 0.2\ntiming_log = "logs/timing.jsonl"')
    with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
        with pytest.raises(
            LaharError, match=r"has 0 workers and needs 1; .*`lahar worker --connect"
        ):
            check_serves(client)
        services.worker("a")
        services.wait_for("a")
        check_serves(client)
    scheduler.terminate()
    assert scheduler.wait() == 0
    lines = (tmp_path / "logs" / "timing.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["placed", "recorded", "step"]


def test_a_second_worker_of_one_name_is_turned_away(services):
    services.scheduler()
    first = services.worker("a")
    services.wait_for("a")
    second = services.worker("a")
    assert second.wait() == 2
    assert "a worker named 'a' has joined already" in second.log()
    assert [worker.pid for worker in services.wait_for("a")] == [first.pid]


def test_nobody_keeps_calling_a_dead_workers_address(services):
    inbox = free_address()
    services.scheduler()
    services.worker("a")
    dying = services.worker("b", f'device = "cpu"\nlisten = "{inbox}"')
    services.wait_for("a", "b")
    with lahar.connect(services.address) as client:
        check_serves(client)
        dying.kill()
        services.wait_for("a")
        check_serves(client)
    with socket.create_server(("127.0.0.1", int(inbox.rpartition(":")[2]))) as successor:
        successor.settimeout(0.5)
        with pytest.raises(TimeoutError):
            successor.accept()


def test_a_dead_scheduler_fails_its_clients_and_its_workers_join_the_next(services, tiny_folder):
    scheduler = services.scheduler()
    for name in "ab":
        services.worker(name)
    services.wait_for("a", "b")
    with ThreadPoolExecutor() as pool, lahar.connect(services.address) as client:
        reading = pool.submit(list, endless_generation(client, tiny_folder))
        scheduler.kill()
        for call in (reading.result, client.status):
            with pytest.raises(LaharError, match="lost the connection to the scheduler"):
                call()
    services.scheduler()
    services.wait_for("a", "b")
    with lahar.connect(services.address) as client:
        check_serves(client)


def test_ctrl_c_ends_a_scheduler_and_a_worker_quietly(services):
    processes = [services.worker("a", 'device = "auto"'), services.scheduler()]
    services.wait_for("a")
    for process in processes:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "Traceback" not in process.log()


def test_a_worker_whose_device_computes_wrongly_does_not_join(services, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from lahar.worker.gpu.store import Uploader\n"
        "write = Uploader.write\n"
        "Uploader.write = lambda self, weight, at, data: write(self, weight, at, data * 0)\n"
    )
    scheduler = services.scheduler()
    services.wait_for()
    worker = services.worker("a", 'device = "auto"', env=importing_from(tmp_path))
    assert worker.wait() == 2
    assert "failed its self-test" in worker.log()
    assert "joined" not in scheduler.log()


def test_a_stage_that_is_slow_to_close_is_neither_silence_nor_free_memory(services, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\n"
        "from lahar.worker.executor import Executor\n"
        "Executor.__exit__ = lambda *_: (time.sleep(5), print('closed', flush=True))\n"
    )
    services.scheduler("worker_timeout_s = 4")
    worker = services.worker("a", env=importing_from(tmp_path))
    services.wait_for("a")
    with lahar.connect(services.address) as client:
        kept = client.load(mixed_graph())
        client.load(mixed_graph()).close()
        client.load(mixed_graph())
        assert "closed" in worker.log()
        check_mixed(kept.step({"x": X}))
