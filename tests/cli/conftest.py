import numpy as np
import pytest

from support.commands import Services
from support.graphs import X, mixed_graph


@pytest.fixture(autouse=True)
def _working_folder(tmp_path, monkeypatch, tiny_folder):
    """Holds the model `tiny`, the graph `mixed.json` and its input `x.npy`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(tiny_folder)
    mixed_graph().save("mixed.json")
    np.save("x.npy", X)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """The flag that names a running scheduler with two NumPy workers."""
    with Services(tmp_path_factory.mktemp("services")) as services:
        services.start("up", "--listen", services.address, "--workers=2", "--device=cpu")
        services.wait_for("worker-0", "worker-1")
        yield f"--connect={services.address}"
