"""The file behind an `ipc://PATH` address. Only those who may open it can use the link.

It is a Unix socket, where there are any. Elsewhere the link is TCP on loopback, and the file is a
*signpost* that holds its address and a key that was made for it.
"""

import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from lahar.protocol import system
from lahar.protocol.addresses import endpoint, is_local
from lahar.protocol.errors import LaharError
from lahar.protocol.keys import Key

_MAX_SIGNPOST_BYTES = 256
_PROBE_S = 0.2


class Signpost(NamedTuple):
    address: str
    key: Key

    @classmethod
    def at(cls, path: Path) -> Self | None:
        with suppress(OSError, ValueError, LaharError), path.open("rb") as file:
            address, key = file.read(_MAX_SIGNPOST_BYTES).decode().split()
            return cls(address, Key.parse(key)) if is_local(address) else None
        return None

    def put(self, path: Path) -> None:
        path.touch(0o600)
        path.write_bytes(f"{self.address} {self.key.text}".encode())


def path_of(address: str) -> Path:
    return Path(address.removeprefix("ipc://"))


def needs_signpost(address: str) -> bool:
    return not (system.HAS_UNIX_SOCKETS or endpoint(address))


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def refuse_if_taken(path: Path) -> None:
    """Listening replaces whatever is at the path, be it a live link or a user's file."""
    if path.exists() and not _is_abandoned(path):
        raise OSError(0, "the path is in use")


def _is_abandoned(path: Path) -> bool:
    if path.is_socket():
        with socket.socket(system.UNIX_FAMILY) as probe:
            return probe.connect_ex(str(path)) != 0
    if not (path.is_file() and (post := Signpost.at(path)) and (where := endpoint(post.address))):
        return False
    with suppress(OSError), socket.create_connection(where, _PROBE_S):
        return False
    return True
