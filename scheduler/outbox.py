"""What the scheduler sends. No peer can make it wait, or hold its memory without bound."""

from collections import deque

import zmq

from lahar.protocol import messages as m
from lahar.protocol.codec import Frame, encode
from lahar.protocol.shortcut import Shortcut
from lahar.protocol.sockets import PeerGone, PeerStalled, Socket

MAX_BACKLOG_BYTES = 128 * 2**20

# Smaller messages are bounded by their number.
_TRACKED_BYTES = 2**13


class _Backlog:
    """Large frames that ZeroMQ has yet to pass on."""

    def __init__(self) -> None:
        self._frames: deque[tuple[zmq.MessageTracker, int]] = deque()
        self._bytes = 0

    def track(self, data: Frame) -> zmq.Frame:
        frame = zmq.Frame(data, track=True, copy=False)
        self._frames.append((frame.tracker, len(data)))
        self._bytes += len(data)
        return frame

    def size(self) -> int:
        while self._frames and self._frames[0][0].done:
            self._bytes -= self._frames.popleft()[1]
        return self._bytes


class Outbox:
    def __init__(self, socket: Socket, shortcut: Shortcut | None) -> None:
        self.gone: set[bytes] = set()
        """Peers that have disconnected or stopped reading. The owner empties it."""
        self.stalled: set[bytes] = set()
        """Those of them that are still connected. The owner says farewell."""
        self._socket, self._shortcut = socket, shortcut
        self._results: dict[bytes, _Backlog] = {}
        self._others: dict[bytes, _Backlog] = {}

    def is_congested(self, peer: bytes) -> bool:
        """Whether it is behind with its steps' results, so that further steps should wait."""
        return peer in self._results and self._results[peer].size() > MAX_BACKLOG_BYTES

    def send(self, peer: bytes, message: m.Message) -> None:
        try:
            self._socket.send_frames([peer, *self._tracked(peer, message)])
        except PeerStalled:
            self.gone.add(peer)
            self.stalled.add(peer)
        except PeerGone:
            self.gone.add(peer)

    def by_shortcut(self, worker: m.Register, message: m.Message) -> bool:
        """Whether it went that way, as it can to one of the scheduler's own workers."""
        shortcut, address = self._shortcut, worker.addresses[0]
        if shortcut and shortcut.is_beside(address):
            return shortcut.send(address, encode(message))
        return False

    def sweep(self) -> None:
        for backlogs in (self._results, self._others):
            for peer in [peer for peer, backlog in backlogs.items() if not backlog.size()]:
                del backlogs[peer]

    def _tracked(self, peer: bytes, message: m.Message) -> list[Frame | zmq.Frame]:
        frames = encode(message)
        # Credit bounds what a worker is sent.
        if isinstance(message, m.StageMessage) or sum(map(len, frames)) < _TRACKED_BYTES:
            return list(frames)
        is_result = isinstance(message, m.StepResult)
        backlog = (self._results if is_result else self._others).setdefault(peer, _Backlog())
        if backlog.size() > MAX_BACKLOG_BYTES and not is_result:
            raise PeerStalled("the peer has stopped reading")
        return list(map(backlog.track, frames))
