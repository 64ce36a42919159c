"""A model's file is changed while it is in use."""

import os
import shutil

import numpy as np
import psutil
import pytest

from lahar import Model, ModelError, connect, local_cluster
from support.commands import Services, eventually, free_address, front_end_processes, is_gone
from support.models import folder_to_gguf, tiny_gguf
from support.servers import ENDLESS, Server, serving

pytestmark = pytest.mark.timeout(180)


def replace(path):
    """As an updated download does. Every offset is different."""
    (other := path.with_suffix(".new")).write_bytes(b"GGUF" + bytes(999) + path.read_bytes())
    other.replace(path)


def overwrite(path):
    """In place, and with its time set back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size // 4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 100)


def answer(server):
    return server.complete([5, 6, 7], temperature=0, extra_body=ENDLESS).choices


def kill_a_worker(server):
    psutil.Process(server.status()["workers"][0]["pid"]).kill()


@pytest.mark.parametrize(
    "change",
    [
        replace,
        *(pytest.param(c, marks=pytest.mark.full) for c in [os.unlink, lambda p: p.chmod(0o400)]),
    ],
)
def test_a_server_keeps_the_bytes_that_it_hashed(tmp_path, change):
    with serving(tmp_path, path := tiny_gguf(tmp_path / "m.gguf", "F16")) as server:
        expected = answer(server)
        change(path)
        kill_a_worker(server)
        eventually(lambda: "moving" in server.process.log())
        front_end = front_end_processes(server.process.pid)[0]
        front_end.kill()
        eventually(lambda: is_gone(front_end))
        assert answer(server.wait_until_healthy()) == expected


@pytest.mark.parametrize("change", [overwrite, pytest.param(truncate, marks=pytest.mark.full)])
def test_a_server_names_a_file_that_lost_them_until_it_is_put_back(tmp_path, change):
    with serving(tmp_path, path := tiny_gguf(tmp_path / "m.gguf", "F16")) as server:
        expected, copy = answer(server), shutil.copy(path, tmp_path / "copy")
        change(path)
        assert answer(server) == expected
        kill_a_worker(server)
        eventually(lambda: f"{path} has changed" in server.request("/health")[1])
        status, text = server.request("/v1/completions", '{"prompt": "a"}')
        assert (status, f"{path} has changed" in text) == (503, True)
        shutil.copy(copy, path)
        assert answer(server.wait_until_healthy()) == expected


@pytest.mark.full
def test_a_remote_worker_meets_a_truncated_file(tmp_path):
    path, address = tiny_gguf(tmp_path / "m.gguf", "F16"), free_address()
    with Services(tmp_path) as services:
        server = Server(
            services.start("serve", path, "--port=0", "--workers=0", "--listen", address)
        )
        services.enter_context(server.client)
        eventually(lambda: server.request("/health")[0] == 503)
        truncate(path)
        services.worker("far", connect=address, env={"LAHAR_CACHE": str(tmp_path / "cache")})
        eventually(lambda: f"{path} has changed" in server.request("/health")[1])


def test_a_client_names_the_file(tmp_path):
    with local_cluster(device="cpu") as address, connect(address) as client:
        for change in (overwrite, truncate):
            model = Model(path := tiny_gguf(tmp_path / "m.gguf", "F16"))
            graph, inputs = model.graph, {"tokens": np.array([5])}
            assert client.submit(graph, inputs, weights=model.weights)["next_token"].shape == (1,)
            change(path)
            with pytest.raises(ModelError, match=r"m\.gguf has changed"):
                client.submit(graph, inputs, weights=model.weights)
        assert not client.status().graphs


def test_a_rewritten_file_loads_beside_the_program_that_it_gave_before(tmp_path, tiny_folder):
    """Its tensors have moved, but hash as they did."""
    path, inputs = folder_to_gguf(tiny_folder, tmp_path / "m.gguf"), {"tokens": [5]}
    with local_cluster(device="cpu") as address, connect(address) as client:
        old = Model(path)
        with client.load(old.graph, weights=old.weights) as first:
            folder_to_gguf(tiny_folder, path, metadata={"general.description": "x" * 999})
            new = Model(path)
            with client.load(new.graph, weights=new.weights) as second:
                logits = [program.step(inputs)["logits"] for program in (first, second)]
    np.testing.assert_array_equal(*logits)


def test_a_file_may_be_renamed_before_it_is_hashed(tmp_path):
    model = Model(path := tiny_gguf(tmp_path / "m.gguf", "F16"))
    path.chmod(0o600)
    moved = path.rename(tmp_path / "n.gguf")
    assert model.weights.keys() == Model(moved).weights.keys()
