"""A TCP proxy on loopback that makes a link slow, or cuts it.

python benchmarks/proxy.py PORT TARGET_PORT [--delay-ms 1] [--gbit-per-s 1]
"""

import argparse
import math
import queue
import socket
import threading
import time
from contextlib import suppress
from typing import Self

_HOST = "127.0.0.1"
_CHUNK_BYTES, _CHUNKS_IN_FLIGHT = 2**16, 256


class Proxy:
    """The delay and the cap apply to each direction of each connection."""

    def __init__(
        self, target_port: int, port: int = 0, delay_ms: float = 0, gbit_per_s: float = math.inf
    ) -> None:
        self._target = _HOST, target_port
        self._delay_s, self._s_per_byte = delay_ms / 1000, 8e-9 / gbit_per_s
        self._listener = socket.create_server((_HOST, port))
        self._sockets = [self._listener]
        self._flowing = threading.Event()
        self._flowing.set()
        self.address = f"tcp://{_HOST}:{self._listener.getsockname()[1]}"
        self.passed_bytes = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.mend()

    def cut(self) -> None:
        """Nothing passes, and neither end is told."""
        self._flowing.clear()

    def mend(self) -> None:
        self._flowing.set()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[caller], daemon=True).start()

    def _join(self, caller: socket.socket) -> None:
        with caller, suppress(OSError), socket.create_connection(self._target) as target:
            self._sockets += [caller, target]
            back = threading.Thread(target=self._carry, args=[target, caller], daemon=True)
            back.start()
            self._carry(caller, target)
            back.join()

    def _carry(self, source: socket.socket, sink: socket.socket) -> None:
        chunks: queue.Queue[tuple[float, bytes]] = queue.Queue(_CHUNKS_IN_FLIGHT)
        threading.Thread(target=self._read, args=[source, chunks], daemon=True).start()
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                due, data = chunks.get()
                time.sleep(max(0, due - time.monotonic()))
                self._flowing.wait()
                if not data:
                    break
                sink.sendall(data)
                self.passed_bytes += len(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _read(self, source: socket.socket, chunks: "queue.Queue[tuple[float, bytes]]") -> None:
        sent_at = 0.0
        with suppress(OSError):
            while data := source.recv(_CHUNK_BYTES):
                sent_at = max(sent_at, time.monotonic()) + len(data) * self._s_per_byte
                chunks.put((sent_at + self._delay_s, data))
        chunks.put((0, b""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("target_port", type=int)
    parser.add_argument("--delay-ms", type=float, default=0)
    parser.add_argument("--gbit-per-s", type=float, default=math.inf)
    with Proxy(**vars(parser.parse_args())):
        threading.Event().wait()
