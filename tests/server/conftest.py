import pytest

from support.servers import calling_checkpoint, serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return calling_checkpoint(tmp_path_factory.mktemp("models") / "tiny", "hermes", context=32768)


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("server")
    (home / "config.toml").write_text("[scheduler]\nmax_queue = 40\nkv_tokens = 131072")
    with serving(home, folder, "--config=config.toml") as server:
        yield server


@pytest.fixture
def server(_shared_server):
    """No test may leave it a sequence or a KV page."""
    yield _shared_server
    _shared_server.wait_until_idle()
