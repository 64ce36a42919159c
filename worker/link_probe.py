"""Finds the best way to a peer, and measures it."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median_low

import numpy as np
import trio

from lahar.protocol import messages as m
from lahar.protocol.addresses import endpoint, is_local
from lahar.protocol.dialling import Connection, dial
from lahar.protocol.errors import LaharError
from lahar.protocol.keys import Key
from lahar.protocol.measures import LinkSpeed

ANSWER_S = 3.0

# Once one address has answered, the others get this long.
_STRAGGLERS_S = 0.2
_MEASURING_S = 3.0
_ROUND_TRIPS = 8
_FIRST_BYTES, _MOST_BYTES, _MOST_LOCAL_BYTES = 2**16, 2**24, 2**20
_LONG_ENOUGH_NS, _SLOW_NS = 20_000_000, 200_000_000
# Addresses are compared by their time for a message of this size.
_TYPICAL_BYTES = 2**18


async def probe(
    addresses: Sequence[str], incarnation: str | None, key: Key | None
) -> LinkSpeed | str:
    """The link to the peer that is `incarnation`, or why there is none."""
    private = [a for a in addresses if _is_a_socket_here(a)]
    public = [address for address in addresses if endpoint(address)]
    problems = dict.fromkeys(public or addresses, "no answer")
    with ExitStack() as stack:
        for candidates in filter(None, (private, public)):
            answering = await _answering(candidates, incarnation, key, problems, stack)
            speeds = [await _measure(*way) for way in answering.items()]
            if found := [speed for speed in speeds if speed]:
                return min(found, key=lambda link: link.latency_ns + _TYPICAL_BYTES / link.gbps)
    return ", ".join(f"{address} ({problem[:80]})" for address, problem in problems.items())[:4096]


def _is_a_socket_here(address: str) -> bool:
    return not endpoint(address) and os.path.exists(address.removeprefix("ipc://"))  # noqa: PTH110


async def _answering(
    addresses: Sequence[str],
    incarnation: str | None,
    key: Key | None,
    problems: dict[str, str],
    stack: ExitStack,
) -> dict[str, Connection]:
    connections: dict[str, Connection] = {}

    async def call(address: str) -> None:
        try:
            connection = stack.enter_context(await dial(address, key))
            connection.socket.send(m.Echo())
            if await connection.socket.receive() != m.Echoed(incarnation=incarnation):
                raise LaharError("another process answers there")
        except LaharError as error:
            problems[address] = str(error).removeprefix(f"{address} ").partition(";")[0]
        else:
            connections[address] = connection
            waiting.deadline = min(waiting.deadline, trio.current_time() + _STRAGGLERS_S)

    with trio.move_on_after(ANSWER_S) as waiting:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(call, address)
    return connections


async def _measure(address: str, connection: Connection) -> LinkSpeed | None:
    """None if the peer stopped answering too soon."""

    async def round_trip_ns(size: int = 0) -> int:
        echo = m.Echo(padding=np.ones(size, np.uint8) if size else None)
        started_ns = time.perf_counter_ns()
        connection.socket.send(echo)
        await connection.socket.receive_frames()
        return time.perf_counter_ns() - started_ns

    speed, size = None, _FIRST_BYTES
    with trio.move_on_after(_MEASURING_S):
        empty_ns = median_low([await round_trip_ns() for _ in range(_ROUND_TRIPS)])
        while size <= (_MOST_LOCAL_BYTES if is_local(address) else _MOST_BYTES):
            whole_ns = await round_trip_ns(size)
            if whole_ns < _SLOW_NS:
                whole_ns = min(whole_ns, await round_trip_ns(size))
            sending_ns = max(whole_ns - empty_ns, whole_ns // 16)
            speed = LinkSpeed(address=address, latency_ns=empty_ns / 2, gbps=size / sending_ns)
            if sending_ns > _LONG_ENOUGH_NS:
                break
            size *= 4
    return speed
