"""A scheduler and two workers on three machines, and workers on a Ray cluster."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from lahar.protocol.keys import Key
from support import reference
from support.commands import LAHAR, PATIENCE_S, complaint, eventually, output
from support.namespaces import machine
from support.tools import ROOT

ADDRESS = "10.77.0.1:7470"
PROMPT = reference.random_prompt(30)
CLIENT = f"""
import json, sys, time, lahar
with lahar.connect(sys.argv[1], timeout_s={PATIENCE_S}) as client:
    while not client.status().serving:
        time.sleep(0.05)
    program = client.attach()
    while line := sys.stdin.readline():
        tokens = list(program.generate({PROMPT}, max_tokens=8))
        status = client.status().model_dump()
        print(json.dumps([tokens, [stage.worker for stage in program.stages], status]), flush=True)
"""


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("LAHAR_KEY", Key.generate().text)


def client_on(host, address, services):
    """Each call generates, and returns the tokens, the stages' workers and the status."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = services.enter_context(
        subprocess.Popen([*host.prefix, sys.executable, "-c", CLIENT, address], **pipes)
    )
    services.callback(process.kill)

    def ask():
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return ask


def test_three_machines_with_a_key(services, tiny_folder, tmp_path, key):
    hub, *hosts = (services.enter_context(machine()) for _ in range(3))
    hub.ip("link add lan type bridge", "addr add 10.77.0.1/24 dev lan", "link set lan up")
    for n, host in enumerate(hosts):
        # The first interface leads nowhere, and has the same address on both, as Docker's does.
        host.ip(
            "link add first type bridge", "addr add 172.17.0.1/16 dev first", "link set first up"
        )
        hub.ip(
            f"link add port{n} type veth peer lan netns {host.name}",
            f"link set port{n} master lan up",
        )
        host.ip(f"addr add 10.77.0.{n + 2}/24 dev lan", "link set lan up")
    (config := tmp_path / "serve.toml").write_text(
        "[scheduler]\nmin_workers = 2\nworker_timeout_s = 3"
    )
    flags = ["--workers=0", "--listen=0.0.0.0:7470", "--placement=spread", "--context=64"]
    services.start("serve", tiny_folder, *flags, "--config", config, prefix=hub.prefix)
    blind = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(tiny_folder)]
    for name, host, device in zip("ab", hosts, ("auto", "cpu"), strict=True):
        flags = ["--connect", ADDRESS, "--name", name, "--device", device]
        env = {"LAHAR_CACHE": str(tmp_path / name)} if device == "cpu" else {}
        services.start("worker", *flags, prefix=[*host.prefix, *blind], env=env)

    ask, expected = client_on(hosts[0], ADDRESS, services), reference.greedy(tiny_folder, PROMPT, 8)
    tokens, stages, status = ask()
    assert len(expected) > 3
    assert (tokens[: len(expected)], stages) == (expected, ["a", "b"])
    hosts_called = {link["target"]: link["address"].rpartition(":")[0] for link in status["links"]}
    assert hosts_called == {None: "tcp://10.77.0.1", "a": "tcp://10.77.0.2", "b": "tcp://10.77.0.3"}

    def run_on(host, *arguments, key):
        command, env = [*host.prefix, *LAHAR, *arguments], os.environ | {"LAHAR_KEY": key}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)

    wrong = run_on(
        hosts[1], "worker", "--device=cpu", "--connect", ADDRESS, key=Key.generate().text
    )
    assert (wrong.returncode, "its key is not this one" in wrong.stderr) == (2, True)
    assert "needs a key" in complaint(run_on(hosts[1], "status", "--connect", ADDRESS, key=""))

    # Both still reach the scheduler, but their packets to each other vanish.
    hub.ip(*(f"link set port{n} type bridge_slave isolated on" for n in range(2)))
    tokens, stages, status = ask()
    assert (tokens[: len(expected)], len(stages)) == (expected, 1)
    (reason,) = filter(None, (worker["unused"] for worker in status["workers"]))
    assert "cannot reach worker" in reason
    assert any(link["problem"] and "tcp://10.77.0." in link["problem"] for link in status["links"])


def test_up_keeps_a_worker_on_each_gpu_of_a_ray_cluster(
    services, tiny_folder, tmp_path, key, monkeypatch
):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    host = services.enter_context(machine())
    # Ray's sockets need a short path.
    scratch = services.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    start = ["start", "--head", "--block", "--num-gpus=2", "--num-cpus=1", f"--temp-dir={scratch}"]
    start += ["--include-dashboard=false", "--disable-usage-stats", "--node-ip-address=127.0.0.1"]
    start += [f"--object-store-memory={80 * 2**20}"]
    with (tmp_path / "ray.log").open("wb") as log:
        ray = psutil.Popen(
            [*host.prefix, Path(sys.executable).with_name("ray"), *start],
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )

    def end_ray():
        family = [ray, *ray.children(recursive=True)]
        for process in family:
            process.kill()
        psutil.wait_procs(family, 5)

    services.callback(end_ray)
    eventually(lambda: "Ray runtime started" in (tmp_path / "ray.log").read_text())
    settings = f'model = "{tiny_folder}"\ncontext = 64\nmin_workers = 2\nplacement = "spread"'
    (config := tmp_path / "up.toml").write_text(f"[scheduler]\n{settings}\njoin_timeout_s = 120")
    flags = ["--ray=127.0.0.1:6379", "--device=cpu", "--config", config]
    up = services.start("up", *flags, prefix=host.prefix)

    ask, expected = (
        client_on(host, "127.0.0.1:7470", services),
        reference.greedy(tiny_folder, PROMPT, 8),
    )
    tokens, stages, status = ask()
    assert (tokens[: len(expected)], [name[-4:] for name in stages]) == (expected, ["gpu0", "gpu1"])
    workers = [psutil.Process(worker["pid"]) for worker in status["workers"]]
    assert all(ray.pid in [parent.pid for parent in worker.parents()] for worker in workers)
    workers[0].send_signal(signal.SIGKILL)
    assert ask()[0] == tokens
    eventually(lambda: up.log().count("worker joined") == 3)
    workers = [psutil.Process(worker["pid"]) for worker in ask()[2]["workers"]]
    up.terminate()
    assert up.wait(PATIENCE_S) == 0
    assert not psutil.wait_procs(workers, PATIENCE_S)[1]


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_systemd_takes_the_shipped_units(role, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    text = (ROOT / "configs" / f"lahar-{role}.service").read_text()
    installed = text.replace("/opt/lahar/bin/lahar", str(Path(sys.executable).with_name("lahar")))
    (unit := tmp_path / f"lahar-{role}.service").write_text(installed)
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert output(checked) == ""
    assert unit.name not in checked.stderr
