"""Addresses, as users write them and as ZeroMQ wants them."""

import ipaddress
import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from lahar.protocol.errors import LaharError
from lahar.protocol.paths import expanded

DEFAULT_ADDRESS = "tcp://127.0.0.1:7470"

_TCP = re.compile(
    r"(?:tcp://)?(?:(?P<host>\*|\w[\w.-]{0,252})|\[(?P<ipv6>[0-9a-fA-F:.]{2,45})\]):(?P<port>\d{1,5})",
    re.ASCII,
)
_SPELLINGS = {"localhost": "127.0.0.1", "*": "0.0.0.0"}


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return (
            f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"
        )

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


def endpoint(address: str) -> Endpoint | None:
    """The host and port of `HOST:PORT` or `tcp://HOST:PORT`. None for `ipc://PATH`."""
    if re.fullmatch(r"ipc://[^\0]+", address):
        return None
    match = _TCP.fullmatch(address)
    if not match or int(match["port"]) > 65535:
        raise LaharError(f"{address!r} is not an address; write it like {DEFAULT_ADDRESS}")
    host = match["host"] or match["ipv6"]
    return Endpoint(_SPELLINGS.get(host, host), int(match["port"]))


def normalised(address: str) -> str:
    if where := endpoint(address):
        return str(where)
    # Peers are told a worker's address, and their working folders and systems may differ.
    path = expanded(address.removeprefix("ipc://"))
    return f"ipc://{(path if path.root else path.absolute()).as_posix()}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local(address: str) -> bool:
    """Whether a link to it stays on this machine."""
    return not (found := endpoint(address)) or is_loopback(found.host)


def _validated(address: str) -> str:
    try:
        return normalised(address)
    except LaharError as error:
        raise ValueError(str(error)) from None


Address = Annotated[str, AfterValidator(_validated)]
