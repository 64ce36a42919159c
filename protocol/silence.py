"""Tells a machine that is gone from one that is slow to read.

TCP_USER_TIMEOUT ends both links alike. But the slow machine goes on acknowledging probes.
"""

import os
import socket
import struct
import sys
from contextlib import suppress

# Of Linux's tcp_info: tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB52xI")
_FEWEST_UNANSWERED = 2


def break_if_silent(descriptor: int, patience_s: float) -> None:
    """Other systems end such a link by their own limit on retransmissions."""
    if sys.platform != "linux":
        return
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
        info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, probes, silent_ms = _TCP_INFO.unpack(info)
        if retransmits + probes >= _FEWEST_UNANSWERED and silent_ms > 1000 * patience_s:
            link.shutdown(socket.SHUT_RDWR)
