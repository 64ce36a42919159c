"""Submits a saved graph and follows its timing, with only pyzmq and msgpack.

    lahar scheduler & lahar worker &
    python examples/wire_client.py examples/mixed.json

docs/protocol.md describes the messages. A cluster's key is read from LAHAR_KEY.
"""

import base64
import hashlib
import json
import math
import os
import sys
from array import array
from pathlib import Path
from typing import Any

import msgpack
import zmq
from zmq.utils import z85

VERSION, ARRAY = 3, 1
FOLLOW, LOAD, STEP = 0, 1, 2  # A client numbers its own requests.


def packed(dtype: str, shape: list[int], data: bytes) -> msgpack.ExtType:
    return msgpack.ExtType(ARRAY, msgpack.packb([dtype, shape, data]))


class Connection:
    def __init__(self, address: str, key: str | None) -> None:
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.rcvtimeo, self.socket.linger = 120_000, 0
        if key:
            secret = base64.urlsafe_b64decode(key.strip().removeprefix("lahar-key-1-") + "=")
            ours, theirs = (
                z85.encode(hashlib.blake2b(role, key=secret, digest_size=32).digest())
                for role in (b"lahar caller", b"lahar listener")
            )
            self.socket.curve_secretkey, self.socket.curve_publickey = ours, zmq.curve_public(ours)
            self.socket.curve_serverkey = zmq.curve_public(theirs)
        self.socket.connect(address)

    def send(self, name: str, **fields: Any) -> None:
        self.socket.send(msgpack.packb([VERSION, name, fields]))

    def receive(self) -> tuple[str, dict[str, Any]]:
        header, *attached = self.socket.recv_multipart()

        def unpacked(code: int, body: bytes) -> tuple[list[int], Any]:
            dtype, shape, data = msgpack.unpackb(body)
            typecode = {"<f4": "f", "<i4": "i"}[dtype]
            return shape, array(typecode, attached[data] if isinstance(data, int) else data)

        _, name, fields = msgpack.unpackb(header, ext_hook=unpacked, strict_map_key=False)
        return name, fields


def ones(buffer: dict[str, Any]) -> msgpack.ExtType:
    """An input that is all ones, with 1 for each named dimension."""
    shape = [size if isinstance(size, int) else 1 for size in buffer["shape"]]
    dtype, typecode = {"f32": ("<f4", "f"), "i32": ("<i4", "i")}[buffer["type"]]
    return packed(dtype, shape, array(typecode, [1] * math.prod(shape)).tobytes())


def main(path: str, address: str = "tcp://127.0.0.1:7470") -> None:
    file = json.loads(Path(path).read_bytes())
    weights = {
        hashlib.sha256(data).hexdigest(): data
        for data in map(base64.b64decode, file["inline_weights"].values())
    }
    inputs = {b["name"]: ones(b) for b in file["graph"]["buffers"] if b["kind"] == "input"}

    scheduler = Connection(address, os.environ.get("LAHAR_KEY"))
    scheduler.send("Follow", request=FOLLOW, credit=1024)
    room = {"context": 1, "sequences": 1, "step_tokens": None}
    scheduler.send("Load", request=LOAD, graph=file["graph"], wants_timing=False, **room)
    program, awaited = None, {"result", "timing"}
    while awaited:
        match scheduler.receive():
            case "WantWeight", want:
                piece = weights[want["sha256"]][want["offset"] :][: want["size"]]
                data = packed("|u1", [len(piece)], piece)
                scheduler.send("WeightData", epoch=want["epoch"], stage=want["stage"], data=data)
            case "Loaded", {"placed": {"program": program}}:
                step = {"inputs": inputs, "outputs": None, "sampled": 1}
                scheduler.send("RunStep", request=STEP, program=program, **step)
            case "StepResult", {"outputs": outputs}:
                for name, (shape, values) in outputs.items():
                    print(name, shape, *values[:4])
                awaited.remove("result")
            case "Followed", {"event": {"event": "step"} as event} if event["program"] == program:
                print("GPU nanoseconds by stage:", *(span["gpu_ns"] for span in event["stages"]))
                awaited.remove("timing")
            case "Failed" | "Lost", {"reason": reason}:
                sys.exit(reason)
    scheduler.send("Cancel", request=LOAD)


if __name__ == "__main__":
    main(*sys.argv[1:])
