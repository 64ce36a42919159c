"""CURVE on ZeroMQ sockets. Each end proves that it has the cluster's key."""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import zmq
from zmq.utils import z85

from lahar.protocol.keys import Key
from lahar.protocol.system import usable_cores

# They do the encrypting, each for its share of the connections.
_MAX_IO_THREADS = 4


@contextmanager
def guarded_context(admitted: Sequence[Key]) -> Iterator[zmq.Context[zmq.Socket[bytes]]]:
    """A context whose CURVE listeners admit only callers with one of these keys.

    More may be added later. Close its sockets first.
    """
    context = zmq.Context(min(_MAX_IO_THREADS, usable_cores()))
    requests = context.socket(zmq.REP)
    requests.bind("inproc://zeromq.zap.01")
    threading.Thread(target=_guard, args=[requests, admitted], daemon=True).start()
    try:
        yield context
    finally:
        context.term()


def _guard(requests: zmq.Socket[bytes], admitted: Sequence[Key]) -> None:
    """Answers ZeroMQ's authentication requests (RFC 27) until the context ends."""
    with requests, suppress(zmq.ContextTerminated):
        while True:
            version, number, *_, credential = requests.recv_multipart()
            known = (z85.decode(key.caller.public) for key in admitted)
            status = b"200" if any(secrets.compare_digest(credential, k) for k in known) else b"400"
            requests.send_multipart([version, number, status, b"", b"", b""])


def as_listener(raw: zmq.Socket[bytes], key: Key | None) -> None:
    """For the addresses that it binds from now on."""
    if key:
        raw.curve_secretkey = key.listener.secret
    raw.curve_server = bool(key)


def as_caller(raw: zmq.Socket[bytes], key: Key) -> None:
    raw.curve_publickey, raw.curve_secretkey = key.caller
    raw.curve_serverkey = key.listener.public
