import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar import LaharError
from lahar.protocol.addresses import normalised
from lahar.protocol.keys import Key
from lahar.protocol.sockets import require_key


@pytest.mark.parametrize("given", ["127.0.0.1:80", "localhost:80", "tcp://localhost:80"])
def test_spellings_of_loopback(given):
    assert normalised(given) == "tcp://127.0.0.1:80"


@given(st.ip_addresses(v=4), st.integers(0, 65535))
def test_only_loopback_is_accepted_without_a_key(host, port):
    address = f"tcp://{host}:{port}"
    assert normalised(address) == address
    require_key(address, Key.generate())
    if host.packed[0] == 127:
        require_key(address, None)
    else:
        with pytest.raises(LaharError, match="not on loopback, so it needs a key"):
            require_key(address, None)


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "eth0", "127.0.0.1.example"])
def test_what_zeromq_could_take_for_another_interface_needs_a_key(host):
    with pytest.raises(LaharError, match="not on loopback"):
        require_key(f"tcp://{host}:80", None)


@pytest.mark.parametrize(
    "given",
    [
        "",
        "7470",
        "localhost",
        "localhost:65536",
        "http://localhost:80",
        "ipc://",
        "ipc://\0",
        "127.0.0.1:1;host:80",
    ],
)
def test_other_text_is_not_an_address(given):
    with pytest.raises(LaharError, match="write it like tcp://"):
        normalised(given)


def test_an_ipc_path_means_the_same_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    assert normalised("ipc://socket") == f"ipc://{tmp_path}/socket"
    assert normalised("ipc://~/socket") == "ipc:///home/someone/socket"
