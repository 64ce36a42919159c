"""Who gets in, and what a peer that is in can cost the scheduler."""

import socket
import stat
import threading

import msgpack
import numpy as np
import psutil
import pytest
import zmq

import lahar
from lahar import Graph, LaharError
from lahar.protocol import curve
from lahar.protocol import messages as m
from lahar.protocol.codec import MAX_FRAME_BYTES, VERSION, decode, encode
from lahar.protocol.keys import Key, find_key
from support.commands import PATIENCE_S, Services, complaint, eventually, free_address, output
from support.commands import lahar as command
from support.graphs import check_serves
from support.links import port_of

KEY = Key.generate()


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("keyed")) as services:
        flags = ["--listen", services.address, "--workers=1", "--device=cpu"]
        services.up = services.start("up", *flags, env={"LAHAR_KEY": KEY.text})
        with lahar.connect(services.address, key=KEY.text, timeout_s=PATIENCE_S) as services.client:
            check_serves(services.client)
            yield services


def caller(address, **options):
    raw = zmq.Context.instance().socket(zmq.DEALER)
    curve.as_caller(raw, KEY)
    for name, value in {"linger": 0, "rcvtimeo": PATIENCE_S * 1000, **options}.items():
        setattr(raw, name, value)
    raw.connect(address)
    return raw


def test_keygen_writes_a_private_file_once(tmp_path):
    output(command("keygen", "-o", path := tmp_path / "key"))
    text = path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "exists" in complaint(command("keygen", "-o", path))
    assert path.read_text() == text != output(command("keygen"))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert find_key(path).text == text.strip()


def test_a_stored_key_keeps_its_meaning():
    key = Key.parse("lahar-key-1-" + "A" * 43)
    assert key.secret == bytes(32)
    assert (key.listener.public, key.caller.public) == (
        b"^Q2MHPcUDLPiJT?^-xmqU0n[ny-rj:qbpyd*Kvx<",
        b"b58L+/sfq68.uFCz@qSw50{<R:!pL=R%V.soAy)$",
    )


@pytest.mark.parametrize(
    "arguments", [("scheduler", "--listen=0.0.0.0:0"), ("worker", "--listen=0.0.0.0:0")]
)
def test_listening_beyond_loopback_needs_a_key(arguments):
    assert "needs a key; make one with `lahar keygen`" in complaint(command(*arguments))


@pytest.mark.parametrize(
    ("key", "why"),
    [(None, "it needs a key"), (Key.generate().text, "its key is not this one")],
    ids=["none", "wrong"],
)
def test_a_stranger_is_told_why(keyed, key, why, monkeypatch):
    with pytest.raises(LaharError, match=why), lahar.connect(keyed.address, key=key):
        pass
    monkeypatch.setenv("LAHAR_KEY", key or "")
    worker = command("worker", "--connect", keyed.address, "--device=cpu")
    assert (worker.returncode, why in worker.stderr) == (2, True)
    assert len(keyed.client.status().workers) == 1


def test_a_key_is_not_shown_to_a_listener_without_one():
    with zmq.Context.instance().socket(zmq.ROUTER) as impostor:
        impostor.bind(address := free_address())
        with pytest.raises(LaharError, match="it has no key"), lahar.connect(address, key=KEY.text):
            pass
        assert not impostor.poll(0)


def test_knowing_the_listeners_public_key_is_not_enough(keyed):
    public, secret = zmq.curve_keypair()
    with zmq.Context.instance().socket(zmq.DEALER) as raw:
        raw.curve_publickey, raw.curve_secretkey, raw.curve_serverkey = (
            public,
            secret,
            KEY.listener.public,
        )
        raw.linger = 0
        with raw.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            raw.connect(keyed.address)
            assert monitor.poll(PATIENCE_S * 1000)
            raw.disable_monitor()


def test_the_key_is_in_no_log_and_on_no_command_line(keyed):
    (worker,) = psutil.Process(keyed.up.pid).children()
    assert KEY.text[-20:] not in keyed.up.log() + " ".join(worker.cmdline())


def test_another_version_is_named():
    def answer(old):
        peer, _ = old.recv_multipart()
        old.send_multipart([peer, msgpack.packb((1, "Failed", {"request": None, "reason": ""}))])

    with zmq.Context.instance().socket(zmq.ROUTER) as old:
        old.bind(address := free_address())
        (answering := threading.Thread(target=answer, args=[old])).start()
        worker = command("worker", "--connect", address, "--device=cpu")
        answering.join()
    assert worker.returncode == 2
    assert f"protocol version 1, and this one speaks {VERSION}" in worker.stderr


def test_garbage_and_oversized_frames_leave_it_serving(keyed):
    scheduler, rng = psutil.Process(keyed.up.pid), np.random.default_rng(0)
    before, lines = scheduler.memory_info().rss, keyed.up.log().count("\n")
    for size in (1, 64, 2**20):
        with socket.create_connection(("127.0.0.1", port_of(keyed.address))) as stranger:
            stranger.send(rng.bytes(size))
    with caller(keyed.address) as raw:
        for _ in range(3000):
            raw.send(rng.bytes(200))
        assert all("malformed" in decode(raw.recv_multipart()).reason for _ in range(3000))
        with raw.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            raw.send(bytes(MAX_FRAME_BYTES + 1))
            assert monitor.poll(PATIENCE_S * 1000)
            raw.disable_monitor()
    check_serves(keyed.client)
    assert scheduler.memory_info().rss - before < 64 * 2**20
    assert keyed.up.log().count("\n") - lines < 100


def test_results_wait_for_a_client_that_has_stopped_reading(keyed):
    """60 steps of 16 MiB each would be a gigabyte."""
    graph, steps = Graph(), 60
    ids = graph.input("ids", ("tokens",), "i32")
    graph.output(graph.apply("embed", ids, graph.weight("table", np.ones((1, 2**12))), name="y"))
    (table,) = graph.inline_weights.values()
    scheduler = psutil.Process(keyed.up.pid)
    before = scheduler.memory_info().rss
    with caller(keyed.address, rcvhwm=1) as raw, keyed.client.follow() as feed:

        def until(kind):
            while not isinstance(message := decode(raw.recv_multipart()), kind):
                pass
            return message

        room = {"context": 1024, "sequences": 1, "step_tokens": 1024, "wants_timing": False}
        raw.send_multipart(encode(m.Load(request=0, graph=graph.to_document(), **room)))
        want = until(m.WantWeight)
        data = np.frombuffer(table, np.uint8)
        raw.send_multipart(encode(m.WeightData(epoch=want.epoch, stage=0, data=data)))
        program = until(m.Loaded).placed.program
        for request in range(steps):
            step = {"inputs": {"ids": np.zeros(1024, np.int32)}, "outputs": None, "sampled": 0}
            raw.send_multipart(encode(m.RunStep(request=request + 1, program=program, **step)))
        eventually(lambda: getattr(next(feed), "step", 0) == 8)
        for _ in range(steps):
            check_serves(keyed.client)
        assert scheduler.memory_info().rss - before < 400 * 2**20
        assert [until(m.StepResult).request for _ in range(steps)] == list(range(1, steps + 1))
