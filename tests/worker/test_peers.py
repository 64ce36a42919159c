"""Links between workers, on real sockets."""

import numpy as np
import pytest
import trio

from lahar.protocol import messages as m
from lahar.protocol.logs import stderr_logger
from lahar.worker.peers import Peers


@pytest.fixture(params=["ipc", "tcp"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")

    def address(name):
        return f"ipc://{folder}/{name}" if request.param == "ipc" else "tcp://127.0.0.1:0"

    with Peers([address("a")], stderr_logger()) as a, Peers([address("b")], stderr_logger()) as b:
        yield a, b
    assert not list(folder.glob("*.dgram"))


def activations(step, size):
    arrays = {"x": np.full(size, step, np.float32)}
    return m.Activations(epoch=1, stage=1, step=step, source=0, arrays=arrays)


@pytest.mark.parametrize("polls", [False, True])
async def test_a_burst_of_any_sizes_arrives_whole_and_once(pair, polls):
    sender, receiver = pair
    sizes, arrived = [1, 4096, 300_000] * 200, []
    (address,) = receiver.addresses()
    with trio.fail_after(60):
        async with sender.linked([address], 60) as send, trio.open_nursery() as nursery:
            for step, size in enumerate(sizes):
                send(address, activations(step, size))
            nursery.start_soon(receiver.listen, arrived.append)
            while len(arrived) < len(sizes):
                if polls:
                    receiver.poll(arrived.append)
                await trio.sleep(0.001)
            nursery.cancel_scope.cancel()
    arrived.sort(key=lambda message: message.step)
    assert [message.step for message in arrived] == list(range(len(sizes)))
    for message, size in zip(arrived, sizes, strict=True):
        np.testing.assert_array_equal(message.arrays["x"], np.full(size, message.step))


async def test_only_activations_and_tokens_are_taken_from_a_worker(tmp_path_factory, capsys):
    folder, arrived = tmp_path_factory.mktemp("p"), []
    with Peers([address := f"ipc://{folder}/a"], stderr_logger()) as peers:
        async with peers.linked([address], 60) as send:
            send(address, m.DropStage(epoch=1, stage=1))
        peers.poll(arrived.append)
    assert not arrived
    assert "unexpected DropStage" in capsys.readouterr().err


async def test_a_step_is_taken_only_as_a_datagram(pair):
    (sender, receiver), arrived = pair, []
    (address,) = receiver.addresses()
    async with sender.linked([address], 60) as send:
        send(address, step := m.Step(epoch=1, stage=1, step=0, runs=(), inputs={}, outputs=()))
        send(address, activations(0, 1))
        while not (arrived and isinstance(arrived[-1], m.Activations)):
            receiver.poll(arrived.append)
            await trio.sleep(0.001)
    assert arrived[:-1] == ([step] if address.startswith("ipc") else [])


def test_a_file_beside_the_address_is_left_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")
    (folder / "a.dgram").write_text("mine")
    with Peers([f"ipc://{folder}/a"], stderr_logger()):
        pass
    assert (folder / "a.dgram").read_text() == "mine"
