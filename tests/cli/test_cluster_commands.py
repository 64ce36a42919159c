"""`lahar plan`, and `lahar worker` on a machine with several GPUs."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from lahar.protocol.keys import Key
from lahar.worker.devices import list_devices
from lahar.worker.vulkan.info import physical_gpus
from support.commands import (
    Services,
    complaint,
    eventually,
    first_of_two_free_addresses,
    free_address,
    importing_from,
    lahar,
    output,
)
from support.links import port_of

WISHES = """
[[hypothetical]]
name = "small"
memory = "1kB"
bandwidth_gbps = 900

[[hypothetical]]
name = "fast"
memory = "24GiB"
bandwidth_gbps = 900
link_latency_ms = 0.001
"""


def test_a_plan_for_hypothetical_workers_alone(tiny_folder):
    Path("wishes.toml").write_text(WISHES)
    flags = [tiny_folder, "--config=wishes.toml", "--workers=0", "--context=512"]
    plan = json.loads(output(lahar("plan", *flags, "--json")))
    (stage,) = plan["stages"]
    assert (stage["worker"], stage["layers"], plan["context"]) == ("fast", [0, 2], 512)
    # Three layers of keys and values, 32 wide, in f16.
    assert stage["kv_bytes"] == plan["kv_tokens"] * 3 * 2 * 32 * 2
    assert stage["weight_bytes"] == pytest.approx(
        (tiny_folder / "model.safetensors").stat().st_size, rel=0.02
    )
    assert plan["without_hypothetical"] is None
    text = output(lahar("plan", *flags))
    assert "Left out small: its 1 kB of free memory holds no layer" in text
    assert f"Predicted: {plan['predicted']['decode_tokens_per_s']:,.0f} tokens a second" in text
    assert "no worker to plan for" in complaint(lahar("plan", tiny_folder, "--workers=0"))


def test_a_plan_says_what_one_more_gpu_would_buy(tiny_folder):
    Path("wishes.toml").write_text(WISHES)
    plan = json.loads(
        output(lahar("plan", tiny_folder, "--config=wishes.toml", "--device=cpu", "--json"))
    )
    rates = [plan[key]["decode_tokens_per_s"] for key in ("without_hypothetical", "predicted")]
    assert 0 < rates[0] <= rates[1]
    assert len(plan["stages"]) + len(plan["unused"]) == 3


def test_a_gpu_that_two_drivers_offer_counts_once_and_a_software_one_not_at_all():
    kinds = [("a", "integrated"), ("b", "discrete"), ("b", "discrete"), ("c", "software")]
    any_device = list_devices()[0]
    devices = [
        replace(any_device, index=n, uuid=uuid, kind=kind) for n, (uuid, kind) in enumerate(kinds)
    ]
    assert [gpu.index for gpu in physical_gpus(devices)] == [1, 0]


def test_a_machine_without_a_gpu_joins_a_cluster_only_on_request(monkeypatch):
    if physical_gpus(list_devices()):
        pytest.skip("this machine has a GPU")
    monkeypatch.setenv("LAHAR_KEY", Key.generate().text)
    assert "give --device auto" in complaint(lahar("worker", "--connect", free_address()))


def test_each_gpu_gets_a_worker_and_a_port_and_a_dead_one_is_restarted(tmp_path):
    """Two CPU workers stand in for the GPUs."""
    (tmp_path / "sitecustomize.py").write_text(
        "from types import SimpleNamespace\n"
        "from lahar.worker.vulkan import info\n"
        "info.physical_gpus = lambda _: 2 * [SimpleNamespace(uuid='cpu')]\n"
    )
    with Services(tmp_path) as services:
        services.scheduler()
        inbox = first_of_two_free_addresses()
        flags = ["--connect", services.address, "--name=box", "--listen", inbox]
        services.start("worker", *flags, env=importing_from(tmp_path))
        dying, _ = services.wait_for("box", "box-1")
        os.kill(dying.pid, signal.SIGKILL)
        eventually(lambda: services.wait_for("box", "box-1")[0].pid != dying.pid)

        def ports():
            status = json.loads(output(lahar("status", "--connect", services.address, "--json")))
            links = [link for link in status["links"] if link["target"]]
            return len(links) == 2 and {link["target"]: port_of(link["address"]) for link in links}

        assert eventually(ports) == {"box": port_of(inbox), "box-1": port_of(inbox) + 1}
