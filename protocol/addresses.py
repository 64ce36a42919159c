"""The addresses that Lahar accepts. Links are not authenticated, so none may leave the machine."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator

from lahar.protocol.errors import LaharError
from lahar.protocol.paths import expanded

DEFAULT_ADDRESS = "tcp://127.0.0.1:7470"

_TCP = re.compile(r"(?:tcp://)?(?P<host>[^/]+):(?P<port>[0-9]{1,5})")


def local_address(address: str) -> str:
    """`address` as ZeroMQ wants it. It may be `HOST:PORT`, `tcp://HOST:PORT` or `ipc://PATH`."""
    if match := re.fullmatch(r"ipc://([^\0]+)", address):
        # Peers are told a worker's address, and their working folders may differ.
        return f"ipc://{expanded(match[1]).absolute()}"
    match = _TCP.fullmatch(address)
    if not match or int(match["port"]) > 65535:
        raise LaharError(f"{address!r} is not an address; write it like {DEFAULT_ADDRESS}")
    host = "127.0.0.1" if match["host"] == "localhost" else match["host"]
    if not _is_loopback(host):
        raise LaharError(f"{address!r} is not on loopback; Lahar accepts only 127.0.0.1 and ipc://")
    return f"tcp://{host}:{match['port']}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False


def _validated(address: str) -> str:
    try:
        return local_address(address)
    except LaharError as error:
        raise ValueError(str(error)) from None


Address = Annotated[str, AfterValidator(_validated)]
