import socket as system
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import trio
import trio.lowlevel
import zmq

from lahar import LaharError
from lahar.protocol import messages as m
from lahar.protocol.codec import MAX_FRAME_BYTES, decode
from lahar.protocol.dialling import Connection
from lahar.protocol.keys import Key
from lahar.protocol.sockets import MAX_QUEUED_MESSAGES, PeerGone, PeerStalled, Socket
from support.commands import PATIENCE_S, free_address

ANY_PORT = "tcp://127.0.0.1:0"


@pytest.fixture
def path():
    """pytest's own folders can be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "socket"


@pytest.fixture(params=["tcp", "ipc"])
def pair(request, path):
    with Socket.open(zmq.ROUTER) as server, Socket.open(zmq.DEALER) as client:
        client.connect(server.bind(ANY_PORT if request.param == "tcp" else f"ipc://{path}"))
        yield server, client


async def echo(server):
    while True:
        server.send_frames(await server.receive_frames())


async def test_no_message_is_missed_while_another_task_sends(pair, nursery):
    server, client = pair

    async def send():
        for number in range(3000):
            client.send(m.Cancel(request=number))
            if number % 7 == 0:
                await trio.lowlevel.checkpoint()

    nursery.start_soon(echo, server)
    nursery.start_soon(send)
    with trio.fail_after(PATIENCE_S):
        assert [(await client.receive()).request for _ in range(3000)] == list(range(3000))


async def test_a_large_array_goes_there_and_back(pair, nursery):
    server, client = pair
    nursery.start_soon(echo, server)
    data = np.random.default_rng(0).integers(0, 256, 8 * 2**20, np.uint8)
    client.send(m.WeightData(epoch=0, stage=0, data=data))
    assert np.array_equal((await client.receive()).data, data)


async def test_a_cancelled_receive_loses_nothing(pair):
    server, client = pair
    client.send(m.Cancel(request=1))
    for seconds in (0, 0, 0.001, PATIENCE_S):
        with trio.move_on_after(seconds):
            frames = await server.receive_frames()
            break
    assert decode(frames[1:]) == m.Cancel(request=1)


async def test_a_monitor_follows_a_peer_that_comes_late_and_leaves():
    address = free_address()
    with Socket.open(zmq.DEALER) as client, client.monitored() as connection:
        client.connect(address)
        with trio.move_on_after(0.1) as alone:
            await connection.handshake()
        assert alone.cancelled_caught
        with trio.fail_after(PATIENCE_S):
            with Socket.open(zmq.ROUTER) as server:
                server.bind(address)
                assert await connection.handshake()
            await connection.disconnected()


def test_sending_to_a_stranger_fails(pair):
    with pytest.raises(PeerGone, match="disconnected"):
        pair[0].send(m.Ping(), to=b"nobody")


def test_the_queue_to_a_peer_has_a_bound():
    with Socket.open(zmq.PUSH) as sender:
        sender.connect(free_address())
        with pytest.raises(PeerStalled):
            [sender.send_frames([b""]) for _ in range(2 * MAX_QUEUED_MESSAGES)]


def test_an_address_in_use_is_refused(path):
    for address in (ANY_PORT, f"ipc://{path}"):
        with Socket.open(zmq.ROUTER) as first, Socket.open(zmq.ROUTER) as second:
            taken = first.bind(address)
            with pytest.raises(LaharError, match=r"cannot listen on .* in use"):
                second.bind(taken)


def test_binding_spares_a_users_file(path):
    path.write_text("precious")
    with Socket.open(zmq.ROUTER) as server, pytest.raises(LaharError, match="in use"):
        server.bind(f"ipc://{path}")
    assert path.read_text() == "precious"


def test_a_dead_processs_socket_file_is_taken_over(path):
    with system.socket(system.AF_UNIX) as dead:
        dead.bind(str(path))
    with Socket.open(zmq.ROUTER) as server:
        assert server.bind(f"ipc://{path}") == f"ipc://{path}"


@contextmanager
def keyed_pair(patience_s):
    key = Key.generate()
    with (
        Socket.open(zmq.ROUTER, key, patience_s) as listener,
        Connection(key, patience_s) as caller,
    ):
        caller.socket.connect(listener.bind("tcp://127.0.0.1:0"))
        yield listener, caller


@pytest.mark.full
async def test_the_largest_array_arrives_with_a_key():
    with keyed_pair(30) as (listener, caller), trio.fail_after(120):
        caller.socket.send(m.Echo(padding=np.ones(MAX_FRAME_BYTES, np.uint8)))
        assert decode((await listener.receive_frames())[1:]).padding.sum() == MAX_FRAME_BYTES


async def test_a_peer_that_is_slow_to_read_is_not_dropped():
    with keyed_pair(1) as (listener, caller), trio.fail_after(120):
        assert await caller.monitor.handshake()
        for _ in range(300):
            caller.socket.send(m.Echo(padding=np.ones(2**17, np.uint8)))
        with trio.move_on_after(5) as waiting:
            await caller.monitor.disconnected()
        assert waiting.cancelled_caught
        for _ in range(300):
            assert isinstance(decode((await listener.receive_frames())[1:]), m.Echo)
