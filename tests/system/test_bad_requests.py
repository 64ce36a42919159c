"""Whatever a peer sends, it gets a clear error and the service keeps serving."""

from functools import partial

import msgpack
import pytest
import zmq

import lahar
from lahar import Graph, LaharError, Model
from lahar.protocol.codec import VERSION
from lahar.protocol.sockets import MAX_QUEUED_MESSAGES
from support.commands import PATIENCE_S, Services, eventually, free_address
from support.graphs import X, check_mixed, check_serves, mixed_graph


class Peer:
    """Speaks msgpack over ZeroMQ, with none of the client's checks."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(msgpack.packb((VERSION, kind, fields)))

    def receive(self, kind):
        while (envelope := msgpack.unpackb(self.socket.recv()))[1] != kind:
            assert envelope[1] != "Failed", envelope
        return envelope[2]

    def load(self, document):
        room = {"context": 8, "sequences": 1, "step_tokens": None}
        self.send("Load", request=9, graph=document, wants_timing=False, **room)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("services")) as services:
        services.inbox = free_address()
        processes = [
            services.scheduler(),
            services.worker("a", 'device = "cpu"\nmax_memory = "20MB"\nmax_cache = 0'),
            services.worker(
                "b",
                f'device = "cpu"\nmax_memory = "20MB"\nmax_cache = 0\nlisten = "{services.inbox}"',
            ),
        ]
        services.wait_for("a", "b")
        services.logs = lambda: "".join(process.log() for process in processes)
        yield services


@pytest.fixture(autouse=True)
def client(cluster):
    with lahar.connect(cluster.address) as client:
        loaded_before = client.load(mixed_graph())
        yield client
        check_mixed(loaded_before.step({"x": X}))
        check_serves(client)
        assert len(client.status().workers) == 2
    assert "Traceback" not in cluster.logs()


@pytest.fixture
def peer(cluster):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, PATIENCE_S * 1000
        socket.rcvhwm, socket.rcvbuf = 1, 4096
        socket.connect(cluster.address)
        yield Peer(socket)


def copies():
    graph = Graph("copies")
    first = graph.apply("copy", graph.input("x", ("tokens", 8)), name="first")
    graph.output(graph.apply("copy", first, name="second"))
    return graph.to_document().model_dump(mode="json")


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([b""], "malformed message"),
        ([b"GET / HTTP/1.1"], "malformed message"),
        ([b"", b"\x93\x01"], "malformed message"),
        ([b"\x91" * 100_000], "malformed message"),
        ([msgpack.packb((1, "GetStatus", {"request": 1}))], "protocol version 1"),
        (
            [msgpack.packb((VERSION, "GetStatus", {"request": -1}))],
            "invalid GetStatus message: request",
        ),
        ([msgpack.packb((VERSION, "Done", {"request": 1}))], "does not take Done messages"),
        ([msgpack.packb((VERSION, "Reset", {"request": 1, "program": 10**9}))], "is not loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message(peer, frames, reason):
    peer.socket.send_multipart(frames)
    assert reason in peer.receive("Failed")["reason"]
    peer.send("GetStatus", request=2)
    assert peer.receive("Status")["request"] == 2


@pytest.mark.parametrize(
    ("table", "row", "change", "reason"),
    [
        ("nodes", 0, {"depends_on": [1]}, "cycle: 'second' -> 'first' -> 'second'"),
        ("nodes", 0, {"inputs": ["first"]}, "cycle: 'first' -> 'first'"),
        ("nodes", 0, {"inputs": ["nothing"]}, "unknown buffer 'nothing'"),
        ("nodes", 0, {"inputs": ["x", "x"]}, "not 2 inputs"),
        ("nodes", 0, {"depends_on": [2]}, "unknown node 2"),
        ("nodes", 0, {"op": "moe_gate"}, "takes (x, routes, gate, up[, gate_bias, up_bias])"),
        ("nodes", 0, {"op": "exec"}, "nodes.0.op"),
        ("nodes", 1, {"outputs": []}, "needs one output"),
        ("buffers", 2, {"shape": ["tokens", 9]}, "does not fit 'second'"),
        ("buffers", 0, {"shape": [8, "tokens"]}, "only the first dimension"),
        ("buffers", 0, {"kind": "weight", "path": "weights.bin"}, "buffers.0.path: Extra inputs"),
    ],
)
def test_a_bad_graph(peer, table, row, change, reason):
    document = copies()
    document[table][row] |= change
    peer.load(document)
    failure = peer.receive("Failed")
    assert failure["request"] == 9
    assert reason in failure["reason"]


def test_one_client_cannot_touch_anothers_program(client, peer):
    events = []
    program = client.load(mixed_graph(), on_timing=events.append)
    peer.send("Cancel", request=0)
    peer.send("Reset", request=1, program=events[0].program)
    assert "is not loaded" in peer.receive("Failed")["reason"]
    peer.load(mixed_graph().to_document().model_dump(mode="json"))
    # Epochs are numbered in order, so this names the other client's.
    peer.send("StageFailed", epoch=peer.receive("WantWeight")["epoch"] - 1, stage=0, reason="")
    assert "not on this worker" in peer.receive("Failed")["reason"]
    check_mixed(program.step({"x": X}))


def test_a_client_that_leaves_while_its_weights_are_awaited(client, peer):
    peer.load(mixed_graph().to_document().model_dump(mode="json"))
    peer.receive("WantWeight")
    check_serves(client)
    peer.socket.close()
    eventually(lambda: client.status().graphs == ("mixed",))


def test_a_client_that_stops_reading_is_dropped_and_told(client, peer):
    peer.load(copies())
    peer.receive("Loaded")
    for _ in range(10 * MAX_QUEUED_MESSAGES // 1000):
        if "copies" not in client.status().graphs:
            break
        for _ in range(1000):
            peer.send("GetStatus", request=0)
    eventually(lambda: "copies" not in client.status().graphs)
    assert "had stopped reading" in peer.receive("Failed")["reason"]


def test_garbage_sent_to_a_worker(cluster):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(cluster.inbox)
        socket.linger, socket.rcvtimeo = 0, PATIENCE_S * 1000
        socket.send(b"garbage")
        Peer(socket).send("Activations", epoch=10**9, stage=0, step=0, source=0, arrays={})
        Peer(socket).send("Rejoin")
        Peer(socket).send("Echo")
        Peer(socket).receive("Echoed")
    assert "dropped a message" in cluster.logs()


@pytest.mark.parametrize("room", [{"context": 10**6}, {"context": 2**31 - 1, "sequences": 1024}])
def test_a_model_too_big_for_memory(client, tiny_folder, room):
    model = Model(tiny_folder)
    with pytest.raises(
        LaharError, match=r"tiny does not fit in memory.*2 workers.*lower the context"
    ):
        client.load(model.graph, weights=model.weights, **room)


def test_memory_that_one_graph_holds_is_not_given_to_another(client, tiny_folder):
    model = Model(tiny_folder)
    load = partial(client.load, model.graph, weights=model.weights, context=50_000)
    with load(), pytest.raises(LaharError, match="does not fit in memory"):
        load()
    assert len(load().stages) == 2


def test_names_stay_text_in_the_log(cluster, client):
    graph = Graph("red\x1b[31m\nforged line")
    graph.output(graph.apply("copy", graph.input("x", (1,))))
    client.submit(graph, {"x": [0]})
    assert r"red\x1b[31m\nforged line" in cluster.logs()
