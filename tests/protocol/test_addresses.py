import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar import LaharError
from lahar.protocol.addresses import local_address


@pytest.mark.parametrize("given", ["127.0.0.1:80", "localhost:80", "tcp://localhost:80"])
def test_spellings_of_loopback(given):
    assert local_address(given) == "tcp://127.0.0.1:80"


@given(st.ip_addresses(v=4), st.integers(0, 65535))
def test_only_loopback_is_accepted(host, port):
    address = f"tcp://{host}:{port}"
    if host.packed[0] == 127:
        assert local_address(address) == address
    else:
        with pytest.raises(LaharError, match="not on loopback"):
            local_address(address)


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "eth0", "127.0.0.1.example", "127.0.0.1:1;host"])
def test_what_zeromq_could_take_for_another_interface_is_refused(host):
    with pytest.raises(LaharError, match="not on loopback"):
        local_address(f"tcp://{host}:80")


@pytest.mark.parametrize(
    "given",
    ["", "7470", "localhost", "localhost:65536", "http://localhost:80", "ipc://", "ipc://\0"],
)
def test_other_text_is_not_an_address(given):
    with pytest.raises(LaharError, match="write it like tcp://"):
        local_address(given)


def test_an_ipc_path_means_the_same_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    assert local_address("ipc://socket") == f"ipc://{tmp_path}/socket"
    assert local_address("ipc://~/socket") == "ipc:///home/someone/socket"
